"""Pick one token per row of logits.

Sampling is an argmax over `logit + temperature * noise`, with Gumbel noise that is a pure function of
(seed, position, token id). So a sample depends on nothing else in the batch, and on no random state.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._sampling.constants import FIRST_MULTIPLIER, NO_TOKEN, SECOND_MULTIPLIER, STEP

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.int64, torch.int32)


class Sampling(NamedTuple):
    """The arguments of `sample` that follow the logits."""

    temperature: Tensor
    top_k: Tensor | None
    top_p: Tensor | None
    seed: Tensor
    position: Tensor
    min_p: Tensor | None = None


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    seed: Tensor,
    position: Tensor,
    min_p: Tensor | None = None,
    *,
    out: Tensor | None = None,
    checked: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """Token ids `[rows]` for `logits` `[rows, vocabulary]`. All other tensors are `[rows]`, of any stride.

    It never waits for the device, so it can be captured in a CUDA graph. For that reason it cannot raise on
    NaN. Its ids are always safe to index with, and `checked` tells which of them mean nothing.

    Args:
        logits: Compared in float32.
        temperature: Floats. 0 picks the largest logit, and the lowest id among equals.
        top_k: Integers. Keep the k largest logits and any that equal the last. 0 keeps all.
        top_p: Floats. Of those, keep the fewest that hold this share of the probability, and any that equal
            the last. 1 keeps all.
        seed: Integers that name each request's stream of random numbers.
        position: Integers that name the place in that stream, such as the token's position.
        min_p: Floats. Keep only tokens with at least this share of the likeliest one's probability. 0 keeps
            all. With `top_k`, `top_p` and `min_p` all `None`, sampling is fastest.
        out: Receives the ids. By default a new int64 tensor.
        checked: Receives the ids too, with -1 for each row that holds NaN or +inf, or nothing but -inf.
            Read this one on the host.
        noise: Exponential random numbers in the shape of `logits`, to use in place of the seeded streams.
            `torch.multinomial` draws these, so they give its sample.
    """
    if logits.dim() != 2 or logits.dtype not in _FLOATS or not logits.shape[1]:
        raise GraphcompError(
            f"logits must be floats of shape [rows, vocabulary], got {logits.dtype} {list(logits.shape)}."
        )
    if out is None:
        out = logits.new_empty(len(logits), dtype=torch.int64)
    _check_column("temperature", temperature, _FLOATS, logits)
    _check_column("seed", seed, _INTEGERS, logits)
    _check_column("position", position, _INTEGERS, logits)
    _check_column("out", out, _INTEGERS, logits)
    if checked is not None:
        _check_column("checked", checked, _INTEGERS, logits)
    if top_k is not None:
        _check_column("top_k", top_k, _INTEGERS, logits)
    if top_p is not None:
        _check_column("top_p", top_p, _FLOATS, logits)
    if min_p is not None:
        _check_column("min_p", min_p, _FLOATS, logits)

    if noise is not None and (noise.shape, noise.device) != (logits.shape, logits.device):
        raise GraphcompError(f"noise must be like the logits, got {list(noise.shape)} on {noise.device}.")

    if not has_kernels(logits.device):
        ids = sample_reference(logits.detach(), temperature, top_k, top_p, seed, position, min_p, noise)
        if checked is not None:
            checked.copy_(ids)
        return out.copy_(ids.clamp(min=0))
    from graphcomp.custom_ops._sampling.kernels import sample_with_kernels

    if logits.shape[0]:
        sample_with_kernels(logits, temperature, top_k, top_p, seed, position, out, checked, noise, min_p)
    return out


def sample_reference(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    seed: Tensor,
    position: Tensor,
    min_p: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    # logits: [rows, vocabulary], the rest: [rows] -> [rows]
    scores = logits.float().nan_to_num(torch.inf, torch.inf, -torch.inf)
    temperature = temperature.float()[:, None]
    gumbel = gumbel_reference(seed, position, logits.shape[1]) if noise is None else -noise.float().log()
    noisy = scores + temperature * gumbel
    noisy = noisy.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    noisy = noisy.masked_fill(scores < cutoff_reference(scores, temperature, top_k, top_p, min_p), -torch.inf)
    return checked_argmax(torch.where(temperature > 0, noisy, scores))


def checked_argmax(scores: Tensor) -> Tensor:
    """Each row's best token, or `NO_TOKEN` if its score is not finite. A maximum keeps NaN."""
    best, ids = scores.max(-1)
    return torch.where(best.isfinite(), ids, NO_TOKEN)


def cutoff_reference(
    scores: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None
) -> Tensor:
    # scores: [rows, vocabulary], temperature: [rows, 1] -> the smallest score that is kept: [rows, 1]
    if top_k is None and top_p is None and min_p is None:
        return torch.full_like(temperature, -torch.inf)
    ranked = scores.sort(descending=True).values
    cutoff, vocabulary = ranked[:, -1:], scores.shape[1]
    if top_k is not None:
        count = torch.where(top_k > 0, top_k.clamp(max=vocabulary), vocabulary)
        cutoff = ranked.gather(1, count.long()[:, None] - 1)
    if top_p is not None:
        mass = (((ranked - ranked[:, :1]) / temperature).exp() * (ranked >= cutoff)).cumsum(-1)
        last = (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=vocabulary - 1)
        cutoff = torch.where(top_p[:, None] < 1, ranked.gather(1, last), cutoff)
    if min_p is not None:
        cutoff = torch.fmax(cutoff, ranked[:, :1] + temperature * min_p.float().log()[:, None])
    return cutoff


def gumbel_reference(seed: Tensor, position: Tensor, vocabulary: int) -> Tensor:
    # seed, position: [rows] -> [rows, vocabulary]
    places = torch.arange(1, vocabulary + 1, device=seed.device)
    # Large noise comes from a small uniform, where floats are dense, so rare tokens keep their odds.
    return -torch.log(-torch.log1p(-uniform_reference(seed[:, None], position[:, None], places)))


def uniform_reference(seed: Tensor, position: Tensor, place: Tensor | int = 0) -> Tensor:
    """A number in (0, 1). A token's noise is made from place `id + 1`, which leaves place 0 free."""
    bits = _mix(_mix(_mix(seed.long() + STEP) + position.long() * STEP) + place * STEP)
    return ((_shift(bits, 1) | 1).float() * 2.0**-63).clamp(max=1 - 2.0**-24)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift(bits, 30)) * FIRST_MULTIPLIER
    bits = (bits ^ _shift(bits, 27)) * SECOND_MULTIPLIER
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, by: int) -> Tensor:
    """Shift right as if unsigned."""
    return (bits >> by) & (2 ** (64 - by) - 1)


def _check_column(name: str, column: object, dtypes: tuple[torch.dtype, ...], logits: Tensor) -> None:
    if not isinstance(column, Tensor):
        got = type(column).__name__
    elif column.shape != logits.shape[:1] or column.dtype not in dtypes or column.device != logits.device:
        got = f"{column.dtype} {list(column.shape)} on {column.device}"
    else:
        return
    raise GraphcompError(
        f"{name} must be a tensor of shape [{len(logits)}] on {logits.device}, with a dtype such as "
        f"{dtypes[0]}, got {got}."
    )
