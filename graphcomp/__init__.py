"""A piecewise compiler for PyTorch inference: trace once, cut at attention, fuse, replay as CUDA graphs."""

import importlib

from graphcomp._compile.api import compile, reset, stats, warmup
from graphcomp._context import forward_context, get_forward_context
from graphcomp._debug import explain, verify
from graphcomp._errors import GraphcompError, GraphcompWarning
from graphcomp._split_op import split_op

__all__ = [
    "GraphcompError",
    "GraphcompWarning",
    "compile",
    "explain",
    "forward_context",
    "get_forward_context",
    "reset",
    "split_op",
    "stats",
    "verify",
    "warmup",
]


def __getattr__(name: str) -> object:
    # On first use, because it imports transformers, which is slow and optional.
    if name == "hf":
        return importlib.import_module("graphcomp.hf")
    raise AttributeError(f"module 'graphcomp' has no attribute {name!r}")
