"""The reference runner: dense and mixture-of-experts checkpoints behind one `Engine`."""

from graphcomp.models._engine.engine import Engine
from graphcomp.models._engine.request import Completion, Token

__all__ = ["Completion", "Engine", "Token"]
