"""A transformers model as a `CausalLM`, with its own code for everything but attention and experts.

The body gives the decoder its packed tokens as `[tokens, 1]`: a batch of sequences of one token. In a decode
step that is exactly the layout that stock transformers has. The head is the model's own `forward` with the
decoder taken out, so each family finishes its logits in its own way.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import graphcomp
from graphcomp._reason import Reason
from graphcomp._torch import core
from graphcomp.custom_ops import Attention
from graphcomp.models._architectures.hf import checks, ops
from graphcomp.models._architectures.hf.experts import ModelExperts
from graphcomp.models._architectures.hf.parts import (
    ModuleView,
    configs_of,
    overriding,
    text_modules,
    trunk_of,
    view,
    without_hooks,
)
from graphcomp.models._architectures.hf.recurrent import RecurrentLayers, without_advice
from graphcomp.models._architectures.hf.rope import ScaledRope


class TransformersLM:
    """Making one compares a short run with stock's, and raises `Unserved` if they differ."""

    def __init__(self, model: Any) -> None:
        self.module, self.trunk = model, trunk_of(model)
        modules = text_modules(model, self.trunk)
        checks.check_model(model, self.trunk, modules)
        self.configs = configs_of(modules)
        self.rope = ScaledRope.find(modules, self.trunk[-1])
        self.experts = ModelExperts(modules)

        with torch.no_grad(), core.only_autocast(()), without_hooks(modules), without_advice():
            self.recurrent = RecurrentLayers(self.trunk[-1], modules)
            stock = checks.StockRun(model, self.trunk, self.configs)
            self.decoder, self.result_type = stock.decoder, type(stock.result)
            self.body = TransformersBody(self.decoder, self.trunk, self.rope)
            self.head = TransformersHead(model, self.trunk, self.decoder, self.result_type)
            self.follow_length(stock.length)
            # Stock's experts and recurrent layers run here: ours round differently, which may tip a router.
            with (
                overriding(self.configs, **ops.SWITCH),
                self.recurrent.switched(),
                self.recurrent.as_stock(checks.ROWS),
            ):
                found = stock.compare(self.body.run, self.head.run)
                self.longest_cache = stock.longest_cache(self.body.run)
        self.fills_stock_cache = stock.caches_what_it_reads(found)
        self.attention_modules = found.modules
        self.body.layers = ops.PagedLayers(found.layers, self.trunk[-1].dtype)
        self.layers: Sequence[Attention] = list(dict.fromkeys(found.layers.values()))
        self.recurrent_layers = self.recurrent.layers
        self.hidden_size, self.vocab_size = stock.hidden.shape[-1], stock.logits.shape[-1]
        # Past a scaled RoPE's limit, the requests of a batch would change each other's frequencies.
        most = getattr(self.trunk[-1].config, "max_position_embeddings", None) or 2**31
        self.max_positions: int = min(self.rope.limit if self.rope else most, self.longest_cache)
        self.is_sharded = False

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids = self.module.generation_config.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @contextlib.contextmanager
    def switched(self) -> Iterator[None]:
        """The model uses our attention, experts and recurrent layers. The body runs only inside this."""
        with overriding(self.configs, **ops.SWITCH), self.experts.switched(), self.recurrent.switched():
            yield

    def switch_for_good(self) -> None:
        """For a model that nobody calls as stock."""
        for config in self.configs:
            vars(config).update(ops.SWITCH)
        self.experts.switch()
        for module, forward in self.recurrent.forwards.items():
            vars(module)["forward"] = forward

    @property
    def slow_paths(self) -> Sequence[Reason]:
        return self.experts.slow_paths

    def follow_length(self, length: int) -> None:
        if self.rope:
            self.rope.follow(length)


@graphcomp.compile(dynamic={"input_ids": 0, "positions": 0})
class TransformersBody(nn.Module):
    def __init__(self, decoder: nn.Module, trunk: Sequence[nn.Module], rope: ScaledRope | None) -> None:
        super().__init__()
        self.decoder, self.rope = decoder, rope and rope.copy
        self.layers: ops.PagedLayers | None = None  # the first run shows what they are
        self.view = view(decoder, trunk, {rope.module: ModuleView(rope.copy, {})} if rope else {})

    def forward(self, input_ids: Tensor, positions: Tensor, mixers_run_stock: bool = False) -> Tensor:
        """The flag repeats the forward context's. It keeps calls that meet other split ops apart."""
        # ids [tokens] or embeddings [tokens, hidden], and [tokens] or [tokens, axes] -> [tokens, hidden]
        return self.run(input_ids, positions, graphcomp_layers=self.layers)

    def run(self, tokens: Tensor, positions: Tensor, **others: Any) -> Tensor:
        others["input_ids" if tokens.dim() == 1 else "inputs_embeds"] = tokens[:, None]
        result = self.view(
            position_ids=positions[:, None] if positions.dim() == 1 else positions.t()[:, :, None],
            attention_mask=positions.new_ones((tokens.shape[0], 1)),  # or some models look for padding
            use_cache=False,
            **others,
        )
        return result.last_hidden_state[:, 0]  # type: ignore[no-any-return]


@graphcomp.compile(dynamic={"hidden": 0})
class TransformersHead(nn.Module):
    def __init__(
        self, model: nn.Module, trunk: Sequence[nn.Module], decoder: nn.Module, result: type
    ) -> None:
        super().__init__()
        self.model = model
        self.view = view(model, trunk, {decoder: _Bypass(decoder, result)})

    def forward(self, hidden: Tensor) -> Tensor:
        # [rows, hidden_size] -> [rows, vocab_size]
        return self.run(hidden)

    def run(self, hidden: Tensor) -> Tensor:
        return self.view(inputs_embeds=hidden[:, None]).logits[:, 0]  # type: ignore[no-any-return]


class _Bypass(ModuleView):
    """A decoder that returns the embeddings that it is given as its hidden states."""

    def __init__(self, decoder: nn.Module, result: type) -> None:
        super().__init__(decoder, {"_result": result})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._result(last_hidden_state=kwargs["inputs_embeds"])
