"""Run a script as Python would, and inspect all that it compiles."""

import contextlib
import functools
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from graphcomp._compile.shared_state import SharedState
from graphcomp._debug import subject
from graphcomp._debug.inspector import Inspector
from graphcomp._observers import ObservedCall
from graphcomp._options import Options
from graphcomp._torch import core, debugging


def run(path: str, arguments: Sequence[str], inspector: Inspector) -> str | None:
    """Gives the script's traceback or exit status, if it fails."""
    file = os.path.abspath(path)
    debugging.forget_modules()
    with (
        inspector.watching(),
        _searching_torch_compile(inspector),
        patch.object(sys, "argv", [path, *arguments]),
        patch.object(sys, "path", [os.path.dirname(os.path.realpath(file)), *sys.path]),
    ):
        try:
            runpy.run_path(file, run_name="__main__")
        except SystemExit as error:
            return None if error.code in (None, 0) else f"The script exited with {error.code!r}."
        except (Exception, KeyboardInterrupt) as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != file:
                frames = frames.tb_next
            return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return None


@contextlib.contextmanager
def _searching_torch_compile(inspector: Inspector) -> Iterator[None]:
    """Search each compiled callable's first call, before `fullgraph=True` can stop at its first break."""
    original = torch.compile
    searched: list[Any] = []

    @functools.wraps(original)
    def compile(model: Any = None, **settings: Any) -> Any:
        if model is None:
            return functools.partial(compile, **settings)
        compiled: Any = original(model, **settings)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if settings.get("disable") or isinstance(model, type) or _is_internal(caller):
            return compiled
        is_ours = settings.get("backend") == "graphcomp"
        # Only our backend pads, so only there does it matter whether that is sound.
        options = Options.parse(settings.get("options") or {}) if is_ours else Options(padding="never")
        shared = SharedState(subject.name_of(model), options)

        def search(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if shared not in searched:
                searched.append(shared)
                inspector.search(ObservedCall(shared, model, args, kwargs), pads=is_ours, owns_python=False)

        if not isinstance(model, nn.Module):
            return _after(core.hide_from_dynamo(search), compiled)
        compiled.forward = _after(core.hide_from_dynamo(search), compiled.forward)
        return compiled

    with patch.object(torch, "compile", compile):
        yield


def _is_internal(module: str) -> bool:
    """`Module.compile` acts for the user. Other calls from torch, and ours, are details of something else."""
    return module.startswith(("torch.", "graphcomp.")) and module != nn.Module.__module__


def _after(search: Callable[..., None], compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            search(args, kwargs)
        return compiled(*args, **kwargs)

    return call
