"""The reference runner: Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE checkpoints behind one `Engine`."""

from graphcomp.models._engine import Engine
from graphcomp.models._request import Completion, Token

__all__ = ["Completion", "Engine", "Token"]
