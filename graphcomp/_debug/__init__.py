"""The debugger. Its parts load Dynamo, so they are imported on first use."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from graphcomp import _observers
from graphcomp._debug.report import Report


def explain(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """Find all that keeps one call of a module or function from being one replayed graph.

    `options` are those of `compile`, on top of any that `target` was compiled with. Inductor runs only if
    `compiler="inductor"` is passed here. The module, arguments and random state are left as they were.
    """
    from graphcomp._debug import inspector, subject

    with subject.of(target, args, kwargs, options) as call:
        return inspector.explain(call, runs_inductor=options.get("compiler") == "inductor")


def verify(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """Run one call eager, split, compiled, fused and replayed, and name the first stage that goes wrong.

    It takes the same arguments as `explain`, and likewise leaves all as it was.
    """
    from graphcomp._debug import stages, subject

    with subject.of(target, args, kwargs, options) as call, warnings.catch_warnings(action="ignore"):
        return stages.Verifier(call).run()


def _dump_to(folder: str) -> _observers.Observer:
    from graphcomp._debug import dump

    return dump.at(folder)


_observers.dump_to = _dump_to
