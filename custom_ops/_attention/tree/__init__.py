"""Attention over a tree of drafted tokens, for speculation."""
