"""What the runners of models that generate have in common: decode steps, which they lend to calls."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from graphcomp._options import Options
from graphcomp.hf._calls import argument_names
from graphcomp.models._architectures.hf.checks import cache_keyword
from graphcomp.models._engine.sampler import Sampler
from graphcomp.models._engine.step import decode_step
from graphcomp.models._engine.transfer import Results

_FIRST_ROWS = 16


class StepGraph(NamedTuple):
    """A decode step with its buffers. One `generate` call at a time has the use of it."""

    run: Any
    sampler: Sampler
    results: tuple[Results, Results]


class StepRunner:
    steps_type: type  # runs the model for our loop
    output_type: type  # what `generate` returns when asked for a dict

    def __init__(self, model: Any, served: Any, text: Any, options: Mapping[str, Any]) -> None:
        """`model` is our adapter, with a `body` and a `head`. `served` is the transformers module whose
        `forward` it replaces, and `text` is that module or the language model inside it.
        """
        self.model, self.options = model, Options.parse(options)
        self.device, self.dtype = text.device, text.dtype
        self.cache_name, self._names = cache_keyword(served), argument_names(served)
        self._configured, self._has_looked = (served, text), False
        # Padded rows would draw random numbers that stock does not.
        self.step_options = dataclasses.replace(self.options, padding="never", frozen=True)
        self.parts: list[Any] = []  # all that is compiled
        self._idle_steps: list[StepGraph] = []

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def borrow_step(self, count: int) -> StepGraph:
        """A step for `count` rows. Pass it to `return_step` afterwards, so that its graphs serve again."""
        fitting = [step for step in self._idle_steps if len(step.sampler.position) >= count]
        if fitting:
            step = min(fitting, key=lambda step: len(step.sampler.position))
            self._idle_steps = [other for other in self._idle_steps if other is not step]
            return step
        size = max(_FIRST_ROWS, 1 << (count - 1).bit_length())
        with torch.inference_mode(False):  # or the buffers could not be written outside that mode
            sampler = Sampler(size, self.device, draws_from_torch=True)
            results = Results(size, self.device), Results(size, self.device)
        self.parts.append(run := decode_step(self.model, sampler, self.step_options))
        return StepGraph(run, sampler, results)

    def return_step(self, step: StepGraph) -> None:
        self._idle_steps.append(step)

    def release(self, kept: Iterable[Any]) -> None:
        """A `generate` has ended, and its caller has these arguments and results."""

    def _setting(self, given: Mapping[str, Any], name: str, default: Any = None) -> Any:
        """The call's value, or else a config's."""
        if (value := given.get(name)) is not None:
            return value
        served, text = self._configured
        return getattr(served.config, name, getattr(text.config, name, default))
