"""Route a call of `generate` to our loop, through transformers' `custom_generate`, or to the stock one."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation.utils import GENERATION_MODES_MAPPING

from graphcomp.hf._calls import cache_in, unseen_cache
from graphcomp.hf._decoding import Decoding
from graphcomp.hf._lookup import LookupDecoding, LookupSteps, takes_stock_lookup, why_no_rounds
from graphcomp.hf._settings import translate
from graphcomp.hf._step_graphs import StepRunner
from graphcomp.models._architectures.hf.parts import ModuleView, Unserved

# transformers does not hand these on to a custom loop.
_OTHER_LOOPS = ("custom_generate", "assistant_model", "assistant_tokenizer", "synced_gpus")
# A model that overrides one of these may do anything between steps.
_LOOP_METHODS = ("_sample", "_update_model_kwargs_for_generation")


def with_our_loop(
    runner: StepRunner,
    lock: AbstractContextManager[Any],
    note_slow: Callable[[str], None],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> dict[str, Any]:
    """The keywords with which stock `generate` runs our loop. Raises `Unserved` if it needs its own."""
    model = runner.model.module
    if len(args) > 1:
        raise Unserved("the call has several positional arguments")
    for name in _OTHER_LOOPS:
        if kwargs.get(name) not in (None, False):
            raise Unserved(f"the call sets {name}")
    # An encoder-decoder's own `generate`, such as Whisper's, calls the usual one for each stretch of input.
    if not model.config.is_encoder_decoder and type(model).generate is not GenerationMixin.generate:
        raise Unserved("the model overrides generate")
    for name in _LOOP_METHODS:
        if getattr(type(model), name) is not getattr(GenerationMixin, name) or name in vars(model):
            raise Unserved(f"the model overrides {name}")
    config = _merged_config(model, kwargs)
    _check_config(config, model)

    changes: dict[str, Any] = {}
    if config.cache_implementation in ("static", "sliding_window", "hybrid", "hybrid_chunked"):
        changes["cache_implementation"] = None  # those exist to be captured, as our pages are
    if config.stop_strings is not None and kwargs.get("tokenizer") is not None:  # it is not handed on either
        given = kwargs.get("stopping_criteria") or []
        criteria = StoppingCriteriaList(
            [StopStringCriteria(kwargs["tokenizer"], config.stop_strings), *given]
        )
        changes |= {"stop_strings": None, "stopping_criteria": criteria}
    has_cache = cache_in(kwargs) is not None
    loop = functools.partial(_loop, runner, lock, note_slow, kwargs.get("streamer"), has_cache)
    vars(loop)["__signature__"] = _LOOP_SIGNATURE
    return kwargs | changes | {"custom_generate": loop}


def prepare_config(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `_prepare_generation_config`, spared a search where there is nothing to find.

    To look for generation settings in the model's config, some versions build a default config in every call.
    """
    method, config = type(model)._prepare_generation_config, model.config
    names = model.generation_config._get_default_generation_params().keys() - {"use_cache"}
    holders = vars(config), config.attribute_map, *map(vars, type(config).__mro__)
    if method is GenerationMixin._prepare_generation_config and all(map(names.isdisjoint, holders)):
        config = copy.copy(config)
        vars(config)["_get_generation_parameters"] = dict
        model = ModuleView(model, {"config": config})
    return method(model, *args, **kwargs)


def _check_config(config: Any, model: Any) -> None:
    if config.prompt_lookup_num_tokens is not None and not model.config.is_encoder_decoder:
        config = copy.copy(config)
        config.prompt_lookup_num_tokens = None  # which our loop has too
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise Unserved(f"the call asks for {mode.replace('_', ' ')}")
    for name in ("output_attentions", "output_hidden_states", "token_healing"):
        if getattr(config, name, None):
            raise Unserved(f"the call sets {name}")
    if not config.use_cache:
        raise Unserved("the call turns the cache off")


def _merged_config(model: Any, kwargs: dict[str, Any]) -> Any:
    """The settings that `generate` will arrive at. Its own way to get them can take as long as a prefill."""
    config = copy.copy(model.generation_config)
    settings = config._get_default_generation_params()
    for source in filter(None, (config, kwargs.get("generation_config"))):
        settings |= {name: value for name, value in vars(source).items() if value is not None}
    vars(config).update(settings | kwargs)
    return config


def _loop(
    runner: Any,
    lock: AbstractContextManager[Any],
    note_slow: Callable[[str], None],
    streamer: Any,
    has_cache: bool,
    /,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    model_kwargs.pop("streamer", None)
    settings = (input_ids, logits_processor, stopping_criteria, generation_config)
    try:
        _check_config(generation_config, model)  # a model's own `generate` may have changed it
        if input_ids.device != runner.device:
            raise Unserved(f"the input is on {input_ids.device}, and the model on {runner.device}")
    except Unserved as unserved:
        note_slow(str(unserved))
        stock = getattr(model, GENERATION_MODES_MAPPING[generation_config.get_generation_mode()])
        model_kwargs |= {} if streamer is None else {"streamer": streamer}
        return stock(*settings, **model_kwargs)

    plan = translate(
        logits_processor, stopping_criteria, generation_config, input_ids, runner.model.vocab_size
    )
    steps_type, decoding_type = runner.steps_type, Decoding
    if generation_config.prompt_lookup_num_tokens is not None:
        if reason := why_no_rounds(runner, plan, generation_config, input_ids):
            note_slow(reason)
            if takes_stock_lookup(runner):
                model_kwargs |= {"streamer": streamer, "inputs_tensor": input_ids}
                return model._assisted_decoding(*settings, **model_kwargs)
        else:
            steps_type, decoding_type = LookupSteps, LookupDecoding

    columns = []
    with lock:
        step = runner.borrow_step(len(input_ids))
    shows_cache = has_cache or generation_config.return_dict_in_generate
    token = unseen_cache.set(None if shows_cache else model_kwargs.get(runner.cache_name))
    try:
        steps = steps_type(runner, step, plan, model_kwargs, lock, note_slow)
        decoding = decoding_type(runner, step, steps, plan, generation_config, input_ids)
        with contextlib.closing(decoding.columns()) as made:  # type: ignore[type-var]
            for column, is_last in made:
                columns.append(column)
                if streamer is not None:
                    streamer.put(torch.tensor(column, device="cpu"))
                if is_last:
                    break
    finally:
        unseen_cache.reset(token)
        step.sampler.release(*plan.rows)
        with lock:
            runner.return_step(step)
    if streamer is not None:
        streamer.end()

    sequences: Any = torch.cat((input_ids, torch.tensor(columns, device=input_ids.device).T), dim=1)
    if not generation_config.return_dict_in_generate:
        return sequences
    cache = {runner.cache_name: steps.cache}
    return runner.output_type(sequences=sequences, scores=decoding.scores, logits=decoding.logits, **cache)


# transformers asks for it twice in every call, and that of a partial is slow to work out.
_LOOP_SIGNATURE = inspect.signature(functools.partial(_loop, *[None] * 5))  # type: ignore[arg-type]
