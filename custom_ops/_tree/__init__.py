"""Speculate with a tree of tokens: grow it, attend within it, and keep the path that the target accepts."""
