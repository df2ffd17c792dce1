"""Time each step of a program, on the call's own arguments."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from graphcomp._compile.bound_trace import Match
from graphcomp._compile.shared_state import SharedState
from graphcomp._debug.state import SavedState
from graphcomp._runtime.eager_call import OpSite
from graphcomp._runtime.run import Run
from graphcomp._splitting.code import Function

T = TypeVar("T")


def timed(function: Callable[[], T]) -> tuple[T, float]:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    result = function()
    wait()
    return result, time.perf_counter() - start


class Stepper(Run):
    """An unpadded, unrecorded run of a program. Subclasses look at each step as it passes."""

    def __init__(self, shared: SharedState, match: Match) -> None:
        executable, tokens = match.plan.target, match.plan.sizes[0]
        super().__init__(executable.device, tokens, tokens, executable.reads)
        self._shared, self._match = shared, match

    def result(self) -> Any:
        match = self._match
        with self._shared.counters.without_warnings(), self:
            outputs = self._shared.execute(match.plan, match.tensors, match.traced.ambient[0], self)
        return match.traced.result(match, outputs)


class _Stopwatch(Stepper):
    def __init__(self, shared: SharedState, match: Match) -> None:
        super().__init__(shared, match)
        self.seconds: list[float] = []

    def launch(self, function: Function, args: list[Any], launches: bool = True) -> Any:
        return self._time(lambda: function(args))

    def split(self, site: OpSite, leaves: list[Any]) -> list[Tensor]:
        return self._time(lambda: Stepper.split(self, site, leaves))

    def _time(self, step: Callable[[], T]) -> T:
        result, seconds = timed(step)
        self.seconds.append(seconds)
        return result


def of_steps(shared: SharedState, match: Match, saved: SavedState) -> list[float]:
    """The faster of two runs of each step, since the first sets kernels up."""
    runs = [_Stopwatch(shared, match), _Stopwatch(shared, match)]
    for run in runs:
        with saved:
            run.result()
    return list(map(min, runs[0].seconds, runs[1].seconds))
