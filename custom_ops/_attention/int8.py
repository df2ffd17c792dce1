"""How an int8 KV cache stores a number: `round(x * scale + zero)`, ties to even, held within -128 to 127.

Each channel of each KV head has its own scale and zero point, kept together as `[kv_heads, 2, size]`.
"""

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError


def quantise(x: Tensor, scales: Tensor) -> Tensor:
    # x: [..., kv_heads, tokens, size]
    scale, zero = scales.split(1, dim=1)
    return (x.float() * scale + zero).round_().clamp_(-128, 127).to(torch.int8)


def dequantise(stored: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    # stored: [..., kv_heads, tokens, size]
    scale, zero = scales.split(1, dim=1)
    return stored.float().sub_(zero).div_(scale).to(dtype)


def pack_scales(kind: str, scale: Tensor, zero: Tensor | None, kv_heads: int, size: int) -> Tensor:
    """Check what a caller gave for one layer's keys or values, and join it."""
    if zero is None:
        zero = torch.zeros(kv_heads * size, dtype=torch.float32, device="cpu")
    for name, given in ((f"{kind}_scale", scale), (f"{kind}_zero", zero)):
        if not isinstance(given, Tensor) or (given.shape, given.dtype) != ((kv_heads * size,), torch.float32):
            found = (
                f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
            )
            raise GraphcompError(
                f"{name} must be a torch.float32 tensor of shape [{kv_heads * size}], for {kv_heads} KV "
                f"heads of {size} channels, got {found}."
            )
    packed = torch.stack([each.detach().cpu().reshape(kv_heads, size) for each in (scale, zero)], dim=1)
    if not (packed.isfinite().all() and (scale > 0).all()):
        raise GraphcompError(
            f"{kind}_scale must be positive and finite, and {kind}_zero finite, got scales from "
            f"{scale.min():g} to {scale.max():g} and zero points from {zero.min():g} to {zero.max():g}."
        )
    return packed
