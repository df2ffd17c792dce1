"""Keep models readable that were saved with `torch.save` by release 0.1.0.

A pickle names a class or a function by its module, and these modules have moved since.
"""

import sys
from typing import Any

# Each old module of `graphcomp.custom_ops`, and a public name that the new one defines.
_MOVED = {
    "_backend": "AttentionBackend",
    "_batch": "Batch",
    "_block": "block_attention",
    "_cache": "KVCache",
    "_sample": "sample",
    "_sparse": "DoubleSparsityBackend",  # the parent of the next three, which Python imports first
    "_sparse.backend": "DoubleSparsityBackend",
    "_sparse.offload": "HostKVCache",
    "_sparse.swap": "HotBuffers",
    "_torch_backend": "TorchBackend",
    "_triton_backend": "TritonBackend",
}


def register_old_modules(public: dict[str, Any]) -> None:
    for old, name in _MOVED.items():
        sys.modules[f"{__package__}.{old}"] = sys.modules[public[name].__module__]
