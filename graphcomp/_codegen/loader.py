"""Find each piece's compiled variant for a call's sizes: in memory, on disk, or by compiling it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphcomp import _clock, _observers
from graphcomp._cache import facts
from graphcomp._cache.store import Store, digest
from graphcomp._codegen import fused_calls
from graphcomp._codegen.variant import FusionPass, Variant
from graphcomp._options import Options
from graphcomp._splitting.code import Function
from graphcomp._splitting.program import Piece, Program
from graphcomp._splitting.views import put_back
from graphcomp._torch import core
from graphcomp._tracing.shapes import Layout, Sizes, evaluate

ALIGNMENT = 16  # bytes; GPU kernels from Inductor assume it of their inputs


@dataclass(frozen=True)
class CodegenConfig:
    """How one callable's pieces are compiled, and where they are stored."""

    options: Options
    fusion: FusionPass
    store: Store
    report: Callable[[Variant, bool], None]  # told of each variant, and whether it was stored

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        passes = digest(*map(facts.fingerprint, self.options.passes)) if self.options.passes else "none"
        settings = {"compiler": str(self.options.compiler), "fusion": str(self.options.fusion)}
        return facts.software() | settings | {"passes": passes}


class PieceLoader:
    def __init__(self, program: Program, codegen: CodegenConfig) -> None:
        self._program, self._codegen = program, codegen
        self._known: list[list[tuple[str, Function]]] = [[] for _ in program.pieces]
        self._fused: list[Variant] = []
        fuses = codegen.options.fusion and codegen.fusion.applies(program.device)
        self._fusion = codegen.fusion if fuses else None
        self._facts = codegen.facts | facts.hardware(program.device) | {"fused": str(bool(self._fusion))}
        for index, piece in enumerate(program.pieces):
            if not piece.launches:
                self._add(index, Variant("True", piece.code))

    def at(self, sizes: Sizes) -> list[Function]:
        """A function for each piece. It takes a list of the sizes and then the inputs."""
        with _clock.phase("look in the cache"):
            missing = self._find_stored(sizes)
        self.start_kernels(sizes)
        if missing:
            with self._codegen.store.building([piece.key for piece in self._program.pieces], self._facts):
                if missing := self._find_stored(sizes):  # another process may have made them meanwhile
                    with _clock.without_collection(), _clock.phase("fuse and compile"):
                        self._compile(missing, sizes)
        return [self._find(index, sizes) for index in range(len(self._known))]  # type: ignore[misc]

    def start_kernels(self, sizes: Sizes) -> None:
        """Have the fused kernels of the variants in memory built side by side. It does not wait for them."""
        variants = [variant for variant in self._fused if evaluate(variant.condition, sizes)]
        fused_calls.start_kernels([call for variant in variants for call in variant.calls], sizes)

    def _find(self, index: int, sizes: Sizes) -> Function | None:
        return next(
            (function for condition, function in self._known[index] if evaluate(condition, sizes)), None
        )

    def _find_stored(self, sizes: Sizes) -> list[int]:
        """Load what the disk has for these sizes. Gives the pieces that are still missing."""
        store = self._codegen.store
        may_load = not any(observer.wants_kernels for observer in _observers.watching())
        for index, piece in enumerate(self._program.pieces):
            if may_load and piece.key and not self._find(index, sizes):
                known = self._facts_of(piece)
                if variant := store.find("piece", known, lambda each: evaluate(each.condition, sizes)):
                    self._add(index, variant)
                    self._codegen.report(variant, True)
        return [index for index in range(len(self._known)) if not self._find(index, sizes)]

    @_clock.with_deep_stack
    def _compile(self, missing: list[int], sizes: Sizes) -> None:
        from graphcomp._codegen.compile import Compilation

        pieces = [self._program.pieces[index] for index in missing]
        variants = Compilation(sizes, self._program.condition, self._codegen.options, self._fusion).run(
            pieces
        )
        for index, piece, variant in zip(missing, pieces, variants, strict=True):
            for observer in _observers.watching():
                observer.compiled(piece, variant)
            self._codegen.report(variant, False)
            if piece.key and not variant.failure:
                self._codegen.store.save("piece", self._facts_of(piece), variant.condition, variant)
            self._add(index, variant)

    def _facts_of(self, piece: Piece) -> dict[str, str]:
        return self._facts | {"graph": str(piece.key), "settings": repr(core.ambient_state())}

    def _add(self, index: int, variant: Variant) -> None:
        piece, function = self._program.pieces[index], variant.code.load()
        if variant.calls:
            self._fused.append(variant)
        if variant.aligned:
            function = _aligning(function, piece)
        self._known[index].append(
            (variant.condition, _with_views(function, piece) if piece.views else function)
        )


def _aligning(function: Function, piece: Piece) -> Function:
    first = -len(piece.inputs)

    def call(args: list[Any]) -> Sequence[Any]:
        stray = {i: args[first + i] for i in range(-first) if args[first + i].data_ptr() % ALIGNMENT}
        if not stray:
            return function(args)
        copies = {index: copy_of(tensor) for index, tensor in stray.items()}
        for index, copy in copies.items():
            args[first + index] = copy
        results = function(args)
        for index in stray.keys() & piece.written:
            stray[index].copy_(copies[index])
        return results

    return call


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in new memory, with the same strides even if they leave gaps or repeat."""
    memory = tensor.as_strided((Layout.of(tensor).span,), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def _with_views(function: Function, piece: Piece) -> Function:
    def call(args: list[Any]) -> Sequence[Any]:
        count = len(args) - len(piece.inputs)
        sizes, inputs = args[:count], args[count:]
        return put_back(piece.views or (), inputs, function(args), piece.results, sizes)

    return call
