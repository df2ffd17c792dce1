"""Keep an `engine.model` readable that was saved with `torch.save` by release 0.1.0.

A pickle names a class by its module, and these modules have moved since.
"""

import sys

from graphcomp.models._architectures import config, decoder, quantized, shard

_MOVED = {"_config": config, "_decoder": decoder, "_formats": quantized, "_shard": shard}


def register_old_modules() -> None:
    sys.modules.update({f"{__package__}.{old}": new for old, new in _MOVED.items()})
