"""The two halves of a swap, as kernel launches and as their torch references. Nothing here checks arguments.

`resolve` gives every selected token a device row and lists the misses; `copy` fetches those. Both versions
leave the same state: hot entries in the order of their last use, the oldest first.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp._codegen.launch import dependent_launch, has_kernels, launch, power_of_two
from graphcomp._errors import GraphcompError

# Measured on an H100.
_RESOLVE_TILE = 2048
_COPY_BYTES = 8192  # that a program has in flight
_COPY_PROGRAMS = 512


class Buffers(NamedTuple):
    held: Tensor  # [slots, hot + page]: tokens
    locs: Tensor  # [slots, hot + page]: their device rows
    scratch: Tensor | None  # [slots, spare]
    page: int
    host_locs: Tensor | None  # [slots, max_len]. None if tokens are host rows, which no two requests share.

    @property
    def hot(self) -> int:
        return self.held.shape[1] - self.page

    @property
    def spare(self) -> int:
        return 0 if self.scratch is None else self.scratch.shape[1]


class Selection(NamedTuple):
    tokens: Tensor  # [requests, steps, top_k]
    lengths: Tensor | None  # [requests * steps]
    slots: Tensor  # [requests]
    real: Tensor  # [1]: how many requests are no padding


class Misses(NamedTuple):
    src: Tensor  # [requests, entries]
    dst: Tensor  # [requests, entries]
    count: Tensor  # type: ignore[assignment]  # [requests]

    @staticmethod
    def empty(requests: int, entries: int, device: torch.device) -> "Misses":
        src = torch.empty((requests, entries), dtype=torch.int64, device=device)
        return Misses(
            src, torch.empty_like(src, dtype=torch.int32), src.new_empty(requests, dtype=torch.int32)
        )


def resolve_reference(buffers: Buffers, selection: Selection, host_rows: int, misses: Misses) -> Tensor:
    selected, lengths, slots, real = selection
    rows, hot = torch.zeros_like(selected), buffers.hot
    misses.count.zero_()
    known = host_rows if buffers.host_locs is None else buffers.host_locs.shape[1]
    limit = known if lengths is None else lengths.view(*selected.shape[:2], 1).clamp(max=known)
    wanted = torch.where((selected >= 0) & (selected < limit), selected, -1).flatten(1)
    for request, slot in enumerate(slots[: max(int(real), 0)].tolist()[: len(selected)]):
        if not 0 <= slot < len(buffers.held):
            continue
        tokens, held, locs = (
            each.tolist() for each in (wanted[request], buffers.held[slot], buffers.locs[slot])
        )
        entry_of = {token: entry for entry, token in enumerate(held) if token >= 0}  # the extra page wins
        row_of = {token: locs[entry_of[token]] for token in tokens if token in entry_of}
        absent = [token for token in dict.fromkeys(tokens[::-1]) if token >= 0 and token not in row_of][::-1]
        sources = absent if buffers.host_locs is None else buffers.host_locs[slot, absent].tolist()
        missed = {token: row for token, row in zip(absent, sources, strict=True) if 0 <= row < host_rows}

        used = {entry_of[token] for token in row_of}.intersection(range(hot))
        by_age = sorted(range(hot), key=lambda entry: (held[entry] >= 0, entry in used))
        admitted = min(len(missed), hot - len(used))
        entries = [(held[entry], locs[entry]) for entry in by_age[admitted:]]
        scratch = [] if buffers.scratch is None else buffers.scratch[slot].tolist()
        for miss, token in enumerate(missed):
            later = len(missed) - 1 - miss
            row_of[token] = scratch[miss] if miss < len(scratch) else locs[by_age[later]]
            if later < admitted:
                entries.append((token, row_of[token]))
                if miss < len(scratch):
                    scratch[miss] = locs[by_age[later]]

        buffers.held[slot, :hot], buffers.locs[slot, :hot] = torch.tensor(entries).T
        if buffers.scratch is not None:
            buffers.scratch[slot] = torch.tensor(scratch)
        rows[request] = torch.tensor([row_of.get(token, -1) for token in tokens]).view_as(rows[request])
        misses.src[request, : len(missed)] = torch.tensor(list(missed.values()))
        misses.dst[request, : len(missed)] = torch.tensor([row_of[token] for token in missed])
        misses.count[request] = len(missed)
    return rows


def resolve_with_kernel(buffers: Buffers, selection: Selection, host_rows: int, misses: Misses) -> Tensor:
    from graphcomp.custom_ops._attention.sparse.swap_kernels import resolve_kernel  # which imports Triton

    selected = selection.tokens
    (requests, steps, top_k), rows = selected.shape, torch.empty_like(selected)
    index = selected.new_empty(
        host_rows if buffers.host_locs is None else (requests, buffers.host_locs.shape[1])
    )
    work = selected.new_empty((requests, 3 * buffers.hot + steps * top_k))
    tile = min(_RESOLVE_TILE, power_of_two(max(buffers.hot, steps * top_k, 16)))
    launch(
        resolve_kernel,
        (requests,),
        *(*selection, buffers.held, buffers.locs, buffers.scratch, buffers.host_locs),
        *(rows, *misses, index, work, misses.src.stride(0), misses.dst.stride(0)),
        *(index.shape[-1], host_rows, len(buffers.held)),
        STEPS=steps,
        ENTRIES=steps * top_k,
        HOT=buffers.hot,
        PAGE=buffers.page,
        SCRATCH=buffers.spare,
        PDL=dependent_launch(selected.device),
        TILE=tile,
        num_warps=max(4, tile // 64),
    )
    return rows


def copy_reference(host: Tensor, device: Tensor, misses: Misses) -> None:
    for src, dst, count in zip(misses.src, misses.dst, misses.count.tolist(), strict=True):
        count = max(0, min(count, len(src), len(dst)))
        src, dst = src[:count].long(), dst[:count].long()
        inside = (src >= 0) & (src < len(host)) & (dst >= 0) & (dst < len(device))
        device[dst[inside]] = host[src[inside]]


def copy_with_kernel(host: Tensor, device: Tensor, misses: Misses) -> None:
    from graphcomp.custom_ops._attention.sparse.swap_kernels import copy_kernel

    width, requests = host.nbytes // len(host), len(misses.count)
    entries = min(misses.src.shape[1], misses.dst.shape[1])
    columns = min(power_of_two(width), _COPY_BYTES)
    rows = min(_COPY_BYTES // columns, 256)
    as_bytes = (each.view(-1).view(torch.uint8) for each in (host, device))
    launch(
        copy_kernel,
        (requests, min(-(-entries // rows), -(-_COPY_PROGRAMS // max(requests, 1)))),
        *(misses.count, misses.src, misses.dst, *as_bytes),
        *(misses.src.stride(0), misses.dst.stride(0), entries, len(host), len(device)),
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        PDL=dependent_launch(device.device),
    )


class Ops(NamedTuple):
    resolve: Callable[[Buffers, Selection, int, Misses], Tensor]
    copy: Callable[[Tensor, Tensor, Misses], None]


REFERENCE = Ops(resolve_reference, copy_reference)
KERNELS = Ops(resolve_with_kernel, copy_with_kernel)


def ops_for(device: torch.device) -> Ops:
    if device.type != "cpu" and not has_kernels(device):
        raise GraphcompError(
            f"Reading a host cache needs Triton and an NVIDIA GPU, Ampere or later, or the CPU; got {device}."
        )
    return REFERENCE if device.type == "cpu" else KERNELS
