"""Find what followed the last time that a request's text ended as it does now.

The texts are kept in pages with the numbers of the KV cache's. So the page tables find them, and a prefix
that requests share has them already.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp._split_op import split_op
from graphcomp.custom_ops._attention.layer import HOOKS
from graphcomp.custom_ops._drafting.records import LONGEST


def _empty_results(
    lengths: Tensor, following: Tensor, counts: Tensor, texts: Tensor, tables: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    return lengths.new_empty((len(lengths), steps)), lengths.new_empty(len(lengths))


@split_op("graphcomp::look_up", mutates=["texts"], fake=_empty_results, capturable=HOOKS)
def look_up(
    lengths: Tensor, following: Tensor, counts: Tensor, texts: Tensor, tables: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Append each request's new tokens to its text, and find the longest earlier match of the text's end.

    The latest of equal matches wins. Returns the `steps` tokens that followed it, and its length. A match
    close to the end is a loop, whose tokens go round again.

    Args:
        lengths: `[requests]`, the position of each text's last token so far.
        following, counts: As in `Accepted`.
        texts: `[blocks, block_size]`.
        tables: `[requests or more, pages]`, with -1 for a padding request, whose results are zeros.
    """
    if not has_kernels(lengths.device):
        return look_up_reference(lengths, following, counts, texts, tables, steps)
    from graphcomp.custom_ops._drafting import lookup_kernels

    return lookup_kernels.look_up(lengths, following, counts, texts, tables, steps)


def look_up_reference(
    lengths: Tensor, following: Tensor, counts: Tensor, texts: Tensor, tables: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    size = texts.shape[1]
    proposals, matches = lengths.new_zeros((len(lengths), steps)), torch.zeros_like(lengths)
    for request, (length, count) in enumerate(zip(lengths.tolist(), counts.tolist(), strict=True)):
        if tables[request, 0] < 0:
            continue
        last = length + 1 + count
        positions = torch.arange(last + 1, device=texts.device)
        slots = tables[request, positions // size].long() * size + positions % size
        texts.view(-1)[slots[length + 1 :]] = following[request, : count + 1]
        text = texts.view(-1)[slots]

        # [last + 1, LONGEST]: the tokens that lead up to each position, the nearest first
        leading = F.pad(text, (LONGEST - 1, 0), value=-1).unfold(0, LONGEST, 1).flip(1)
        matched = (leading[:-1] == leading[-1]).cumprod(1).sum(1)
        end = (matched * last + positions[:-1]).argmax()
        proposals[request] = text[end + 1 + torch.arange(steps, device=texts.device) % (last - end)]
        matches[request] = matched[end]
    return proposals, matches
