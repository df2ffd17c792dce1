"""The reference runner: Llama, Mistral, Qwen2 and Qwen3 checkpoints behind one `Engine`."""

from graphcomp.models._engine import Engine
from graphcomp.models._request import Completion, Token

__all__ = ["Completion", "Engine", "Token"]
