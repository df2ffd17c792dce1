"""Paged attention, quantised layers, experts and sampling, for use in any model and runner.

Importing this loads neither Triton nor Dynamo, and starts no CUDA context.
"""

from graphcomp._pickles import register_old_modules
from graphcomp.custom_ops._attention.backend import AttentionBackend
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.block import block_attention
from graphcomp.custom_ops._attention.cache import KVCache
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.sparse.backend import DoubleSparsityBackend
from graphcomp.custom_ops._attention.sparse.offload import HostKVCache
from graphcomp.custom_ops._attention.sparse.swap import HotBuffers, copy_misses
from graphcomp.custom_ops._attention.torch_backend import TorchBackend
from graphcomp.custom_ops._attention.triton_backend import TritonBackend, default_backend
from graphcomp.custom_ops._moe.experts import Experts
from graphcomp.custom_ops._moe.routing import route
from graphcomp.custom_ops._quantized.linear import QuantizedLinear
from graphcomp.custom_ops._sampling.sample import sample

__all__ = [
    "Attention",
    "AttentionBackend",
    "Batch",
    "DoubleSparsityBackend",
    "Experts",
    "HostKVCache",
    "HotBuffers",
    "KVCache",
    "QuantizedLinear",
    "TorchBackend",
    "TritonBackend",
    "block_attention",
    "copy_misses",
    "default_backend",
    "route",
    "sample",
]

register_old_modules(__name__)
