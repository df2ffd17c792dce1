"""Pad a call to a bucket, record it as CUDA graphs once for that bucket, and replay it after that."""
