"""Keep models readable that were saved with `torch.save` by release 0.1.0.

A pickle names a class or a function by its module, and these modules have moved since.
"""

import sys

_MOVED = {
    "graphcomp.custom_ops": {
        "_backend": "_attention.backend",
        "_batch": "_attention.batch",
        "_block": "_attention.block",
        "_cache": "_attention.cache",
        "_sample": "_sampling.sample",
        "_sparse": "_attention.sparse",
        "_sparse.backend": "_attention.sparse.backend",
        "_sparse.offload": "_attention.sparse.offload",
        "_sparse.swap": "_attention.sparse.swap",
        "_torch_backend": "_attention.torch_backend",
        "_triton_backend": "_attention.triton_backend",
    },
    "graphcomp.models": {
        "_config": "_architectures.config",
        "_decoder": "_architectures.decoder",
        "_formats": "_architectures.quantized",
        "_shard": "_architectures.shard",
    },
}


def register_old_modules(package: str) -> None:
    for old, new in _MOVED[package].items():
        sys.modules[f"{package}.{old}"] = sys.modules[f"{package}.{new}"]
