"""The choice of a backend for a device."""

from graphcomp.custom_ops._backend import AttentionBackend
from graphcomp.custom_ops._cache import KVCache
from graphcomp.custom_ops._torch_backend import TorchBackend


def default_backend(cache: KVCache) -> AttentionBackend:
    """The fastest backend for the cache's device."""
    return TorchBackend(cache)
