"""The Engine's optional features: their keywords, and which of them cannot be combined."""

import dataclasses
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from graphcomp._errors import GraphcompError
from graphcomp.models._engine.kv import KVOptions
from graphcomp.models._engine.prefixes import PrefixOptions
from graphcomp.models._engine.sparse import SparseOptions
from graphcomp.models._engine.speculation.options import SpeculationOptions
from graphcomp.models._loading.quantization import WeightOptions

AttentionName = Literal["triton", "torch", "double-sparsity"]

_CONFLICTS = (
    ("draft", "kv_dtype"),
    ("draft", "block_attention"),
    ("draft", "double-sparsity"),
    ("kv_dtype", "double-sparsity"),
)


@dataclass(frozen=True, kw_only=True)
class Features:
    attention: AttentionName | None
    kv: KVOptions
    prefixes: PrefixOptions
    sparse: SparseOptions
    weights: WeightOptions
    speculation: SpeculationOptions

    def __post_init__(self) -> None:
        if self.attention not in (None, *typing.get_args(AttentionName)):
            raise GraphcompError(
                f"attention must be 'triton' or 'torch', or 'double-sparsity', got {self.attention!r}."
            )
        given = {**vars(self.kv), **vars(self.speculation), str(self.attention): True}
        for first, second in _CONFLICTS:
            if given.get(first) and given.get(second):
                raise GraphcompError(f"{first} cannot be combined with {second}. Leave out one of them.")

    @classmethod
    def take(cls, attention: AttentionName | None, keywords: dict[str, Any]) -> Self:
        """Remove the features' keywords from `keywords`, and check them."""
        groups = {}
        for name, group in cls._groups().items():
            given = [field.name for field in dataclasses.fields(group) if field.name in keywords]
            groups[name] = group(**{keyword: keywords.pop(keyword) for keyword in given})
        return cls(attention=attention, **groups)

    @classmethod
    def keywords(cls) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
        """Each keyword's field and type."""
        for group in cls._groups().values():
            types = typing.get_type_hints(group)
            yield from ((field, types[field.name]) for field in dataclasses.fields(group))

    @classmethod
    def _groups(cls) -> dict[str, Any]:
        return {
            each.name: each.type for each in dataclasses.fields(cls) if dataclasses.is_dataclass(each.type)
        }
