"""The Engine's optional features: their keywords, and which of them cannot be combined."""

import dataclasses
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops import AttentionBackend, KVCache
from graphcomp.models._engine.kv import KVOptions
from graphcomp.models._engine.prefixes import PrefixOptions
from graphcomp.models._engine.sparse import SparseOptions
from graphcomp.models._engine.speculation.options import SpeculationOptions
from graphcomp.models._loading.quantization import WeightOptions

AttentionName = Literal["triton", "torch", "double-sparsity"]

Backend = AttentionName | Callable[[KVCache], AttentionBackend] | None

_OWN_BACKEND = "an attention backend of your own"
_CONFLICTS = (
    ("draft", _OWN_BACKEND),
    ("draft", "kv_dtype"),
    ("draft", "block_attention"),
    ("draft", "double-sparsity"),
    ("kv_dtype", "double-sparsity"),
)


def _given(*groups: Any) -> list[str]:
    """The keywords that are not at their defaults."""
    fields = ((group, field) for group in groups for field in dataclasses.fields(group))
    return [field.name for group, field in fields if getattr(group, field.name) != field.default]


@dataclass(frozen=True, kw_only=True)
class Features:
    attention: Backend
    kv: KVOptions
    prefixes: PrefixOptions
    sparse: SparseOptions
    weights: WeightOptions
    speculation: SpeculationOptions

    def __post_init__(self) -> None:
        if not callable(self.attention) and self.attention not in (None, *typing.get_args(AttentionName)):
            raise GraphcompError(
                f"attention must be 'triton' or 'torch', or 'double-sparsity', or a subclass of "
                f"AttentionBackend, got {self.attention!r:.60}."
            )
        if not self.is_sparse and (unused := _given(self.sparse)):
            raise GraphcompError(f"{unused[0]} needs sparse attention. Add attention='double-sparsity'.")
        backend = _OWN_BACKEND if callable(self.attention) else self.attention
        given = [backend, *_given(self.kv, self.speculation)]
        for first, second in _CONFLICTS:
            if first in given and second in given:
                raise GraphcompError(f"{first} cannot be combined with {second}. Leave out one of them.")

    @property
    def decodes_exactly(self) -> bool:
        """Whether decoding is known to give the keys and values that a prefill would."""
        return self.attention in (None, "triton", "torch")

    def need_our_decoder(self) -> list[str]:
        """Those in use that reach into the layers or the loader of our own decoder."""
        names = _given(self.kv, self.sparse)
        if not self.speculation.is_lookup:
            names += _given(self.speculation)
        return ["double-sparsity"] * self.is_sparse + names

    @property
    def is_sparse(self) -> bool:
        return self.attention == "double-sparsity"

    @classmethod
    def take(cls, attention: Backend, keywords: dict[str, Any]) -> Self:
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
