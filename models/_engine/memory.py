"""Decide how long requests and how large the KV cache may be, before anything is allocated."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from graphcomp._errors import GraphcompError
from graphcomp.models._engine.pool import PAGE_TOKENS
from graphcomp.models._options import whole

_DEFAULT_LENGTH = 32_768
_DEFAULT_CACHE_TOKENS = 65_536


class Needs(NamedTuple):
    weights: int  # bytes
    token: int  # bytes of KV cache on the device
    spare: int  # slots that a request holds past its last token


def plan(
    max_positions: int,
    needs: Needs,
    device: torch.device,
    max_length: int | None,
    cache_tokens: int | None,
    max_batch: int,
) -> tuple[int, int]:
    """The longest request in tokens, and the size of the cache in blocks."""
    (weights, token_bytes, spare), free = needs, available(device)
    if max_length is not None:
        max_length = whole("For this model, max_length", max_length, 2, max_positions)
    least = (max_length or 2) + spare
    length = max_length or min(max_positions, _DEFAULT_LENGTH)

    if cache_tokens is None:
        # Half of what the weights leave stays free, for activations, graphs and other models.
        affordable = (free - weights) // 2 // token_bytes
        useful = max_batch * _blocks(length + spare) * PAGE_TOKENS
        cache_tokens = max(min(_DEFAULT_CACHE_TOKENS, useful, affordable), least)
    blocks = _blocks(whole("cache_tokens", cache_tokens, least, 2**40))

    cache = blocks * PAGE_TOKENS * token_bytes
    if weights + cache > free:
        raise GraphcompError(
            f"Too little memory on {device}: {_gib(free)} is free, but the weights take {_gib(weights)} "
            f"and a KV cache of {blocks * PAGE_TOKENS:,} tokens {_gib(cache)}. "
            "Lower cache_tokens and max_length, quantize the weights, or choose a smaller dtype or model."
        )
    return min(length, blocks * PAGE_TOKENS - spare), blocks


def plan_slots(slot_bytes: int, device: torch.device, most: int) -> int:
    """How many requests get recurrent state at once. Call it after the KV cache is made."""
    return max(1, min(most, available(device) // 2 // max(slot_bytes, 1)))


def available(device: torch.device) -> int:
    """The bytes that this process can still take, as far as the system says."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    host = _number("/proc/meminfo", r"MemAvailable:\s*(\d+) kB") * 1024
    return min(host, _number("/sys/fs/cgroup/memory.max", r"(\d+)"))


def explain_shortage(error: BaseException) -> None:
    """If `error` is a failed allocation, raise one that says what to do."""
    if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        asked = re.search(r"allocate [\d.]+ \w+", str(error))
        raise GraphcompError(
            f"Too little memory: the device could not {asked[0] if asked else 'allocate a tensor'}. "
            "Lower cache_tokens, max_batch or prefill_chunk, or choose a smaller dtype or model."
        ) from error


@contextlib.contextmanager
def explaining_shortage() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        explain_shortage(error)
        raise


def _number(path: str, pattern: str) -> int:
    found = re.search(pattern, Path(path).read_text()) if Path(path).is_file() else None
    return int(found[1]) if found else sys.maxsize


def _blocks(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
