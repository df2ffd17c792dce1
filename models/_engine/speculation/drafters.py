"""Drafters propose the tokens that the model then verifies: a smaller model, or an EAGLE head.

A drafter maps tokens to hidden states, and a hidden state to the next token's logits. Its attention layers
are numbered after the model's, so both share one KV cache and one page table.

With the prefix cache, an EAGLE head's last entry in a shared page depends on the token that followed in
whichever request filled it. That is harmless: a drafter affects the speed, and never the result.
"""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

from graphcomp.custom_ops import Attention
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.decoder import Decoder
from graphcomp.models._loading import checkpoint


class Drafter(nn.Module):
    """Made without storage. `load` gives it that, once the target has its own."""

    # Where the target has read n tokens and chosen the next, a drafter has read `n + lead`. A model reads the
    # same tokens and then that one. A head reads, at each position, the target's state and the token after.
    lead: int
    vocabulary: Tensor | None = None  # the token that each logit stands for, if not its own index
    body: nn.Module

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def load(self, target: Decoder) -> None:
        """Read the weights, or with no files make random ones."""
        raise NotImplementedError

    def compiled(self) -> dict[str, nn.Module]:
        parts = {"draft": self.body, "draft head": getattr(self, "head", None)}  # EAGLE-1 has no head
        return {name: part for name, part in parts.items() if part is not None}

    def absorb(self, features: Tensor) -> Tensor:
        """The target's features, as the states that `forward` takes."""
        return features

    def forward(self, tokens: Tensor, positions: Tensor, states: Tensor) -> Tensor:
        return self.body(*self.arguments(tokens, positions, states))

    def arguments(self, tokens: Tensor, positions: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        """What the body takes."""
        return tokens, positions, states

    def logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError


class SmallModel(Drafter):
    lead = 1

    def __init__(self, config: ModelConfig, folder: Path | None, target: ModelConfig) -> None:
        super().__init__(config)
        self.folder, self.model = folder, checkpoint.build(config)
        self.body, self.head = self.model.body, self.model.head
        self.target_vocab_size = target.vocab_size
        renumber(self.body.layers, target)

    def load(self, target: Decoder) -> None:
        like = target.body.rotary
        checkpoint.materialise(self.model, like.device, like.dtype, len(like))
        if self.folder:
            checkpoint.load(self.model, self.folder)
        else:
            checkpoint.randomise(self.model)

    def arguments(self, tokens: Tensor, positions: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        if self.config.vocab_size < self.target_vocab_size:  # one tokenizer, padded to two sizes
            tokens = tokens.clamp(max=self.config.vocab_size - 1)
        return tokens, positions

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)[:, : self.target_vocab_size]


def renumber(layers: Iterable[nn.Module], target: ModelConfig) -> None:
    for layer_id, layer in enumerate(layers, target.layers):
        old: Attention = layer.attention  # type: ignore[assignment]
        layer.attention = Attention(layer_id, old.heads, old.kv_heads, old.head_size, window=old.window)
