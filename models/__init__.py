"""`Engine`: load a causal language model, and generate text with continuous batching."""

from graphcomp._pickles import register_old_modules
from graphcomp.models._engine.engine import Engine
from graphcomp.models._engine.request import Completion, Token

__all__ = ["Completion", "Engine", "Token"]

register_old_modules(__name__)
