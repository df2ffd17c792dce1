"""What block attention does to queries and keys before it attends: RoPE, and an RMSNorm over each head.

`RopeAndNorms.apply` is the reference for `write_kernel`. Both work in float32 and round once, at the end.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError


@dataclass(frozen=True, eq=False)
class RopeAndNorms:
    """The arguments of `block_attention` that have these names."""

    positions: Tensor  # [rows]
    rotary: Tensor  # [2, 1, length, 1, R]
    q_norm: Tensor | None  # [head_size]
    k_norm: Tensor | None
    eps: float
    interleaved: bool
    norm_first: bool

    def apply(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        # q: [rows, heads, head_size], k: [rows, kv_heads, head_size] -> the same
        cos, sin = self.rotary[:, 0].index_select(1, self.positions).unbind()  # each [rows, 1, R]

        def turn(x: Tensor, weight: Tensor | None) -> Tensor:
            if self.norm_first:
                return self._rotate(self._norm(x.float(), weight), cos, sin).to(x.dtype)
            return self._norm(self._rotate(x.float(), cos, sin), weight).to(x.dtype)

        return turn(q, self.q_norm), turn(k, self.k_norm)

    def check(self, qkv: Tensor, head_size: int) -> None:
        positions, rotary = self.positions, self.rotary
        if positions.shape != qkv.shape[:1] or positions.dtype not in (torch.int32, torch.int64):
            raise _wrong("positions", positions, f"int32 or int64 of shape [{qkv.shape[0]}]")
        shaped = rotary.dim() == 5 and (*rotary.shape[:2], rotary.shape[3]) == (2, 1, 1)
        if not shaped or rotary.dtype != torch.float32:
            raise _wrong("rotary", rotary, "float32 of shape [2, 1, length, 1, R]")
        columns = rotary.shape[4]
        if self.interleaved and (head_size % 2 or columns not in (head_size, head_size // 2)):
            raise GraphcompError(
                f"Interleaved RoPE needs an even head size, and a column of rotary for each channel or each "
                f"pair, got {columns} for {head_size} channels. To leave a pair as it is, give it a "
                "cosine of 1 and a sine of 0."
            )
        if not self.interleaved and (columns % 2 or not 0 < columns <= head_size):
            raise GraphcompError(f"rotary needs an even number of columns, up to {head_size}, got {columns}.")
        for name, weight in (("q_norm", self.q_norm), ("k_norm", self.k_norm)):
            if weight is not None and (weight.shape != (head_size,) or not weight.is_floating_point()):
                raise _wrong(name, weight, f"floats of shape [{head_size}]")
        for tensor in (positions, rotary, self.q_norm, self.k_norm):
            if tensor is not None and tensor.device != qkv.device:
                raise GraphcompError(f"qkv is on {qkv.device}, but another argument is on {tensor.device}.")

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return (
            x
            if weight is None
            else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * weight.float()
        )

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        columns = cos.shape[-1]
        if self.interleaved:
            cos, sin = (table.repeat_interleave(x.shape[-1] // columns, -1) for table in (cos, sin))
            return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin
        a, b = x[..., :columns].chunk(2, -1)
        return torch.cat((x[..., :columns] * cos + torch.cat((-b, a), -1) * sin, x[..., columns:]), -1)


def _wrong(name: str, tensor: Tensor, expected: str) -> GraphcompError:
    return GraphcompError(f"{name} must be {expected}, got {tensor.dtype} {list(tensor.shape)}.")
