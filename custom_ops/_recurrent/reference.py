"""Recurrent layers in plain torch, a request at a time: the kernels' reference, and what a CPU runs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp.custom_ops._recurrent.batch import SlotBatch
from graphcomp.custom_ops._recurrent.operands import L2_EPS, Convolution, DeltaRule
from graphcomp.custom_ops._recurrent.slots import Recurrent

_CHUNK = 64


def run(batch: SlotBatch, layer: Recurrent, out: Tensor, conv: Convolution, rule: DeltaRule | None) -> None:
    windows, memories = batch.cache.tensors(layer.layer_id)
    with torch.autocast(out.device.type, enabled=False):
        for row, source, target, cached, new, _ in batch.entries:
            rows = slice(row, row + new)
            window, memory = (
                each[source] if cached else torch.zeros_like(each[0]) for each in (windows, memories)
            )
            y, window = _convolve(conv, conv.x[rows], window.roll(-cached, 1))
            windows[target] = window.roll(cached + new, 1)
            if rule:
                y, memories[target] = _delta_rule(layer, y, rule.rates[rows].float(), memory)
                if rule.gate is not None and rule.gain is not None:
                    y = F.rms_norm(y, y.shape[-1:], rule.gain.float(), rule.eps)
                    y = y.flatten(1) * F.silu(rule.gate[rows].float())
            out[rows] = y.flatten(1)


def _convolve(conv: Convolution, x: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
    # [tokens, channels] and [channels, width], oldest first -> the same
    inputs = torch.cat((window.T, x.float()))
    y = torch.zeros_like(inputs[0]) if conv.bias is None else conv.bias.float()
    for tap, weight in enumerate(conv.weight.float().T.contiguous(), 1):
        y = torch.addcmul(y, inputs[tap : tap + len(x)], weight)
    y = y.to(x.dtype)  # as transformers rounds, so that a check against it can tell rounding from a fault
    return (F.silu(y) if conv.silu else y).float(), inputs[len(x) :].T


def _delta_rule(layer: Recurrent, qkv: Tensor, rates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, `S *= exp(g)`, then `S += k.T @ (beta * (v - k @ S))`, and the result is `q @ S`.

    The corrections `u = beta * (v - k @ S)` of a chunk's tokens depend on each other through a triangular
    system. Solving it turns the chunk's steps into a few matrix products.
    """
    qk, values = qkv.tensor_split([2 * layer.key_heads * layer.key_size], dim=1)
    qk = qk.unflatten(1, (-1, layer.key_size))
    qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + L2_EPS)
    queries, keys = qk.repeat_interleave(layer.heads // layer.key_heads, dim=1).chunk(2, dim=1)
    operands = (
        queries * layer.key_size**-0.5,
        keys,
        values.unflatten(1, (layer.heads, -1)),
        *rates.split(1, 2),
    )

    results = []
    for q, k, v, g, beta in zip(*(each.transpose(0, 1).split(_CHUNK, 1) for each in operands), strict=True):
        g = g.cumsum(1)  # [heads, tokens, 1]
        decay = (g - g.mT).tril().exp().tril()  # from the column's token to the row's
        u = beta * (v - g.exp() * (k @ memory))
        if k.shape[1] > 1:
            u = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), u, upper=False, unitriangular=True)
        results.append(g.exp() * (q @ memory) + (decay * (q @ k.mT)) @ u)
        memory = torch.baddbmm(g[:, -1:].exp() * memory, k.mT * decay[:, -1:], u)
    return torch.cat(results, dim=1).transpose(0, 1), memory
