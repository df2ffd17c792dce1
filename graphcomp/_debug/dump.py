"""Write each graph, piece and kernel to a folder as the compiler makes it (`GRAPHCOMP_DUMP`, `--dump`).

Files are numbered in order, and never overwritten. An error here is noted in the index or logged, and never
fails the run.
"""

import dis
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

from torch import fx

from graphcomp._codegen.variant import Variant
from graphcomp._errors import brief
from graphcomp._observers import ObservedCall, Observer
from graphcomp._reason import Reason
from graphcomp._runtime.counters import logger
from graphcomp._splitting.build import Built
from graphcomp._splitting.program import Piece, PieceStep, Program, Slot
from graphcomp._torch import debugging

INDEX = "index.md"


def at(folder: str) -> "Dump":
    return _dump_at(Path(os.path.abspath(os.path.expanduser(folder))))


class Dump(Observer):
    wants_kernels = True

    def __init__(self, folder: Path) -> None:
        debugging.report_bytecode()
        self._folder, self._has_warned = folder, False
        self._names: dict[str, str] = {}  # of pieces, by their source

    def traced(self, call: ObservedCall, built: Built, entry: Any, miss: Reason | None) -> None:
        self._program(call.shared.counters.name, built)

    def built_part(self, built: Built) -> None:
        self._program("part", built)

    def refused(self, call: ObservedCall, reason: Reason) -> None:
        self._write(
            f"{call.shared.counters.name}-refused.txt", "why it is not one graph", lambda: str(reason)
        )

    def transformed(self, original: CodeType, code: CodeType) -> None:
        name, decompile = original.co_name.strip("_"), functools.partial(_decompiled, code)
        if not self._write(f"{name}-decompiled.py", f"Dynamo's `{name}`, by depyf", decompile):
            self._write(f"{name}-bytecode.txt", "the same, as bytecode", dis.Bytecode(code).dis)

    def generated(self, piece: Piece, source: str) -> None:
        self._write(f"{self._name(piece)}-kernels.py", "Inductor's kernels", lambda: source)

    def compiled(self, piece: Piece, variant: Variant) -> None:
        if variant.code is not piece.code or variant.failure:
            about = f"what runs where `{variant.condition}`; fused: {', '.join(variant.fusions) or 'nothing'}"
            about += f"; {variant.failure.cause}" if variant.failure else ""
            self._write(f"{self._name(piece)}-compiled.py", about, lambda: variant.code.source)

    def _name(self, piece: Piece) -> str:
        return self._names.get(piece.code.source, "piece")

    def _program(self, name: str, built: Built) -> None:
        self._write(f"{name}-graph.py", "the graph before the split", lambda: _readable(built.graph.module))
        self._write(f"{name}-split.py", "the graph after the split", lambda: _listing(built.program))
        for index, (piece, module) in enumerate(zip(built.program.pieces, built.modules, strict=True)):
            label = self._names[piece.code.source] = f"{name}-piece{index}"
            self._write(f"{label}.py", "a distinct piece, as ATen ops", functools.partial(_readable, module))

    def _write(self, name: str, about: str, make: Callable[[], str]) -> bool:
        """Gives whether the text could be made."""
        name = re.sub(r"[^\w.-]+", "_", name)[-100:]
        try:
            text, entry = make(), ""
        except Exception as error:  # depyf fails on some bytecode, in any way
            text, entry = None, f"{name}: {about}. It failed with {brief(error)}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if text is not None:
                file = self._create(name, text)
                entry = f"[{file}]({file}): {about}"
            with open(self._folder / INDEX, "a", encoding="utf-8", errors="backslashreplace") as index:
                index.write(("" if index.tell() else "# graphcomp dump\n\n") + f"- {entry}\n")
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The dump in %s is incomplete: %s", self._folder, error)
        return text is not None

    def _create(self, name: str, text: str) -> str:
        taken = (re.match(r"(\d+)-", file) for file in os.listdir(self._folder))
        number = max((int(found[1]) for found in taken if found), default=0)
        while True:
            number += 1
            try:
                path = self._folder / f"{number:03}-{name}"
                with open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(text)
                return path.name
            except FileExistsError:  # another process dumps here too
                continue


_dump_at = functools.cache(Dump)  # one for each folder


def _decompiled(code: CodeType) -> str:
    import depyf

    return depyf.decompile(code)  # type: ignore[no-any-return]


def _readable(module: fx.GraphModule) -> str:
    return module.print_readable(print_output=False)  # type: ignore[no-any-return]


def _listing(program: Program) -> str:
    def names(slots: Any) -> str:
        return ", ".join(f"t{slot}" for slot in slots)

    rows = [
        f"# t{slot}: {spec.dtype} [{', '.join(map(str, spec.shape))}] on {spec.device}"
        for slot, spec in enumerate(program.specs[: program.input_count])
    ]
    rows += ["", f"# s[0] counts the tokens. It holds where {program.condition}"]
    rows += [f"def program(s, {names(range(program.input_count))}):"]
    for step in program.steps:
        target = f"[{names(step.outputs)}] = " if step.outputs else ""
        if isinstance(step, PieceStep):
            rows.append(f"    {target}piece{step.piece}(s, {names(step.inputs)})")
        else:
            leaves = (
                f"t{leaf.index}" if isinstance(leaf, Slot) else getattr(leaf, "expr", repr(leaf))
                for leaf in step.call.leaves
            )
            rows.append(f"    {target}torch.ops.{step.call.op}({', '.join(leaves)})  # {step.place or ''}")
    return "\n".join([*rows, f"    return [{names(program.outputs)}]", ""])
