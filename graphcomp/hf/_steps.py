"""Run the model for each step of one `generate` call: by a replay where possible, and else as stock does.

The model's own code prepares the first step's inputs, and the runner checks them. Later steps only move the
positions on. A model that overrides `prepare_inputs_for_generation` is asked before every step.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from graphcomp._torch.modules import has_hooks
from graphcomp.hf._cache import PagedCache, rows_of, take_back
from graphcomp.hf._calls import is_set, unseen_cache
from graphcomp.hf._settings import Plan
from graphcomp.hf._step_graphs import StepGraph
from graphcomp.models._architectures.hf.parts import Unserved
from graphcomp.models._engine.transfer import upload


class Steps:
    """Those of a causal LM."""

    _prefix = ""  # of the names of the decoder's arguments

    def __init__(
        self,
        runner: Any,
        step: StepGraph,
        plan: Plan,
        kwargs: dict[str, Any],
        lock: AbstractContextManager[Any],
        note_slow: Callable[[str], None],
    ) -> None:
        """`kwargs` are transformers' `model_kwargs`."""
        self._runner, self._step, self._rows = runner, step, plan.rows
        self._has_callbacks = bool(plan.processors or plan.criteria)
        self._lock, self._note_slow = lock, note_slow
        self._model, self._kwargs = runner.model.module, kwargs
        self._overrides = prepares_its_own_steps(self._model)
        self._outputs: Any = {}  # of the latest stock call
        self._inputs: dict[str, Any] = {}  # of the next
        self._has_given_up = False
        self._may_outgrow = False  # the longest cache that the runner serves
        self._vocab_size = 0  # known once the prompt has been read

        # While steps are replays:
        self._form: set[str] | None = None  # the arguments that the first was given
        self._starts: list[int] = []
        self._offsets: Tensor | None = None
        self._position = 0  # the largest of the next step

    @property
    def cache(self) -> Any:
        name = self._runner.cache_name
        return self._outputs[name] if name in self._outputs else self._kwargs.get(name)

    @property
    def needs_ids(self) -> bool:
        """Whether `prepare` must be called before the next step."""
        return self._overrides or self._form is None or self._may_outgrow

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next step would leave no mark if it were taken back."""
        lm = self._runner.model
        if self._form is None or self._runner.user_code.inside:
            return False
        limit = getattr(lm.trunk[-1].config, "max_position_embeddings", None) or 2**62
        return self._position < limit and not (lm.rope and lm.rope.changes_at(self._position + 1))

    def prefill(self, ids: Tensor, config: Any) -> Tensor:
        """The logits that follow the prompt."""
        self._outputs = self._model._prefill(ids, config, self._kwargs)
        length = self.cache.get_seq_length() if self.cache is not None else 0
        self._may_outgrow = length + self._rows[0].settings.max_new_tokens > self._runner.model.longest_cache
        self._vocab_size = self._outputs.logits.shape[-1]
        self._step.sampler.fill(self._rows, [0] * len(ids), self._vocab_size)
        return self._outputs.logits[:, -1]  # type: ignore[no-any-return]

    def prepare(self, ids: Tensor) -> None:
        """Decide how the step that reads the last column of `ids` will run."""
        model, name = self._model, self._runner.cache_name
        self._kwargs = _one_column_on(self._kwargs, self._prefix) | {name: self.cache}
        inputs = self._inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=1, **self._kwargs
        )
        self._outputs, form = {}, {key for key, value in inputs.items() if is_set(value)}
        longest = self._runner.model.longest_cache
        is_usual = all(
            inputs.get(key) is self._kwargs.get(key) for key in (name, f"{self._prefix}attention_mask")
        )
        tokens = inputs.get(f"{self._prefix}input_ids")
        if not (is_usual and name in form and tokens is not None and tokens.shape[1] == 1):
            self._form = None
            self._note_slow("the model prepares a step in its own way")
        elif (form != self._form or self.cache.get_seq_length() >= longest) and not self._has_given_up:
            try:
                self._admit(inputs)
                self._form = form
            except Unserved as reason:
                self._form, self._has_given_up = None, True
                self._note_slow(str(reason))

    def run(self, tokens: Tensor, *, samples: bool, undoable: bool = False) -> tuple[Tensor, ...]:
        """Read one token a row. Gives the logits or, from a replay that `samples`, what the sampler chose."""
        if self._form is None:
            self._outputs = self._model(**self._inputs, return_dict=True)
            return (self._outputs.logits[:, -1],)
        tokens = self._inputs[f"{self._prefix}input_ids"][:, 0] if self._overrides else tokens
        with self._lock:
            results = self._replay(tokens, self._step.sampler.method if samples else None, undoable)
        self._position += 1
        return results  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def running_ahead(self, tokens: Tensor, *, samples: bool) -> Iterator[tuple[Tensor, ...]]:
        """`run`, but take the step back if the block raises, as it does when a generator is closed."""
        device = self._runner.device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        state = generator.get_state() if samples and self._rows[0].settings.temperature else None
        is_seen = self.cache is not unseen_cache.get()
        results = self.run(tokens, samples=samples, undoable=is_seen)
        cache = getattr(self.cache, "self_attention_cache", self.cache)
        rows = cache.rows
        try:
            yield results
        except BaseException:
            if is_seen:
                take_back(cache, rows)
            if state is not None:
                generator.set_state(state)
            raise

    def _replay(self, tokens: Tensor, method: Any, undoable: bool) -> Any:
        runner, cache = self._runner, self.cache
        # A cache stops being paged if the user's code looks inside it.
        rows = cache.rows if isinstance(cache, PagedCache) else rows_of(cache, runner.pool, self._starts)
        runner.model.follow_length(self._position + 1)
        with runner.extending(rows, rows.length + 1, self._starts, undoable=undoable):
            return self._step.run(tokens, method, False, self._offsets)

    def _admit(self, inputs: dict[str, Any]) -> None:
        runner = self._runner
        with self._lock:
            # The runner has just looked if it served the prompt, and only the user's code can change a model.
            follows_prompt = not self._starts and isinstance(self.cache, PagedCache)
            if not follows_prompt or self._has_callbacks or any(runner.user_code):
                runner.refresh()
            for module in runner.user_code.around:
                raise Unserved(f"a replay would not run the code added to its {type(module).__name__}")
            if inputs.get("position_ids") is None:
                raise Unserved("the model takes no position_ids")
            call = runner.admit(inputs)
            if call.rows is None:
                raise Unserved("attention_mask has padding after a token. Pad on the left")
        positions = call.positions.flatten(1).tolist()  # each row's, on each axis
        self._starts, self._position = call.starts, max(map(max, positions))
        self._step.sampler.fill(self._rows, [row[0] for row in positions], self._vocab_size)
        if call.positions.dim() == 3:
            self._offsets = upload([[at - row[0] for at in row] for row in positions], runner.device)


class Seq2SeqSteps(Steps):
    """Those of an encoder-decoder, whose rows all have one length."""

    _prefix = "decoder_"
    _masks: Any  # as wide as the buffers

    @property
    def needs_ids(self) -> bool:
        return super().needs_ids or self._inputs.get("decoder_position_ids") is not None

    @property
    def can_run_ahead(self) -> bool:
        return self._form is not None

    def _replay(self, tokens: Tensor, method: Any, undoable: bool) -> Any:
        if self._runner.rows_of(self.cache)[0].capacity != self._masks[0].shape[1]:
            self._masks = self._runner.masks(self._call)
        positions = self._inputs.get("decoder_position_ids")
        return self._runner.run(self._step, self.cache, tokens, method, self._masks, positions)

    def _admit(self, inputs: dict[str, Any]) -> None:
        if has_hooks(self._model):
            raise Unserved(f"a replay would not run the code added to its {type(self._model).__name__}")
        with self._lock:
            self._call = self._runner.admit(inputs)
            self._masks = self._runner.masks(self._call)
        self._position = self.cache.get_seq_length()
        self._step.sampler.fill(self._rows, [self._position] * len(self._rows), self._vocab_size)


def prepares_its_own_steps(model: Any) -> bool:
    prepare = getattr(model.prepare_inputs_for_generation, "__func__", None)
    return prepare is not GenerationMixin.prepare_inputs_for_generation


def _one_column_on(kwargs: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Lengthen each argument that has a value for every token."""
    following: dict[str, Callable[[Tensor], Tensor]] = {
        f"{prefix}attention_mask": torch.ones_like,
        f"{prefix}position_ids": lambda last: last + 1,
        "token_type_ids": lambda last: last,
        "mm_token_type_ids": torch.zeros_like,
    }
    given = {name: kwargs[name] for name in following if kwargs.get(name) is not None}
    return kwargs | {name: torch.cat((x, following[name](x[..., -1:])), dim=-1) for name, x in given.items()}
