"""`block_attention`: RoPE, the per-head norms, the cache write and attention, from a packed QKV projection.

With `fused=False` it is plain torch followed by `Attention`. With `fused=True` it is one split op, which
shares that layer's cache and backend. The two give the same outputs and leave the same cache.
"""

import functools

from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp._split_op import split_op
from graphcomp.custom_ops._attention.layer import (
    HOOKS,
    Attention,
    attend_without_gradient,
    context_for,
)
from graphcomp.custom_ops._attention.rope import RopeAndNorms
from graphcomp.custom_ops._checks import positive_number


def block_attention(
    layer: Attention,
    qkv: Tensor,
    positions: Tensor,
    rotary: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-5,
    interleaved: bool = False,
    norm_first: bool = False,
    fused: bool = True,
) -> Tensor:
    """Split `qkv`, rotate and normalise its queries and keys, write the cache, and attend as `layer` does.

    Args:
        qkv: `[tokens, channels]`: all query heads, then the key heads, then the value heads.
        positions: `[tokens]`, each token's row of `rotary`. New token j of a request is at `cached + j`.
        rotary: float32 `[2, 1, length, 1, R]`: cosines, then sines. Each channel uses its own column.
        q_norm: The `[head_size]` weights of an RMSNorm over each query head.
        k_norm: Likewise for keys.
        eps: That of both norms.
        interleaved: Pair channels 2i and 2i + 1. Otherwise i pairs with i + R / 2, and those from R on stay.
        norm_first: Normalise before RoPE, as Qwen3 does.
        fused: Do all up to the cache write in one kernel, where the backend has one.
    """
    eps = positive_number("eps", eps)
    if layer.settings.sinks:
        raise GraphcompError("block_attention does not take sinks. Apply RoPE yourself, and call the layer.")
    if not fused:
        rope = RopeAndNorms(positions, rotary, q_norm, k_norm, eps, interleaved, norm_first)
        q, k, v = _split(layer, qkv, rope)
        return layer(*rope.apply(q, k), v)
    output = qkv.new_empty((qkv.shape[0], layer.heads * layer.value_size))
    block_attention_with_output(
        qkv, positions, rotary, q_norm, k_norm, output, eps, interleaved, norm_first, layer.layer_id
    )
    return output


@split_op("graphcomp::block_attention_with_output", mutates=["output"], capturable=HOOKS)
def block_attention_with_output(
    qkv: Tensor,
    positions: Tensor,
    rotary: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    output: Tensor,
    eps: float,
    interleaved: bool,
    norm_first: bool,
    layer_id: int,
) -> None:
    rope = RopeAndNorms(positions, rotary, q_norm, k_norm, eps, interleaved, norm_first)
    attend = functools.partial(_attend, qkv, rope, output, layer_id)
    attend_without_gradient(attend, output, qkv, rotary, q_norm, k_norm)


def _attend(qkv: Tensor, rope: RopeAndNorms, output: Tensor, layer_id: int) -> None:
    batch, backend, layer = context_for(layer_id)
    q, k, v = _split(layer, qkv, rope)
    if backend._check_and_prepare(q, k, v, output, layer, batch):
        backend.forward_block(q, k, v, rope, output, layer, batch)


def _split(layer: Attention, qkv: Tensor, rope: RopeAndNorms) -> tuple[Tensor, ...]:
    """Check the arguments, and give q, k and v as `[rows, heads, size]`."""
    shapes = (
        (layer.heads, layer.head_size),
        (layer.kv_heads, layer.head_size),
        (layer.kv_heads, layer.value_size),
    )
    widths = [heads * size for heads, size in shapes]
    if qkv.dim() != 2 or qkv.shape[1] != sum(widths):
        raise GraphcompError(
            f"Attention layer {layer.layer_id} needs qkv of shape [tokens, {sum(widths)}], "
            f"got {list(qkv.shape)}."
        )
    rope.check(qkv, layer.head_size)
    return tuple(part.unflatten(1, shape) for part, shape in zip(qkv.split(widths, 1), shapes, strict=True))
