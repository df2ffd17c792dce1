"""A transformers encoder on a flattened batch, so that only the number of its tokens picks a graph.

The model's own code gets the tokens as `[tokens, 1]`: a batch of sequences of one token. Only attention knows
where a sequence ends. Padded positions are computed like any other, so every output is stock's.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from graphcomp._errors import GraphcompError
from graphcomp._torch import core
from graphcomp.custom_ops._attention import bidirectional
from graphcomp.models._architectures.hf import checks, ops
from graphcomp.models._architectures.hf.parts import Unserved, configs_of, overriding, view, without_hooks

NAME = "graphcomp_encoder"
ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids")

_MAX_SHAPES, _MAX_KEPT_TOKENS = 512, 2048
_ROWS, _COLUMNS = 3, 12  # of the check


class Visible(NamedTuple):
    """What the model gets for a mask. It hands that to the layers that it is for."""

    is_key: Tensor  # [tokens]
    reach: int | None


class FlatEncoder(nn.Module):
    """Making one compares a short run with stock's, and raises `Unserved` if they differ."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        config, names = encoder.config, inspect.signature(type(encoder).forward).parameters
        if not {"input_ids", "attention_mask", "position_ids"} <= names.keys():
            raise Unserved("it takes no tokens, mask or positions")
        if not bidirectional.runs_on(encoder.device, encoder.dtype) or not encoder.is_backend_compatible():
            raise Unserved("it cannot use our attention")
        self.encoder, self.view = encoder, view(encoder, (), {})
        self.averages = config._attn_implementation == "eager"
        self.most: int = getattr(config, "max_position_embeddings", None) or 2**30
        self._names = names.keys() & ARGUMENTS
        self._configs = configs_of(encoder.modules())
        self._shapes: dict[torch.Size, tuple[Tensor, Tensor]] = {}
        self._pad: int | None = None  # if set, positions count the other tokens, from one past this id
        self._is_per_token: dict[str, bool] = {}  # each output; the others are those of a row's first token
        self._result: Any = None
        with torch.no_grad(), core.only_autocast(()), without_hooks(encoder.modules()):
            self._check()

    def takes(self, given: Mapping[str, Any]) -> bool:
        """Whether a call's arguments are plain `[batch, length]` tensors that it knows."""
        ids = given.get("input_ids")
        if not isinstance(ids, Tensor) or ids.dim() != 2 or not given.keys() <= self._names:
            return False
        are_alike = all(isinstance(x, Tensor) and x.shape == ids.shape for x in given.values())
        first = 0 if self._pad is None else self._pad + 1
        return are_alike and ids.numel() > 0 and first + ids.shape[1] <= self.most

    def on_batch(self, run: Callable[..., Any], given: Mapping[str, Tensor]) -> Any:
        """What the encoder returns for a call that it `takes`. `run` is `forward`, compiled or not."""
        ids = given["input_ids"]
        count, width = ids.shape
        positions, length = self._shapes.get(ids.shape) or self._new_shape(ids)
        if self._pad is not None:
            is_token = ids != self._pad
            positions = (is_token.cumsum(1) * is_token + self._pad).reshape(-1)
        flat = [None if (x := given.get(name)) is None else x.contiguous().view(-1) for name in ARGUMENTS]
        with overriding(self._configs, **{ops.ATTENTION_KEY: NAME}):
            outputs = run(*flat, positions, length)
        fields = {
            name: x.view(count, width, -1) if is_per_token else x[::width].clone()
            for (name, is_per_token), x in zip(self._is_per_token.items(), outputs, strict=True)
        }
        return self._result(**fields)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        positions: Tensor,
        length: Tensor,
    ) -> list[Tensor]:
        # [tokens] each, and [1] -> [tokens, channels] each
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids[:, None]}
        result = self.view(
            input_ids=input_ids[:, None],
            attention_mask=mask[:, None],
            position_ids=positions[:, None],
            graphcomp_flat=(length, self.averages),
            **types,
        )
        return [x.flatten(1) for x in result.values()]

    def _new_shape(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's column, and the length. They are kept for the calls that a launch would slow."""
        (count, width), device = ids.shape, ids.device
        with torch.inference_mode(False):
            made = torch.arange(width, device=device).repeat(count), torch.full((1,), width, device=device)
        if ids.numel() <= _MAX_KEPT_TOKENS:
            self._shapes = (self._shapes if len(self._shapes) < _MAX_SHAPES else {}) | {ids.shape: made}
        return made

    def _check(self) -> None:
        encoder = self.encoder
        with checks.refusing("it does not run on a few plain tokens"):
            given = self._example()
            stock = type(encoder).forward(encoder, **given, return_dict=True)
        if not all(isinstance(x, Tensor) and x.dim() in (2, 3) for x in stock.values()):
            raise Unserved("it returns more than hidden states")
        self._result, self._is_per_token = type(stock), {name: x.dim() == 3 for name, x in stock.items()}
        # Positions are the columns or, as in RoBERTa, a count of the tokens that are no padding.
        for pad in dict.fromkeys((None, getattr(encoder.config, "pad_token_id", None))):
            self._pad = pad
            with checks.refusing("it does not run on our attention"):
                ours = self.on_batch(self.forward, given)
            if all(x.isfinite().all() and _agree_by_token(x, stock[name]) for name, x in ours.items()):
                return
        raise Unserved("its tokens affect each other outside attention, or it has its own positions")

    def _example(self) -> dict[str, Tensor]:
        """Padded on either side, and with every special token, since a model may look for those."""
        config, given = self.encoder.config, checks.example_tokens(self.encoder, _ROWS, _COLUMNS)
        ids = given["input_ids"]
        named = {name: id for name, id in vars(config).items() if name.endswith("_token_id")}
        special = [id for id in named.values() if isinstance(id, int) and 0 <= id < config.vocab_size]
        for column, id in enumerate(special[: _COLUMNS - 2], 1):
            ids[0, column] = id
        mask = given["attention_mask"] = torch.ones_like(ids)
        mask[1, :2] = mask[2, -2:] = 0
        if named.get("pad_token_id") in special:
            ids.masked_fill_(mask == 0, named["pad_token_id"])
        if "token_type_ids" in self._names and getattr(config, "type_vocab_size", None):
            given["token_type_ids"] = ids % 2 % config.type_vocab_size
        return given


def _agree_by_token(ours: Tensor, stock: Tensor) -> bool:
    """One wrong token of many would pass for rounding."""
    return ours.shape == stock.shape and all(map(checks.agree, ours.flatten(0, -2), stock.flatten(0, -2)))


def _visible(
    *, attention_mask: Tensor, mask_function: Any, local_size: int | None = None, **_: Any
) -> Visible:
    if not torch.compiler.is_dynamo_compiling():
        at = torch.arange(2 * (local_size or 2**15) + 3, device="cpu")
        middle = at[len(at) // 2]
        expected = (at - middle).abs() <= (local_size or len(at))
        if (mask_function(at[0], at[0], middle, at) != expected).any():
            raise GraphcompError("its mask is more than padding and a window")
    return Visible(attention_mask[:, 0], local_size)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visible,
    *,
    graphcomp_flat: tuple[Tensor, bool],
    scaling: float | None = None,
    sliding_window: int | None = None,  # the mask has it too
    **others: Any,
) -> tuple[Tensor, None]:
    # [tokens, heads, 1, size] each -> [tokens, 1, heads, size]
    ops.refuse_others(others)
    (length, averages), size = graphcomp_flat, query.shape[3]
    if value.shape[3] != size or size * value.dtype.itemsize > bidirectional.MAX_HEAD_BYTES:
        raise GraphcompError("its heads are too large, or differ in size")
    q, k, v = (x[:, :, 0].to(value.dtype) for x in (query, key, value))  # autocast may give several dtypes
    output, scale = q.new_empty(q.shape), size**-0.5 if scaling is None else scaling
    is_key, reach = attention_mask
    bidirectional.bidirectional_attention(q, k, v, is_key, length, output, scale, reach, averages)
    return output[:, None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _visible)
