"""Our decode loop, for plain greedy and sampled generation. The stock loop takes all else.

transformers still prepares the call and reads the prompt. Then each step is one recording of the decoder, the
head and the choice of token, launched before the host has read the step before. So an end of sequence is seen
one step late, and that step is taken back: its tokens, its column of the cache and its random numbers.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from graphcomp._compile.api import check_again
from graphcomp._torch import core
from graphcomp.hf._body import Unserved
from graphcomp.hf._cache import rows_of
from graphcomp.hf._choice import Choice, choose, describe_warper
from graphcomp.hf._runner import Runner, left_padding
from graphcomp.models._transfer import Results

# transformers does not hand these on to a custom loop.
_OTHER_LOOPS = ("custom_generate", "assistant_model", "assistant_tokenizer", "tokenizer", "synced_gpus")
# A model that overrides one of these does something between steps.
_STEPS = ("generate", "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_INPUTS = ("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep")


def is_plain(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of `generate` would reach the stock loop for greedy search and sampling."""
    if len(args) > 1 or any(name in kwargs for name in _OTHER_LOOPS):
        return False
    if any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in _STEPS):
        return False
    settings = {name: value for name, value in kwargs.items() if name != "generation_config"}
    config, _ = model._prepare_generation_config(kwargs.get("generation_config"), **settings)
    return config.get_generation_mode().value in ("greedy_search", "sample")


def loop(find_runner: Callable[[], Runner], lock: AbstractContextManager[Any], streamer: Any) -> Any:
    """The `custom_generate` of one call."""

    def generate(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        settings = (input_ids, logits_processor, stopping_criteria, generation_config)
        model_kwargs.pop("streamer", None)
        try:
            with lock:
                decoding = _Decoding(find_runner(), *settings, model_kwargs)
        except Unserved:  # its `forward` is still ours, or else will say why not
            decoding = None
        if decoding is None:
            return GenerationMixin._sample(model, *settings, streamer=streamer, **model_kwargs)

        columns = []
        for column in decoding.columns(lock):
            columns.append(column)
            if streamer is not None:
                streamer.put(torch.tensor(column, device="cpu"))
        if streamer is not None:
            streamer.end()
        sequences: Any = torch.cat((input_ids, torch.tensor(columns, device=input_ids.device).T), dim=1)
        if not generation_config.return_dict_in_generate:
            return sequences
        name = decoding.runner.cache_name
        return GenerateDecoderOnlyOutput(sequences=sequences, **{name: model_kwargs[name]})

    return generate


class _Decoding:
    """One call of our loop. Making it raises `Unserved` if the call needs the stock loop."""

    def __init__(
        self,
        runner: Runner,
        input_ids: Tensor,
        processors: Sequence[Any],
        criteria: Sequence[Any],
        config: Any,
        inputs: dict[str, Any],
    ) -> None:
        self.runner, self._input_ids, self._config, self._inputs = runner, input_ids, config, inputs
        model, cache, mask = runner.model, inputs.get(runner.cache_name), inputs.get("attention_mask")
        runner.check({k: v for k, v in inputs.items() if k not in (*_INPUTS, runner.cache_name)})
        if config.output_scores or config.output_logits or config.prefill_chunk_size or not config.use_cache:
            raise Unserved("the call wants more than tokens")
        if input_ids.device != runner.pool.device or cache is None or "position_ids" not in inputs:
            raise Unserved("the inputs are not the usual ones")
        if _runs_python_between_steps(model):
            raise Unserved("a replay would not run the model's hooks")

        ends, self._most = _read_criteria(criteria, input_ids.shape[1])
        warpers, self._least = _read_processors(processors, ends, input_ids.shape[1])
        if warpers and not config.do_sample:
            raise Unserved("greedy search has warpers")
        pad = int(config._pad_token_tensor) if ends else None
        self._choice = Choice(bool(config.do_sample), warpers, ends, pad)
        starts = left_padding(mask, len(input_ids), 0 if mask is None else mask.shape[-1])
        if mask is not None and max(starts) == mask.shape[-1]:
            raise Unserved("a prompt is empty")
        self._check_widths(cache.get_seq_length())
        rows_of(cache, runner.pool, starts)

    def _check_widths(self, cached: int) -> None:
        """transformers reads only what lies past the cache, if the mask is as wide as the prompt."""
        mask, embeds = self._inputs.get("attention_mask"), self._inputs.get("inputs_embeds")
        width = (self._input_ids if embeds is None else embeds).shape[1]
        if mask is not None and (mask.shape[1] <= cached or mask.shape[1] not in (width, cached + width)):
            raise Unserved("the mask does not fit the prompt and the cache")
        if self._inputs["position_ids"].dim() != 2:
            raise Unserved("positions have several dimensions")

    def columns(self, lock: AbstractContextManager[Any]) -> Iterator[list[int]]:
        """Each step's tokens, one for each row."""
        runner, choice, count = self.runner, self._choice, len(self._input_ids)
        device, ends = runner.pool.device, set(choice.ends)
        limit = getattr(runner.decoder.config, "max_position_embeddings", None) or 2**62
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        generator = generator or torch.default_generator
        results = itertools.cycle([Results(count, device) for _ in range(2)])

        def fetch(tokens: Tensor) -> Results:
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                (result := next(results)).fetch([tokens])
            return result

        with lock:
            logits = runner.model._prefill(self._input_ids, self._config, self._inputs).logits[:, -1]
            rows = self._inputs[runner.cache_name].rows
            check_again(runner.step)
        finished = torch.zeros(count, dtype=torch.bool, device=device) if count > 1 and ends else None
        tokens, finished = choose(logits, finished, choice._replace(may_end=self._least <= 0))
        state = tokens, self._inputs["position_ids"][:, -1].expand(count).long() + 1, finished

        def launch(made: int) -> Results:
            nonlocal state
            with lock:
                state = runner.decode(rows, state, choice._replace(may_end=made >= self._least))
            return fetch(state[0])

        current, running = fetch(tokens), set(range(count))
        for made in range(1, self._most + 1):
            # A step that stock would never take must not look up a position that the model lacks.
            random_state = generator.get_state() if choice.samples else None
            ahead = launch(made) if made < self._most and rows.length < limit else None
            (column,) = current.read()
            running = {row for row in running if column[row] not in ends}
            if not running and ahead:
                rows.crop(rows.length - 1)
                if random_state is not None:
                    generator.set_state(random_state)
            yield column
            if not running or made == self._most:
                return
            current = ahead or launch(made)


def _runs_python_between_steps(model: Any) -> bool:
    """Hooks inside the decoder are traced. Those around it are not."""
    inside = set(model.get_decoder().modules()) - {model.get_decoder()}
    around = [module for module in model.modules() if module not in inside]
    replaced = vars(model).keys() & {"forward", *_STEPS[1:]}
    return bool(replaced) or any(getattr(m, hooks) for m in around for hooks in core.FORWARD_HOOKS)


def _read_criteria(criteria: Sequence[Any], width: int) -> tuple[tuple[int, ...], int]:
    """The tokens that end a row, and the most new tokens."""
    ends, lengths = [], []
    for criterion in criteria:
        if type(criterion) is transformers.EosTokenCriteria:
            ends += criterion.eos_token_id.flatten().tolist()
        elif type(criterion) is transformers.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        else:
            raise Unserved(f"{type(criterion).__name__} must see every step")
    if not lengths:
        raise Unserved("no length is set")
    return tuple(ends), max(1, min(lengths) - width)


def _read_processors(processors: Sequence[Any], ends: tuple[int, ...], width: int) -> tuple[Any, int]:
    """The warpers, and how many new tokens must come before one that ends a row."""
    warpers: list[Any] = []
    least = 0
    for processor in processors:
        if warper := describe_warper(processor):
            warpers.append(warper)
            continue
        if type(processor) is transformers.MinLengthLogitsProcessor:
            length = processor.min_length
        elif type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
            length = processor.prompt_length_to_skip + processor.min_new_tokens
        else:
            raise Unserved(f"{type(processor).__name__} must see every step")
        if warpers or tuple(processor.eos_token_id.flatten().tolist()) != ends:
            raise Unserved(f"{type(processor).__name__} is not the usual one")
        least = max(least, length - width)
    return tuple(warpers), least
