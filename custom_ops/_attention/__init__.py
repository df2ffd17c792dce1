"""Attention over a paged KV cache: the layer, the cache, and the backends that compute it."""

from graphcomp.custom_ops._attention.layer import Attention

__all__ = ["Attention"]  # pickles of models name it here
