"""Our loop for greedy search and sampling, which stands in for transformers' `_sample`.

transformers still prepares the call and reads the prompt. Then each step is launched before the host has read
the tokens of the step before, so the device never waits. An end is therefore seen one step late, and that
step is taken back. A user's processors and criteria are never called for it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphcomp.custom_ops._sampling.sample import NO_TOKEN
from graphcomp.hf._settings import Plan
from graphcomp.hf._step_graphs import StepGraph, StepRunner
from graphcomp.hf._steps import Steps
from graphcomp.models._engine.request import nan_error
from graphcomp.models._engine.transfer import upload


class Decoding:
    """One call of `generate`."""

    def __init__(
        self, runner: StepRunner, step: StepGraph, steps: Steps, plan: Plan, config: Any, ids: Tensor
    ) -> None:
        self._runner, self._step, self._steps, self._plan, self._config = runner, step, steps, plan, config
        self._ids = ids  # kept up to date only while something reads it
        self._finished: set[int] = set()
        self._is_finished: Tensor | None = None  # the same on the device, once a row is being padded
        wants_dict = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if wants_dict and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if wants_dict and config.output_logits else None

    def columns(self) -> Iterator[tuple[list[int], bool]]:
        """Each step's tokens, one for each row, and whether they are the last. Close it after the last."""
        plan, steps = self._plan, self._steps
        samples = not plan.processors and self.scores is None and self.logits is None
        results: tuple[Tensor, ...] = (steps.prefill(self._ids, self._config),)
        for made in range(1, plan.settings.max_new_tokens + 1):
            tokens, checked = self._choose(results[0], made == 1) if len(results) == 1 else results
            if self._is_finished is not None:
                tokens = tokens.masked_fill(self._is_finished, plan.pad)  # type: ignore[arg-type]
            if steps.needs_ids or plan.processors or plan.criteria:
                self._ids = torch.cat((self._ids, tokens[:, None]), dim=1)
            pending = self._step.results[made % 2]
            with self._runner.on_device():
                pending.fetch([checked, *self._stops()])

            goes_on = made < plan.settings.max_new_tokens
            if goes_on and steps.needs_ids:
                steps.prepare(self._ids)
            is_early = goes_on and steps.can_run_ahead
            with (
                steps.running_ahead(tokens, samples=samples)
                if is_early
                else contextlib.nullcontext() as ahead
            ):
                column = self._accept(*pending.read())
                yield column, not goes_on or len(self._finished) == len(column)
            results = ahead or steps.run(tokens, samples=samples)

    def _choose(self, logits: Tensor, is_first: bool) -> tuple[Tensor, ...]:
        scores = logits
        if self._plan.processors or self.scores is not None or self.logits is not None:
            scores = logits = logits.to(torch.float32, copy=True)
        for processor in (*self._plan.processors, *(self._plan.at_first if is_first else ())):
            scores = processor(self._ids, scores)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        sampler = self._step.sampler
        with self._runner.on_device():
            return sampler.choose(scores, sampler.method, False)

    def _stops(self) -> list[Tensor]:
        """Whether a criterion that only transformers can judge ends each row."""
        if not self._plan.criteria:
            return []
        stops = torch.zeros(len(self._ids), dtype=torch.bool, device=self._ids.device)
        for criterion in self._plan.criteria:
            stops = stops | criterion(self._ids, self.scores)
        return [stops.float()]

    def _accept(self, column: list[int], stops: list[float] | None = None) -> list[int]:
        """Pad the rows that had finished, and note those that finish now."""
        plan, finished = self._plan, self._finished
        if plan.pad is not None and finished:
            column = [plan.pad if row in finished else token for row, token in enumerate(column)]
        if NO_TOKEN in column:
            raise nan_error(self._runner.dtype)
        ended = {
            row
            for row, token in enumerate(column)
            if token in plan.settings.stop_ids or (stops and stops[row])
        }
        if not ended <= finished:
            finished |= ended
            if plan.pad is not None and len(finished) < len(column):
                flags = [row in finished for row in range(len(column))]
                self._is_finished = upload(flags, self._runner.device).bool()
        return column
