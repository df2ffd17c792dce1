"""EAGLE heads, and the names of their tensors in published checkpoints.

A head shares the target's embedding, unless it is of another width. EAGLE-1 shares the output layer too,
as does an EAGLE-3 head that comes without one.
"""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import graphcomp
from graphcomp._errors import GraphcompError
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.decoder import Decoder, Head, Layer
from graphcomp.models._engine.speculation.drafters import Drafter, renumber
from graphcomp.models._loading import checkpoint
from graphcomp.models._loading.places import places
from graphcomp.models._loading.tensors import Tensors


@graphcomp.compile(dynamic={"tokens": 0, "positions": 0, "states": 0})
class EagleBody(nn.Module):
    """EAGLE-1 and EAGLE-2, which differ only in their trees."""

    embedding: nn.Module
    rotary: Tensor

    def __init__(self, config: ModelConfig, target: ModelConfig, *, bias: bool) -> None:
        super().__init__()
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=bias)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.layers[0].attention_norm = nn.Identity()
        self.register_buffer("rotary", torch.empty(0), persistent=False)
        renumber(self.layers, target)

    def forward(self, tokens: Tensor, positions: Tensor, states: Tensor) -> Tensor:
        x = self.fc(torch.cat((self.embedding(tokens), states), -1))
        cos, sin = self.rotary[positions].chunk(2, dim=-1)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return x


@graphcomp.compile(dynamic={"tokens": 0, "positions": 0, "states": 0})
class Eagle3Body(nn.Module):
    embedding: nn.Module
    rotary: Tensor

    def __init__(self, config: ModelConfig, target: ModelConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.token_norm, self.state_norm = (nn.RMSNorm(hidden, config.norm_eps) for _ in range(2))
        self.layer = layer = Layer(config, 0)
        layer.attention_norm = nn.Identity()  # type: ignore[assignment]
        layer.qkv = nn.Linear(2 * hidden, layer.qkv.out_features, bias=config.qkv_bias)
        self.register_buffer("rotary", torch.empty(0), persistent=False)
        renumber([layer], target)

    def forward(self, tokens: Tensor, positions: Tensor, states: Tensor) -> Tensor:
        both = torch.cat((self.token_norm(self.embedding(tokens)), self.state_norm(states)), -1)
        cos, sin = self.rotary[positions].chunk(2, dim=-1)
        return self.layer.finish(states, self.layer.attention(*self.layer.project(both, cos, sin)))


class EagleHead(Drafter):
    lead = 0

    def __init__(self, config: ModelConfig, tensors: Tensors | None) -> None:
        super().__init__(config)
        self._tensors = tensors

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor of the checkpoint, and where it goes."""
        raise NotImplementedError

    def _layer_weights(self, prefix: str, layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """A head's layer is stored like a model's, under another prefix."""
        for name, weight in layer.named_parameters("body.layers.0"):
            for part in places(self.config, name):
                yield part.name.replace("model.layers.0", prefix), weight.narrow(0, part.start, part.shape[0])

    def check(self) -> None:
        """Refuse files that `load` could not use, before the target's weights are read."""
        if (tensors := self._tensors) is not None:
            weights = dict(self.weights())
            extras = (name for name in ("embed_tokens.weight", "d2t", "t2d") if name in tensors)
            tensors.expect([*weights, *extras])
            for name, weight in weights.items():
                tensors.read(name, weight.shape)  # which maps it, and checks its shape and type

    def load(self, target: Decoder) -> None:
        like = target.body.rotary
        checkpoint.materialise(self, like.device, like.dtype, len(like))  # type: ignore[arg-type]
        weights, tensors, self._tensors = dict(self.weights()), self._tensors, None
        if tensors is None:
            generator = torch.Generator(like.device).manual_seed(1)
            for name, weight in weights.items():
                weight.normal_(float("norm" in name), weight.shape[-1] ** -0.5, generator=generator)
        else:
            for name, weight in weights.items():
                weight.copy_(tensors.read(name, weight.shape))
        if "embed_tokens.weight" not in weights:
            self.body.embedding = target.body.embedding


class Eagle(EagleHead):
    body: EagleBody

    def __init__(self, config: ModelConfig, tensors: Tensors | None, target: ModelConfig) -> None:
        super().__init__(config, tensors)
        self.body = EagleBody(config, target, bias=tensors is None or "fc.bias" in tensors)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.body.fc.named_parameters("fc")
        for index, layer in enumerate(self.body.layers):
            yield from self._layer_weights(f"layers.{index}", layer)

    def load(self, target: Decoder) -> None:
        super().load(target)
        self.norm, self.output = target.head.norm, target.head.output

    def absorb(self, features: Tensor) -> Tensor:
        return self.norm(features)

    def logits(self, states: Tensor) -> Tensor:
        return self.output(states)


class Eagle3(EagleHead):
    body: Eagle3Body

    def __init__(
        self,
        config: ModelConfig,
        tensors: Tensors | None,
        target: ModelConfig,
        feature_layers: tuple[int, ...],
        size: int,
    ) -> None:
        """It reads the inputs of the target's layers `feature_layers`, and proposes from `size` tokens."""
        super().__init__(config, tensors)
        self.feature_layers, self._size, hidden = feature_layers, size, config.hidden_size
        has_bias = tensors is not None and "fc.bias" in tensors
        self.fc = nn.Linear(len(feature_layers) * target.hidden_size, hidden, bias=has_bias)
        self.body, self.head = Eagle3Body(config, target), Head(dataclasses.replace(config, vocab_size=size))
        if hidden != target.hidden_size:
            self.body.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, hidden))
        elif size == target.vocab_size and tensors is not None and "lm_head.weight" not in tensors:
            del self.head.output  # `load` puts the target's here

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        body, tensors = self.body, self._tensors
        layer = "layers.0" if tensors is not None and "layers.0.hidden_norm.weight" in tensors else "midlayer"
        modules = {"fc": self.fc, "norm": self.head.norm}
        modules |= {f"{layer}.input_layernorm": body.token_norm, f"{layer}.hidden_norm": body.state_norm}
        if hasattr(self.head, "output"):
            modules["lm_head"] = self.head.output
        if hasattr(body, "embedding"):
            modules["embed_tokens"] = body.embedding
        for name, module in modules.items():
            yield from module.named_parameters(name)
        yield from self._layer_weights(layer, body.layer)

    def check(self) -> None:
        super().check()
        self._read_vocabulary()

    def load(self, target: Decoder) -> None:
        self.vocabulary = self._read_vocabulary().to(target.body.rotary.device)
        super().load(target)
        if not hasattr(self.head, "output"):
            self.head.output = target.head.output
        target.body.feature_layers = self.feature_layers

    def _read_vocabulary(self) -> Tensor:
        tensors, size, tokens = self._tensors, self._size, self.config.vocab_size
        vocabulary = torch.arange(size)
        if tensors is not None and "d2t" in tensors:
            vocabulary += tensors.read("d2t", (size,), (torch.int64, torch.int32))
            if vocabulary.min() < 0 or vocabulary.max() >= tokens:
                raise GraphcompError(
                    f"{tensors.source('d2t')} leads outside the vocabulary of {tokens:,} tokens. "
                    "It must hold each token's id minus its index."
                )
        elif tensors is not None and size < tokens:
            raise GraphcompError(
                f"The head drafts {size:,} of {tokens:,} tokens, but has no d2t to say which."
            )
        return vocabulary

    def absorb(self, features: Tensor) -> Tensor:
        return self.fc(features)

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)
