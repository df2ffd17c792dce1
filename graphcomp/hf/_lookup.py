"""`prompt_lookup_num_tokens` on the Engine's rounds (`models/_engine/speculation`), for a batch of one row.

The prompt and the first token take the usual path. After that the host launches each round or plain step
before it has read the one before. What a pass writes lies past the cache's length until its tokens have been
handed out, so nothing ever has to be taken back.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor

import graphcomp
from graphcomp._errors import GraphcompError
from graphcomp.custom_ops import Batch
from graphcomp.custom_ops._drafting.records import PAST_END
from graphcomp.hf._cache import PagedCache, rows_of
from graphcomp.hf._decoding import Decoding
from graphcomp.hf._runner import DecoderRunner
from graphcomp.hf._settings import Plan
from graphcomp.hf._steps import Steps, prepares_its_own_steps
from graphcomp.models._engine.request import Row
from graphcomp.models._engine.sampler import Sampler
from graphcomp.models._engine.speculation import lookup
from graphcomp.models._engine.speculation.options import MOST_STEPS, SpeculationOptions
from graphcomp.models._engine.speculation.rounds import Rounds, check_layers, tree_backend
from graphcomp.models._engine.step import recorded
from graphcomp.models._engine.transfer import Results, upload


def why_no_rounds(runner: DecoderRunner, plan: Plan, config: Any, ids: Tensor) -> str | None:
    """Why this call cannot take our rounds, if it cannot."""
    lm = runner.model
    try:
        check_layers(lm, lm.layers, _options(config).steps)
    except GraphcompError:
        return "the model's layers cannot take a round of prompt lookup"
    shows_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    length = ids.shape[1] + plan.settings.max_new_tokens
    for name, is_in_the_way in {
        "several rows": len(ids) > 1,
        "a logits processor": plan.processors,
        "scores or logits": shows_scores,
        "assistant_ensemble_weight": config.assistant_ensemble_weight is not None,
        "a model that prepares its own steps": prepares_its_own_steps(lm.module),
        "more tokens than the model has positions": length > lm.max_positions,
    }.items():
        if is_in_the_way:
            return f"the call asks for prompt lookup with {name}"
    return None


def takes_stock_lookup(runner: DecoderRunner) -> bool:
    """Whether the decoder stays compiled under transformers' lookup. If not, plain steps are the better."""
    return runner.model.fills_stock_cache and not runner.model.recurrent_layers


class LookupDecoding(Decoding):
    _steps: "LookupSteps"

    def columns(self) -> Iterator[tuple[list[int], bool]]:
        with contextlib.closing(super().columns()) as plain:  # type: ignore[type-var]
            yield next(plain)
            if not self._steps.can_draft:
                self._steps.note_no_rounds()
                yield from plain
                return
        tokens = self._steps.drafted_tokens(self._ids[0].tolist(), _options(self._config))
        with contextlib.closing(tokens):
            for made, token in enumerate(tokens, 2):
                if self._plan.criteria:
                    self._ids = torch.cat((self._ids, upload([[token]], self._ids.device)), dim=1)
                column = self._accept([token], *(stops.tolist() for stops in self._stops()))
                yield column, bool(self._finished) or made == self._plan.settings.max_new_tokens


class LookupSteps(Steps):
    @property
    def can_draft(self) -> bool:
        """Known once the first step is prepared. In a round, a position is a place in the cache."""
        if self._form is None or self._offsets is not None or self._runner.user_code.inside:
            return False
        cached, most = self.cache.get_seq_length() - self._starts[0], self._rows[0].settings.max_new_tokens
        return bool(self._position == cached and cached + most <= self._runner.model.max_positions)

    @property
    def can_run_ahead(self) -> bool:
        return super().can_run_ahead and not self.can_draft

    def note_no_rounds(self) -> None:
        self._note_slow("prompt lookup drafts nothing where a model has hooks, or positions of its own")

    def drafted_tokens(self, text: list[int], options: SpeculationOptions) -> Generator[int, None, None]:
        """The tokens after `text`, without end. The cache holds all but the latest."""
        row = self._rows[0]
        if row.settings.temperature:  # from torch's generator, so that its seed decides the sample
            row = dataclasses.replace(row, seed=int(torch.randint(2**62, (), device=self._runner.device)))
        # An image's placeholder need not have an embedding, and could be proposed.
        text = [min(max(token, 0), self._runner.model.vocab_size - 1) for token in text]
        prompt = len(text) - 1
        while True:
            yield from self._until_the_cache_moves(text, _after(row, text[prompt:]), options)

    def _until_the_cache_moves(self, text: list[int], row: Row, options: SpeculationOptions) -> Iterator[int]:
        """It moves when the pool grows, or the user's code looks inside it. Tokens are added to `text`."""
        runner, pool, cache = self._runner, self._runner.pool, self.cache
        room = 2 * options.nodes + 1  # for two passes in flight, and the token that the second chooses
        with self._lock, runner.on_device():
            rows = rows_of(cache, pool, self._starts)
            (table,), (cached,), _ = rows.plan(rows.length + room, rows.starts)
            idle = runner.idle_lookups.setdefault(backend := pool.backend, {}).setdefault(options, [])
            graphs = idle.pop() if idle else LookupGraphs(runner, options)
            # The ids may lack a prompt of embeddings, or include padding. That only changes the proposals.
            graphs.seat(([0] * cached + text)[-cached - 1 :], table, row)
        try:
            unread, match = None, 0
            while True:
                with self._lock, runner.on_device(), runner.model.switched():
                    (table,), (cached,), _ = rows.plan(rows.length + room, rows.starts)
                    if pool.backend is not backend:
                        return
                    runner.model.follow_length(cached + 1)
                    previous, unread = unread, graphs.launch(table, drafts=match >= lookup.WORTH_A_ROUND)
                if previous is None:
                    continue
                *path, match = previous.read()[0]
                for token in itertools.takewhile(lambda token: token != PAST_END, path):
                    text.append(token)
                    rows.length += 1
                    yield token
                    if not isinstance(cache, PagedCache):
                        return
        finally:
            with self._lock:
                rows.crop(rows.length)
                idle.append(graphs)


class LookupGraphs:
    """A round and a plain step over the pool's present cache. One call at a time has the use of them."""

    def __init__(self, runner: DecoderRunner, options: SpeculationOptions) -> None:
        pool, device = runner.pool, runner.device
        self._nodes, self._vocab_size = options.nodes, runner.model.vocab_size
        with torch.inference_mode(False):  # or the buffers could not be written outside that mode
            self._tree = tree_backend(pool, requests=1, pages=pool.cache.blocks, verifying=())
            self._lookup = lookup.Lookup(self._tree, steps=options.steps, requests=1)
            self._sampler = Sampler(1, device)
            self._rounds = Rounds(runner.model, self._lookup, options, self._sampler, seats=1, requests=1)
            self._seats = upload([0], device)
            self._results = itertools.cycle([Results(options.nodes + 1, device) for _ in range(2)])
        self._round, self._step = (
            recorded(run, runner.step_options) for run in (self._rounds.run, self._rounds.step)
        )
        runner.parts += [self._round, self._step]
        self._batch = Batch([], [], [])

    def seat(self, text: list[int], table: list[int], row: Row) -> None:
        """The pages in `table` hold all of `text` but its last token."""
        tokens, positions = upload([text, range(len(text))], self._seats.device)
        states = self._lookup.read(Batch([table], [0], [len(text)]), tokens, positions)
        self._rounds.seat(self._seats, positions[-1:], tokens[-1:], states[-1:])
        self._sampler.release(*self._sampler.slots.taken)  # an earlier call's
        self._sampler.fill([row], [0], self._vocab_size)
        self._rounds.sampler.fill([row], [0], self._vocab_size, copies=self._nodes)

    def launch(self, table: list[int], *, drafts: bool) -> Results:
        """The results are the path's tokens, and then the length of the text's longest match."""
        if self._batch.block_tables != (tuple(table),):
            self._batch = Batch([table], [0], [1])
        with graphcomp.forward_context(batch=self._batch, attention=self._tree):
            _, for_host = (self._round if drafts else self._step)(self._seats, self._sampler.method, False)
        results = next(self._results)
        results.fetch([for_host])
        return results


def _after(row: Row, made: list[int]) -> Row:
    """The row as if `made` were part of its prompt. transformers' penalties do not tell the two apart."""
    settings = dataclasses.replace(
        row.settings, min_new_tokens=max(0, row.settings.min_new_tokens - len(made))
    )
    return dataclasses.replace(row, settings=settings, prompt=[*row.prompt, *made])


def _options(config: Any) -> SpeculationOptions:
    """Drafting fewer tokens than were asked for changes no result."""
    return SpeculationOptions(draft="lookup", draft_steps=min(config.prompt_lookup_num_tokens, MOST_STEPS))
