"""HiSparse swap: bring the selected rows of a host cache into per-request hot buffers on the device.

Shapes and dtypes are checked before any launch. Values live on the device and are never read by the host, so
the kernels take one that is out of range as absent.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._attention.sparse import swap_ops
from graphcomp.custom_ops._checks import whole_number

_INPUTS = ("top_k_tokens", "seq_lens", "req_pool_indices")  # small and only read, so they can be copied


class SwapError(GraphcompError, ValueError):
    """The arguments of a swap do not fit together."""


@dataclass(frozen=True, kw_only=True, eq=False)
class HotBuffers:
    """The device rows of `r` request slots, and the tokens that they hold. Swaps update the tensors in place.

    Attributes:
        host_cache: `[rows, ...]`, pinned if the device is a GPU.
        device_cache: `[rows, ...]`, with rows like those of `host_cache`.
        host_cache_locs: int64 `[r, max_len]`. Each token's host row, or -1.
        device_buffer_tokens: int32 `[r, hot + page_size]`. The token in each entry, or -1.
        device_buffer_locs: int32, likewise. Each entry's device row.
        scratch_locs: int32 `[r, scratch]`. Spare device rows. By default there are none.
        page_size: The last entries are the extra page. The caller fills it, and a swap only reads it.
    """

    host_cache: Tensor
    device_cache: Tensor
    host_cache_locs: Tensor
    device_buffer_tokens: Tensor
    device_buffer_locs: Tensor
    scratch_locs: Tensor | None = None
    page_size: int = 64

    def __post_init__(self) -> None:
        device = _check_caches(self.host_cache, self.device_cache)
        slots, entries = _check(
            "device_buffer_tokens", self.device_buffer_tokens, ("r", "hot + page_size"), device
        )
        _check("device_buffer_locs", self.device_buffer_locs, (slots, entries), device)
        _check("host_cache_locs", self.host_cache_locs, (slots, "max_len"), device, torch.int64)
        if self.scratch_locs is not None:
            _check("scratch_locs", self.scratch_locs, (slots, "scratch"), device)
        if whole_number("page_size", self.page_size, least=0) >= entries:
            raise SwapError(
                f"device_buffer_tokens has {entries} entries a request, so a page_size of {self.page_size} "
                "leaves no hot buffer. It needs hot + page_size."
            )

    def swap_speculative(
        self,
        top_k_tokens: Tensor,
        seq_lens: Tensor,
        req_pool_indices: Tensor,
        num_real_reqs: Tensor,
        *,
        miss_src: Tensor | None = None,
        miss_dst: Tensor | None = None,
        miss_count: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Make the tokens of 2-4 steps resident together. Returns their device rows, and the miss counts.

        Args:
            top_k_tokens: int32 `[B, steps, top_k]`. One that is negative, past its step's length or stored
                nowhere gives the row -1.
            seq_lens: int32 `[B * steps]`.
            req_pool_indices: int64 `[B]`. Each request's slot. No two real requests may have the same.
            num_real_reqs: int32 `[1]`. Later requests are padding: their rows and counts are 0.
            miss_src: int64 `[B, steps * top_k or more]`. With the next two, it receives the plan of the
                copies, for `copy_misses`.
            miss_dst: int32, likewise.
            miss_count: int32 `[B]`.
        """
        _, steps, _ = _check("top_k_tokens", top_k_tokens, ("B", "steps", "top_k"), self.device_cache.device)
        if not 2 <= steps <= 4:
            raise SwapError(
                f"A speculative swap takes 2-4 steps, got {steps}. For one step, call swap_decode."
            )
        plan = (miss_src, miss_dst, miss_count)
        return self._swap(top_k_tokens, seq_lens, req_pool_indices, num_real_reqs, plan)

    def swap_decode(
        self,
        top_k_tokens: Tensor,
        seq_lens: Tensor,
        req_pool_indices: Tensor,
        num_real_reqs: Tensor,
        *,
        miss_src: Tensor | None = None,
        miss_dst: Tensor | None = None,
        miss_count: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Like `swap_speculative`, for one step: `top_k_tokens` and the rows are `[B, top_k]`."""
        _check("top_k_tokens", top_k_tokens, ("B", "top_k"), self.device_cache.device)
        plan = (miss_src, miss_dst, miss_count)
        rows, counts = self._swap(top_k_tokens[:, None], seq_lens, req_pool_indices, num_real_reqs, plan)
        return rows[:, 0], counts

    def _swap(
        self, selected: Tensor, lengths: Tensor, slots: Tensor, real: Tensor, plan: tuple[Tensor | None, ...]
    ) -> tuple[Tensor, Tensor]:
        (requests, steps, top_k), device = selected.shape, selected.device
        _check("seq_lens", lengths, (requests * steps,), device)
        _check("req_pool_indices", slots, (requests,), device, torch.int64)
        _check("num_real_reqs", real, (1,), device)
        held, locs = self.device_buffer_tokens, self.device_buffer_locs
        buffers = swap_ops.Buffers(held, locs, self.scratch_locs, self.page_size, self.host_cache_locs)
        if not 0 < steps * top_k <= buffers.hot + buffers.spare:
            raise SwapError(
                f"A swap of {steps} x {top_k} tokens needs at least one, and a hot buffer and scratch that "
                f"hold them all, got {buffers.hot} + {buffers.spare} rows. Select fewer, or add scratch rows."
            )
        given = [each for each in plan if each is not None]
        if not given:
            misses = swap_ops.Misses.empty(requests, steps * top_k, device)
        elif len(given) == len(plan):
            misses = _check_plan(swap_ops.Misses(*given), device, requests, steps * top_k)
        else:
            raise SwapError("Pass all of miss_src, miss_dst and miss_count, or none.")
        ops = swap_ops.ops_for(device)
        selection = swap_ops.Selection(selected.contiguous(), lengths.contiguous(), slots.contiguous(), real)
        rows = ops.resolve(buffers, selection, len(self.host_cache), misses)
        ops.copy(self.host_cache, self.device_cache, misses)
        return rows, misses.count


def copy_misses(
    host_cache: Tensor, device_cache: Tensor, miss_src: Tensor, miss_dst: Tensor, miss_count: Tensor
) -> None:
    """Repeat a swap's copies for a layer that shares its selection. The swap's rows then serve it too."""
    device = _check_caches(host_cache, device_cache)
    misses = _check_plan(swap_ops.Misses(miss_src, miss_dst, miss_count), device, "B", 1)
    swap_ops.ops_for(device).copy(host_cache, device_cache, misses)


def _check(
    name: str,
    tensor: object,
    shape: tuple[int | str, ...],
    device: torch.device,
    dtype: torch.dtype = torch.int32,
) -> torch.Size:
    """A size given as a name may be any."""
    if isinstance(tensor, Tensor):
        sizes = all(
            isinstance(want, str) or want == got for want, got in zip(shape, tensor.shape, strict=False)
        )
        if sizes and (tensor.dim(), tensor.dtype, tensor.device) == (len(shape), dtype, device):
            if name not in _INPUTS and not tensor.is_contiguous():
                raise SwapError(f"{name} must be contiguous, got strides {tensor.stride()}.")
            return tensor.shape
    raise SwapError(
        f"{name} must be {dtype} [{', '.join(map(str, shape))}] on {device}, got {_describe(tensor)}."
    )


def _check_plan(
    misses: swap_ops.Misses, device: torch.device, requests: int | str, entries: int
) -> swap_ops.Misses:
    requests, sources = _check("miss_src", misses.src, (requests, "entries"), device, torch.int64)
    _, targets = _check("miss_dst", misses.dst, (requests, "entries"), device)
    _check("miss_count", misses.count, (requests,), device)
    if min(sources, targets) < entries:
        raise SwapError(
            f"miss_src and miss_dst need steps * top_k = {entries} entries a request, "
            f"got {sources} and {targets}."
        )
    return misses


def _check_caches(host: Tensor, device: Tensor) -> torch.device:
    for name, cache in (("host_cache", host), ("device_cache", device)):
        if not isinstance(cache, Tensor) or not cache.dim() or not cache.numel() or not cache.is_contiguous():
            raise SwapError(
                f"{name} must be a contiguous tensor of one or more rows, got {_describe(cache)}."
            )
    if (host.shape[1:], host.dtype) != (device.shape[1:], device.dtype):
        raise SwapError(
            "host_cache and device_cache need equal rows and dtypes, "
            f"got {_describe(host)} and {_describe(device)}."
        )
    if not host.is_cpu or (device.is_cuda and not host.is_pinned()):
        raise SwapError(
            f"host_cache must be in host memory that {device.device} can read, got {_describe(host)}. "
            "For a GPU, make it with pin_memory=True."
        )
    return device.device


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return type(value).__name__
