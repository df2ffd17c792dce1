"""Let the model decide its inputs: find out what its own code makes of the arguments of a call.

Our body takes only tokens and positions. A call that leaves out positions, or that has more arguments, is
served once the model's own code has shown that they come to the same thing.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface, DynamicCache

from graphcomp.models._architectures.hf import checks
from graphcomp.models._architectures.hf.adapter import TransformersLM
from graphcomp.models._architectures.hf.ops import ATTENTION_KEY, full_mask
from graphcomp.models._architectures.hf.parts import ModuleView, Unserved, overriding, view, without_hooks

# Masks are always spelled out under this name, so that two can be compared.
_FULL_MASKS = "graphcomp_masks"
AttentionMaskInterface.register(_FULL_MASKS, full_mask)


class Inputs:
    def __init__(self, model: TransformersLM) -> None:
        self._model, self._text = model, model.trunk[-1]
        self._is_wrapped = model.decoder is not self._text
        self._counts: dict[bool, bool] = {}  # `_counts_columns`, asked once

    def positions(
        self, plain: dict[str, Any], extras: Mapping[str, Any], past: int, hooked: Iterable[nn.Module]
    ) -> Tensor:
        """The positions of a call whose `plain` arguments are its tokens, its mask and any positions.

        Raises `Unserved` if its `extras` matter, or if its default positions cannot be told.
        """
        positions = plain["position_ids"]
        if positions is not None and not extras:
            return positions  # type: ignore[no-any-return]
        for name, value in extras.items():
            if not self._is_wrapped or not _is_label(value):
                raise Unserved(f"the call sets {name}")
        with torch.no_grad(), without_hooks(hooked):
            theirs = self._handed_on(plain | dict(extras), past) if self._is_wrapped else {}
            if positions is None and (positions := theirs.get("position_ids")) is None:
                mask = plain["attention_mask"]
                is_padded = mask is not None and not mask.all()
                if is_padded not in self._counts:
                    self._counts[is_padded] = self._counts_columns(is_padded)
                if not self._counts[is_padded]:
                    raise Unserved("it has its own way to count positions. Pass position_ids")
                tokens = next(iter(plain.values()))
                positions = torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]
            if self._is_wrapped:
                ours = self._handed_on(plain | {"position_ids": positions}, past)
                if theirs.get("position_ids") is None:
                    theirs["position_ids"] = ours.get("position_ids")
                if not _equal(ours, theirs):
                    raise Unserved(f"the call sets {' and '.join(extras) or 'no position_ids'}")
        return positions  # type: ignore[no-any-return]

    def _handed_on(self, arguments: dict[str, Any], past: int) -> dict[Any, Any]:
        """Run a multimodal wrapper only as far as its text decoder, and give what that would get."""
        model, cache = self._model, checks.LengthOnlyCache(self._text.config, past)
        wrapper = view(model.decoder, model.trunk, {self._text: _Stop(self._text, {})})
        with (
            overriding(model.configs, **{ATTENTION_KEY: _FULL_MASKS}),
            checks.refusing("its inputs are unusual"),
        ):
            try:
                wrapper(**arguments, **{checks.cache_keyword(model.decoder): cache})
            except _Stopped as stop:
                return {name: value for name, value in stop.args[0].items() if value is not cache}
        raise Unserved("the call does not reach its text decoder")

    def _counts_columns(self, is_padded: bool) -> bool:
        """Whether the default positions are the columns, also with a cache and with pad tokens."""
        text, columns = self._text, torch.arange(6, device=self._text.device)[None]
        ((name, tokens),) = checks.example_tokens(text, 2, 6).items()
        pad = getattr(text.config, "pad_token_id", None)
        if name == "input_ids" and pad is not None and 0 <= pad < text.config.vocab_size:
            tokens[:, 2] = pad
        mask = torch.cat((columns >= 0, columns >= is_padded)).long()

        def run(has_positions: bool) -> Tensor:
            given: dict[str, Any] = {
                checks.cache_keyword(text): DynamicCache(config=text.config),
                "use_cache": True,
            }
            hidden = []
            for part in (slice(0, 4), slice(4, 6)):
                given |= {name: tokens[:, part], "attention_mask": mask[:, : part.stop]}
                given |= {"position_ids": columns[:, part]} if has_positions else {}
                hidden.append(ModuleView(text, {})(**given).last_hidden_state[:, 1:])
            return torch.cat(hidden, dim=1)

        with checks.refusing("its default positions are unusual"):
            return checks.agree(run(True), run(False))


class _Stopped(Exception):
    pass


class _Stop(ModuleView):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise _Stopped(dict(enumerate(args)) | kwargs)


def _is_label(value: Any) -> bool:
    """Such as token types or an image's grid. Pixels and features always matter, and are costly to try."""
    return not value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, int | str | list)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return type(first) is type(second) and torch.equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_equal(first.get(key), second.get(key)) for key in first | second)
    return first is second or (isinstance(first, int | str) and first == second)
