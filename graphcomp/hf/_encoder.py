"""Serve an encoder's `forward`: on a flattened batch where that is stock's maths, and else as it is written.

Flattening is an optimisation. A model or a call that could tell is compiled in stock's layout, and each of
its shapes gets a graph.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

import graphcomp
from graphcomp._compile.api import before_new_trace, call_repeatable
from graphcomp._options import CAPTURE_SIZES
from graphcomp._runtime.counters import logger
from graphcomp._split_op import TORCH_ATTENTION
from graphcomp.hf._calls import CACHES, OPTIONAL_OUTPUTS, argument_names, check_mode, is_set
from graphcomp.hf._user_code import check_attention, refuse_user_code, remove_collecting_hooks
from graphcomp.models._architectures.hf.checks import check_placement
from graphcomp.models._architectures.hf.encoder import ARGUMENTS, FlatEncoder
from graphcomp.models._architectures.hf.parts import Unserved

# Up to 32 sequences of 512 tokens. A larger batch keeps a GPU busy without a graph.
TOKEN_BUCKETS = (*CAPTURE_SIZES, *(step << power for power in range(8, 12) for step in (5, 6, 7, 8)))
BATCH_SIZES = tuple(range(1, 33))  # a padded row would cost as much as a real one


def is_encoder(model: Any) -> bool:
    """Whether a model that generates nothing also has no causal attention."""
    flags = {bool(vars(module)["is_causal"]) for module in model.modules() if "is_causal" in vars(module)}
    keeps_state = any("cache" in name or name in CACHES for name in argument_names(model.base_model))
    return (
        flags == {False} if flags else not keeps_state or getattr(model.config, "is_decoder", None) is False
    )


class EncoderRunner:
    def __init__(self, encoder: Any, options: Mapping[str, Any]) -> None:
        check_placement(encoder, list(encoder.modules()))
        self.encoder = encoder
        self._names = argument_names(encoder)
        self._takes_ids = "input_ids" in self._names
        lengths = {name: {0: "batch", 1: "length"} for name in ARGUMENTS} if self._takes_ids else None
        defaults = {"capture_sizes": BATCH_SIZES, "padding": "never", "dynamic": lengths}
        attention = [TORCH_ATTENTION] if encoder.config._attn_implementation == "sdpa" else []
        cuts = {"split_ops": (*attention, *options.get("split_ops", ()))}
        self._whole = graphcomp.compile(_AsWritten(encoder), **{**defaults, **options, **cuts})
        before_new_trace(self._whole, lambda: remove_collecting_hooks([encoder]))
        self.parts: list[Any] = [self._whole]
        self._logged: set[str] = set()
        self._flat = self._flattened(options)

    def forward_of(self, module: nn.Module) -> Callable[..., Any] | None:
        return self.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given, config = dict(zip(self._names, args, strict=False)) | kwargs, self.encoder.config
        settings = {
            name: getattr(config, name, None) if (value := given.pop(name, None)) is None else value
            for name in (*OPTIONAL_OUTPUTS[:2], "return_dict")
        }
        given = {name: value for name, value in given.items() if value is not None}
        for name in (*OPTIONAL_OUTPUTS, *CACHES):
            if is_set(settings.get(name, given.get(name))):
                raise Unserved(f"the call sets {name}")
        check_mode(self.encoder, given.values())
        result = self._run(given)
        return result if settings["return_dict"] else result.to_tuple()

    def _run(self, given: dict[str, Any]) -> Any:
        if self._flat is not None:
            try:
                if not self._flat.takes(given):
                    raise Unserved("a call has more than ids, a mask and token types, or is too long")
                return self._flat.on_batch(functools.partial(call_repeatable, self._flat), given)
            except Unserved as reason:
                self._log_layout(str(reason))
        shapes = {getattr(given[name], "shape", None) for name in ARGUMENTS if name in given}
        if self._takes_ids and (len(shapes) > 1 or any(shape is None or len(shape) != 2 for shape in shapes)):
            raise Unserved("its ids, mask and token types are not all [batch, length]")
        # One order and one layout, so that callers share a trace.
        return self._whole(
            **{name: x.contiguous() if isinstance(x, Tensor) else x for name, x in sorted(given.items())}
        )

    def _flattened(self, options: Mapping[str, Any]) -> FlatEncoder | None:
        if options.get("compiler", "inductor") is None:  # no trace would tell when a hook is added
            return None
        try:
            check_attention(self.encoder)
            flat = FlatEncoder(self.encoder)
        except Unserved as reason:
            self._log_layout(str(reason))
            return None
        tokens = dict.fromkeys((*ARGUMENTS, "positions"), 0)
        self.parts.append(
            graphcomp.compile(flat, **{"capture_sizes": TOKEN_BUCKETS, **options}, dynamic=tokens)
        )
        # Added code fails a trace's guards, so only then is it worth looking for.
        before_new_trace(flat, lambda: refuse_user_code(self.encoder, list(self.encoder.modules())[1:]))
        return flat

    def _log_layout(self, reason: str) -> None:
        if reason not in self._logged:
            self._logged.add(reason)
            logger.info("%s keeps its [batch, length], because %s.", type(self.encoder).__name__, reason)


class _AsWritten(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, **given: Tensor) -> Any:
        return type(self.encoder).forward(self.encoder, **given, return_dict=True)
