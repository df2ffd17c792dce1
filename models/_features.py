"""The Engine's optional features: their keywords, and which of them cannot be combined."""

import dataclasses
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from graphcomp._errors import GraphcompError
from graphcomp.models._kv import KVOptions
from graphcomp.models._prefixes import PrefixOptions
from graphcomp.models._quantization import WeightOptions
from graphcomp.models._sparse import SparseOptions
from graphcomp.models._speculation.options import SpeculationOptions


@dataclass(frozen=True, kw_only=True)
class Features:
    kv: KVOptions
    prefixes: PrefixOptions
    sparse: SparseOptions
    weights: WeightOptions
    speculation: SpeculationOptions

    def __post_init__(self) -> None:
        for name in ("kv_dtype", "block_attention"):
            if self.speculation.draft and getattr(self.kv, name):
                raise GraphcompError(f"draft cannot be combined with {name}. Leave out one of them.")

    def check(self, attention: str | None) -> None:
        for name, given in (("kv_dtype='int8'", self.kv.kv_dtype), ("draft", self.speculation.draft)):
            if attention == "double-sparsity" and given:
                raise GraphcompError(f"{name} cannot be combined with {attention}. Leave out one of them.")

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self:
        """Remove the features' keywords from `keywords`, and check them."""
        groups = {}
        for name, group in typing.get_type_hints(cls).items():
            given = [field.name for field in dataclasses.fields(group) if field.name in keywords]
            groups[name] = group(**{keyword: keywords.pop(keyword) for keyword in given})
        return cls(**groups)

    @classmethod
    def keywords(cls) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
        """Each keyword's field and type."""
        for group in typing.get_type_hints(cls).values():
            types = typing.get_type_hints(group)
            yield from ((field, types[field.name]) for field in dataclasses.fields(group))
