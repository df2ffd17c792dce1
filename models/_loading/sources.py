"""Find where a checkpoint's tensors go in a transformers model, by transformers' own rules for renaming.

A quantised weight is looked up under the name that it would have if it were floating.
"""

import collections
import re
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from graphcomp.models._architectures.hf.quantized import Matrix
from graphcomp.models._architectures.quantized import Declaration
from graphcomp.models._loading.layouts import NUMBERS, Stored, shape_of
from graphcomp.models._loading.tensors import Tensors

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])  # conversions that only place experts


class Source(NamedTuple):
    """A weight in the files. It gives one parameter, or a part of one."""

    name: str  # what it is called, or would be, as a floating tensor
    stored: Stored | None  # `None` if it is floating
    converter: Any  # what transformers does to it, if anything
    part: int  # its place among the converter's inputs: 0 for a gate projection, and 1 for an up


class Piece(NamedTuple):
    """A source as it is, in a matrix."""

    name: str
    stored: Stored | None
    shape: tuple[int, ...]
    start: int = 0
    expert: int | None = None


class Sources:
    """`by_parameter` leaves out what the model has no use for, such as a drafter's layer."""

    def __init__(self, shell: Any, tensors: Tensors, declaration: Declaration | None) -> None:
        rules = get_model_conversion_mapping(shell)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix, self._state, self._tensors = shell.base_model_prefix, shell.state_dict(), tensors
        self._declaration = declaration
        converters = {pattern: each for each in self._converters for pattern in each.source_patterns}

        self.by_parameter: dict[str, list[Source]] = collections.defaultdict(list)
        self.unused: dict[str, str] = {}  # the other tensors, each with its name in the model
        for key in tensors:
            end = next((end for end in NUMBERS if key.endswith(end) and not tensors.is_floating(key)), "")
            module = key.removesuffix(end)
            name = f"{module}.weight" if end.startswith(".") else module
            target, pattern = self._renamed(name)
            if target not in self._state:
                self.unused[key] = target
                continue
            converter = converters.get(pattern)
            stored = self._stored(key, module, target, converter) if end else None
            if stored is None and self._state[target].is_floating_point() and not tensors.is_floating(key):
                raise tensors.unexpected(key)  # transformers would take its numbers for the weight itself
            part = converter.source_patterns.index(pattern) if converter else 0
            self.by_parameter[target].append(Source(name, stored, converter, part))

    def pieces(self, matrix: Matrix) -> list[Piece] | None:
        """Those that fill a matrix, or `None` if transformers has to make it from its sources."""
        if not (sources := self.by_parameter.get(matrix.name)):
            return None
        first, (*stack, rows, columns) = sources[0], matrix.shape
        if first.stored and (not first.converter or first.stored.encoding.layout == "stacked_fp4"):
            return [Piece(first.name, first.stored._replace(shape=matrix.shape), matrix.shape)]
        if not first.converter:
            return None if stack or matrix.is_transposed else [Piece(first.name, None, matrix.shape)]
        steps = first.converter.operations
        is_stacking = [type(each).__name__ for each in steps] in _STACKING
        if (
            not stack
            or matrix.is_transposed
            or not is_stacking
            or [s.dim for s in steps] not in ([0], [0, 1])
        ):
            return None

        shape = rows // len(first.converter.source_patterns), columns
        pieces = [
            Piece(name, stored and stored._replace(shape=shape), shape, part * shape[0], _expert(name))
            for name, stored, _, part in sources
        ]
        found = {(piece.expert, piece.start) for piece in pieces}
        wanted = {(expert, start) for expert in range(stack[0]) for start in range(0, rows, shape[0])}
        if missing := wanted - found:
            raise self._tensors.lacking([f"a weight of expert {min(missing)[0]} of {matrix.name}"])
        if extra := [piece for piece in pieces if (piece.expert, piece.start) not in wanted]:
            raise self._tensors.unexpected(self._key(extra[0]))
        return pieces

    def _key(self, piece: Piece) -> str:
        return piece.stored.specs(self._tensors)["numbers"].name if piece.stored else piece.name

    def _renamed(self, name: str) -> tuple[str, Any]:
        target, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._state
        )
        return (name, None) if target not in self._state and name in self._state else (target, pattern)

    def _stored(self, key: str, module: str, target: str, converter: Any) -> Stored | None:
        renamed, _ = rename_source_key(f"{module}.", self._renamings, [])
        names = renamed.removesuffix(".") if converter else target.removesuffix(".weight"), module
        if not (encoding := self._declaration and self._declaration.encoding(*names)):
            return None
        shape = shape_of(self._tensors.shape(key), encoding)
        return Stored(module, shape, encoding)


def _expert(name: str) -> int:
    return int(re.findall(r"\.(\d+)(?=\.)", name)[-1])
