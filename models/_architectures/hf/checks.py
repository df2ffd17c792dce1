"""Check, then trust: a model is served only after a short run of ours has matched stock transformers.

Both runs have the same tokens, so their matrix products round alike, and ours attends with the arithmetic
of transformers' `eager` attention. What is left to differ is what we assume of the model: that it takes its
positions from `position_ids`, that its masks are what its layers ask of attention, and that tokens meet
nowhere else.
"""

import bisect
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops import Attention
from graphcomp.models._architectures.hf.mixers import CONVOLUTIONS
from graphcomp.models._architectures.hf.ops import ATTENTION_KEY, differing
from graphcomp.models._architectures.hf.parts import Unserved, overriding

ROWS, COLUMNS = 2, 5


def check_model(model: Any, trunk: Sequence[Any], modules: Sequence[nn.Module]) -> None:
    """The checks that need no run."""
    if not trunk or not uses_attention_interface(type(trunk[-1])):
        name = type(trunk[-1] if trunk else model).__name__
        raise Unserved(f"{name} does not use transformers' attention interface")
    decoder = trunk[-1]
    check_placement(decoder, modules)
    if not getattr(decoder.config, "is_causal", True):
        raise Unserved("its config says that it is not causal")
    with refusing("its cache cannot be built"):
        cache = DynamicCache(config=decoder.config)
    if cache.layers and not kv_layers(cache):
        raise Unserved("it has no attention layer")


def check_placement(model: Any, modules: Sequence[nn.Module]) -> None:
    devices = {weight.device for module in modules for weight in module.parameters(recurse=False)}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        raise Unserved(
            f"its weights are on {', '.join(sorted(map(str, devices)))}. Use one CPU or CUDA device"
        )
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Unserved(f"its weights are {model.dtype}. Use float32, float16 or bfloat16")


def uses_attention_interface(kind: Any) -> bool:
    """Some hybrid models use it without saying so."""
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    is_hybrid = any(name in names for name in CONVOLUTIONS)
    return kind.is_backend_compatible() or (is_hybrid and "ALL_ATTENTION_FUNCTIONS" in names)


def kv_layers(cache: DynamicCache) -> dict[int, Any]:
    """A cache's layers by their index, without recurrent ones and those that reuse another's keys."""
    others = ("DummyLayer", LinearAttentionLayer.__name__)
    layers = {at: layer for at, layer in enumerate(cache.layers) if type(layer).__name__ not in others}
    for layer in layers.values():
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise Unserved(f"its cache has a {type(layer).__name__}, and not plain keys and values")
    return layers


def recurrent_layers(cache: DynamicCache) -> dict[int, Any]:
    return {at: layer for at, layer in enumerate(cache.layers) if type(layer) is LinearAttentionLayer}


def cache_keyword(module: nn.Module) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(type(module).forward).parameters else "past_key_values"


def agree(ours: Tensor, stock: Tensor) -> bool:
    """Up to rounding. A NaN agrees with anything, since sampling reports it with a better reason."""
    tolerance = max(1e-3, 8 * torch.finfo(stock.dtype).eps)
    return ours.shape == stock.shape and not (ours.float() - stock).norm() > tolerance * stock.float().norm()


def example_tokens(decoder: Any, *shape: int) -> dict[str, Tensor]:
    """Ids or, for a decoder that its owner feeds without an embedding, embeddings."""
    generator = torch.Generator().manual_seed(0)
    if any(isinstance(module, nn.Embedding) for module in decoder.modules()):
        # Special tokens, such as an image's, usually come last.
        most = max(decoder.config.get_text_config().vocab_size // 2, 1)
        return {"input_ids": torch.randint(most, shape, generator=generator, device="cpu").to(decoder.device)}
    embeddings = torch.randn((*shape, decoder.config.hidden_size), generator=generator, device="cpu")
    return {"inputs_embeds": embeddings.to(decoder.device, decoder.dtype)}


class LengthOnlyCache(DynamicCache):
    """Claims to hold `length` tokens, and stores nothing."""

    def __init__(self, config: Any, length: int) -> None:
        super().__init__(config=config)
        self._length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return key_states, value_states


class StockRun:
    """A few tokens through the model as it is, and what came out of its decoder, its cache and its head."""

    length = ROWS + COLUMNS - 1

    def __init__(self, model: Any, trunk: Sequence[Any], configs: Sequence[Any]) -> None:
        self._config = trunk[-1].config
        given = example_tokens(trunk[-1], ROWS, COLUMNS)
        (self._tokens,) = given.values()
        columns = torch.arange(COLUMNS, device=self._tokens.device)
        self._positions = torch.stack([columns + row for row in range(ROWS)])
        self._packed = self._tokens.flatten(0, 1), self._positions.flatten()
        self._cache = DynamicCache(config=self._config)
        given |= {"position_ids": self._positions, "attention_mask": torch.ones_like(self._positions)}

        results: list[tuple[Any, Any]] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(overriding(configs, **{ATTENTION_KEY: "eager"}))
            stack.enter_context(refusing("it does not run on a few plain tokens"))
            for module in trunk:
                stack.enter_context(module.register_forward_hook(lambda m, _, out: results.append((m, out))))
            output = model(**given, **{cache_keyword(model): self._cache}, use_cache=True, return_dict=True)
        # The decoder is the outermost module that gives hidden states, and so the last to return them.
        results = [item for item in results if hasattr(item[1], "last_hidden_state")]
        if not results:
            raise Unserved("no part of it returns a last_hidden_state")
        self.decoder, self.result = results[-1]
        self.hidden: Tensor = self.result.last_hidden_state.flatten(0, 1)
        self._has_head = self.decoder is not model
        if self._has_head and not hasattr(output, "logits"):
            raise Unserved("its head gives no logits")
        self.logits: Tensor = output.logits.flatten(0, 1) if self._has_head else self.hidden

    def compare(self, body: Callable[..., Tensor], head: Callable[..., Tensor]) -> "DenseLayers":
        """Run our body and head on the same tokens, and give what the attention layers turned out to be."""
        found = DenseLayers(self._config)
        with refusing("its decoder does not run on our attention"):
            hidden = body(*self._packed, graphcomp_layers=found)
        with refusing("its head does not run by itself"):
            logits = head(self.hidden) if self._has_head else self.hidden

        kept, indices = kv_layers(self._cache), sorted([*found.layers, *recurrent_layers(self._cache)])
        if indices != list(range(len(indices))) or list(found.stored) != list(kept):
            raise Unserved("not every layer calls transformers' attention interface")
        if any(span(found.layers[i]) != getattr(layer, "sliding_window", None) for i, layer in kept.items()):
            raise Unserved("its attention masks differ from what its layers ask of attention")
        if not agree(hidden, self.hidden):
            raise Unserved("its tokens affect each other outside attention, or it ignores position_ids")
        if not agree(logits, self.logits):
            raise Unserved("its logits depend on more than the decoder's hidden states")
        return found

    def caches_what_it_reads(self, found: "DenseLayers") -> bool:
        """Whether the stock cache holds the very keys and values that attention gets, as our pages do."""
        return all(
            stock is not None and agree(_by_row(ours)[:, :, -stock.shape[2] :], stock)
            for layer, pair in zip(kv_layers(self._cache).values(), found.stored.values(), strict=True)
            for ours, stock in zip(pair, (layer.keys, layer.values), strict=True)
        )

    def longest_cache(self, body: Callable[..., Tensor]) -> int:
        """We give the model no cache, so we serve only the lengths of one that make no difference to it."""

        def run(length: int) -> Tensor:
            cache = {cache_keyword(self.decoder): LengthOnlyCache(self._config, length)}
            with refusing("its decoder does not run on our attention"):
                return body(*self._packed, graphcomp_layers=DenseLayers(self._config), **cache)

        most, first = getattr(self._config, "max_position_embeddings", None) or 2**20, run(0)
        # Equal to the bit, if the model's kernels allow, since the effect may begin very small.
        same = torch.equal if torch.equal(first, run(0)) else agree
        if same(run(most - 1), first):
            return 2**62
        longest = bisect.bisect_left(range(most), True, key=lambda length: not same(run(length), first))
        if longest <= 1:
            raise Unserved("it takes positions from the length of its cache")
        return longest


def span(layer: Attention) -> int | None:
    """The most tokens that a layer looks back over, which is how many the stock cache keeps for it."""
    return layer.settings.window or layer.settings.chunk


class DenseLayers:
    """Stands in for `PagedLayers`: notes what each layer asks for, and attends within the example's rows."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.layers: dict[int, Attention] = {}
        self.modules: list[nn.Module] = []
        self.stored: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(
        self, module: Any, asked: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, sinks: Any
    ) -> Tensor:
        self.modules.append(module)
        if (index := module.layer_idx) in self.layers:
            raise GraphcompError(f"layer {index} attends twice")
        # transformers tells attention nothing of chunks. They are only in its masks.
        if (kinds := getattr(self._config, "layer_types", None)) and kinds[index] == "chunked_attention":
            asked = asked | {"chunk": self._config.attention_chunk_size}
        source = next((at for at, pair in self.stored.items() if pair[0] is k and pair[1] is v), index)
        self.stored.setdefault(source, (k, v))
        layer = self.layers[index] = self.layers.get(source) or Attention(index, **asked)
        if name := differing(layer, asked):
            raise GraphcompError(f"layer {index} reads the keys of layer {source} with another {name}")

        settings, columns = layer.settings, torch.arange(COLUMNS, device=q.device)
        q, k, v = (_by_row(x).repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (q, k, v))
        scores = q @ k.mT * settings.scale
        if settings.logit_cap:
            scores = (scores / settings.logit_cap).tanh() * settings.logit_cap
        is_hidden = (columns > columns[:, None]) | (columns < settings.oldest_seen(columns)[:, None])
        scores = scores.masked_fill(is_hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks[:, None, None].expand(ROWS, -1, COLUMNS, 1)), dim=-1)
            # transformers rounds here too, and layers of experts magnify a difference in the last bit.
            scores = scores - scores.amax(-1, keepdim=True)
        attended = scores.softmax(-1, dtype=torch.float32)[..., :COLUMNS].to(v.dtype) @ v
        return attended.transpose(1, 2).flatten(0, 1)[:, None]


def _by_row(x: Tensor) -> Tensor:
    # [rows * columns, heads, 1, size] -> [rows, heads, columns, size]
    return x.squeeze(2).unflatten(0, (ROWS, COLUMNS)).transpose(1, 2)


@contextlib.contextmanager
def refusing(cause: str) -> Iterator[None]:
    """A model's code can fail in any way on inputs that it was not written for."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Unserved(f"{cause} ({str(error).strip().partition(chr(10))[0]})") from None
