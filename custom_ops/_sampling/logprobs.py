"""The log-probabilities of chosen tokens, and of each row's likeliest ones."""

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels


def logprobs_of(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, ...]:
    """Those of `tokens` `[rows]`, in float32. With a `top`, also the highest and their ids, `[rows, top]`."""
    if not has_kernels(logits.device):
        return logprobs_reference(logits, tokens, top)
    from graphcomp.custom_ops._sampling import logprob_kernels

    return logprob_kernels.logprobs(logits, tokens, top)


def logprobs_reference(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, ...]:
    every = logits.log_softmax(-1, dtype=torch.float32)
    chosen = every.gather(1, tokens[:, None])[:, 0]
    return (chosen, *every.topk(top)) if top else (chosen,)
