"""Speed up unmodified transformers models. docs/drop-in.md says what is served."""

from graphcomp.models._extras import require as _require

_require("transformers")

from graphcomp.hf._api import optimize, restore  # noqa: E402
from graphcomp.hf._pretrained import from_pretrained  # noqa: E402

__all__ = ["from_pretrained", "optimize", "restore"]
