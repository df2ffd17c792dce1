"""Run one family stock and under `hf.optimize`, and say how it fared."""

import re
import traceback
import warnings
from typing import NamedTuple

import torch

import graphcomp
from tests.conformance import tiny

FAST, FAST_GENERATE, PARTLY, STOCK = "fast", "fast in generate", "partly", "stock"
REFUSED, UNBUILT, WRONG, CRASHES = "refused", "not built", "WRONG", "CRASHES"

GREEDY = {"max_new_tokens": 6, "do_sample": False, "num_beams": 1}
TOLERANCE = 2e-4  # in float32, as a share of the largest logit


class Result(NamedTuple):
    family: str
    verdict: str
    reason: str = ""
    details: str = ""  # a traceback


def tokens(model, prompt):
    return model.generate(**prompt, **GREEDY)


def step_logits(model, prompt):
    return torch.stack(
        model.generate(**prompt, **GREEDY, return_dict_in_generate=True, output_logits=True).logits
    )


def forward_logits(model, prompt):
    return model(**prompt).logits[prompt["attention_mask"].bool()]


@torch.no_grad()
def judge(family, traced=False):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model, cases = _baseline(family)
        except Exception as error:
            return _failure(family, UNBUILT, error)
        try:
            # On a CPU, only a mode that is asked for by name records and replays.
            graphcomp.hf.optimize(model, compiler="eager" if traced else None, mode="piecewise")
        except Exception as error:
            return _failure(
                family, REFUSED if isinstance(error, graphcomp.GraphcompError) else CRASHES, error
            )
        try:
            return Result(family, *_compare(model, cases, caught))
        except Exception as error:
            return _failure(family, CRASHES, error)


def _baseline(family):
    """A model that runs stock, and each call to make of it with stock's answer. An image comes last."""
    errors = []
    for build in tiny.candidates(family):
        try:
            model, calls = build(), (tokens, step_logits, forward_logits)
            cases = [(call, prompt) for call in calls for prompt in tiny.text_prompts()]
            if family in tiny.WITH_IMAGES:
                cases += [(call, tiny.image_prompt(model.config)) for call in calls]
            cases = [(call, prompt, call(model, prompt)) for call, prompt in cases]
            if not all(answer.isfinite().all() for *_, answer in cases):
                raise ArithmeticError("stock's logits are not finite")
            return model, cases
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _compare(model, cases, caught):
    slow, reasons = set(), []
    for call, prompt, expected in cases:
        before, has_image = graphcomp.stats(model), "pixel_values" in prompt
        caught.clear()
        if difference := _difference(call(model, prompt), expected):
            rows = "an image" if has_image else f"a batch of {len(prompt['input_ids'])}"
            return WRONG, f"{call.__name__} for {rows}: {difference}"
        after = graphcomp.stats(model)
        loops = [
            reason for reason, count in after.stock_loops.items() if count > before.stock_loops.get(reason, 0)
        ]
        # A prompt with an image runs stock by design, in one call of the decoder. Its decoding must not.
        if loops or after.fallbacks > before.fallbacks + has_image:
            slow.add(call)
            reasons += [str(each.message) for each in caught if each.category is graphcomp.GraphcompWarning]
            reasons += loops
    reason = _shared_form(reasons[0]) if reasons else ""
    if not after.graphs:
        return STOCK, reason
    return PARTLY if tokens in slow else FAST_GENERATE if slow else FAST, reason


def _difference(ours, stock):
    if ours.shape != stock.shape or not stock.is_floating_point():
        return None if torch.equal(ours, stock) else "not the same"
    share = ((ours - stock).abs().max() / stock.abs().max()).item()
    return None if share <= TOLERANCE else f"off by {share:.1e} of the largest"


def _shared_form(message):
    """A warning's cause without the family's own names, so that equal causes are grouped."""
    cause = re.sub(r"^(\S+: )+(It runs as stock transformers, because )?", "", message)  # a name and a place
    cause = re.sub(r"\b\w+(Model|Decoder|Transformer|ForCausalLM|Encoder|Wrapper)\b", "its decoder", cause)
    return " ".join(cause.split(". ")[0].split()).rstrip(".")


def _failure(family, verdict, error):
    words = f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]
    return Result(family, verdict, words, "".join(traceback.format_exception(error)))
