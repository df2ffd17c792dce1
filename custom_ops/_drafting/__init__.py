"""Grow a tree of drafted tokens, and find the path through it that the model accepts."""
