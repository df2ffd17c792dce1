"""The state that all of one compiled callable's traces share: options, counters, codegen and the replayer."""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphcomp import _split_op
from graphcomp._cache.store import store_at
from graphcomp._codegen.loader import CodegenConfig
from graphcomp._errors import GraphcompError
from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._runtime.counters import Counters
from graphcomp._runtime.executable import Executable
from graphcomp._runtime.plan import CallPlan
from graphcomp._runtime.recordable import Recordable
from graphcomp._runtime.replayer import Replayer
from graphcomp._runtime.run import Run
from graphcomp._splitting.program import Autocasts, PieceStep, Program
from graphcomp._torch import core
from graphcomp.custom_ops._moe.fusion_pass import MixtureFusion

OBSERVED = Reason(Kind.EAGER, "a torch mode, a transform or a global module hook must see every op")
NEEDS_GRADIENTS = Reason(
    Kind.EAGER,
    "gradients are needed",
    "For inference, call it under torch.inference_mode() or torch.no_grad().",
)


def needs_gradients(*groups: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for group in groups for tensor in group)


def cuts_nothing(name: str) -> Reason:
    return Reason(
        Kind.UNCUT,
        f"split_ops names {name}, but that cuts nothing",
        f"Call torch.ops.{name.replace('::', '.')} directly, or take it out of the list.",
    )


class SharedState:
    def __init__(self, name: str, options: Options) -> None:
        self.options = options
        self.rechecks = 0  # how often `check_again` was called
        self.bound: weakref.WeakSet[Any] = weakref.WeakSet()  # the traces that hold the module's tensors
        self._idle = set(options.split_ops)  # names that have cut nothing so far
        self.counters = Counters(name, options.strict)
        self.replayer = Replayer(options, self.counters)
        self.codegen = CodegenConfig(
            options, MixtureFusion(), store_at(options.cache_dir), self.counters.count_variant
        )

    @property
    def epoch(self) -> int:
        """A frozen callable checks its module and its ops only when this has moved on."""
        return self.rechecks + _split_op.replacements

    @property
    def split_ops(self) -> set[str]:
        return {*_split_op.registered, *self.options.split_ops}

    def check_registered(self) -> None:
        for name in self.options.split_ops:
            library, _, op = name.partition("::")
            if not hasattr(getattr(torch.ops, library), op):
                raise GraphcompError(
                    f"split_ops names {name}, but no such op is registered. Check its spelling."
                )

    def check_cuts(self, executable: Recordable) -> None:
        """Report the names in `split_ops` at which neither `executable` nor an earlier one is cut."""
        self._idle = idle = self._idle - {op.name for op in executable.ops}
        # If some do cut, the others may be meant for another kind of call, which is no reason to raise.
        report = self.counters.fall_back if idle == set(self.options.split_ops) else self.counters.warn
        for name in sorted(idle):
            report(cuts_nothing(name))

    def executable(self, program: Program, given: int) -> Executable:
        pieces = [program.pieces[step.piece] for step in program.steps if isinstance(step, PieceStep)]
        self.counters.pieces += sum(piece.launches for piece in pieces)
        return Executable(program, given, self.codegen)

    def execute(
        self, plan: CallPlan, tensors: Sequence[Tensor], autocasts: Autocasts, outer: Run | None = None
    ) -> list[Tensor]:
        """Run a compiled program, by itself or as part of an `outer` callable's run."""
        executable: Any = plan.target
        if executable.writes:
            executable.note_writes(tensors)
        if not (autocasts or outer or torch.is_grad_enabled()):
            return self.replayer.call(plan, tensors)
        # The casts are part of the pieces already.
        with torch.no_grad(), core.only_autocast(()) if autocasts else contextlib.nullcontext():
            if outer is None:
                return self.replayer.call(plan, tensors)
            if executable.uncapturable:
                outer.refuse(*executable.uncapturable[1:])
            return executable.run(tensors, plan.sizes, outer)
