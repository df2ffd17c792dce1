"""The kernel that normalises and rotates q and k. Its reference is in `../heads.py`."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp._codegen.launch import dependent_launch, launch, power_of_two
from graphcomp.custom_ops._fusion.heads import HeadsConfig, HeadsOperands, empty_outputs
from graphcomp.custom_ops._fusion.kernels.run import row_stride
from graphcomp.custom_ops._fusion.kernels.tiles import MAX_ROWS

_PROMPT_HEADS = 8
_WARP = 256  # channels for each warp. A head that one warp holds is summed without a barrier.


def run(operands: HeadsOperands, config: HeadsConfig) -> list[Tensor]:
    inputs, gains, shifts, tables = operands
    outputs, rows, width = empty_outputs(operands, config), len(inputs[0]), power_of_two(config.head_size)
    heads = power_of_two(max(config.counts))
    if not config.is_across_heads:  # a long prompt would take too many programs of one head
        heads = 1 if rows <= MAX_ROWS else min(heads, _PROMPT_HEADS)
    launch(
        heads_kernel, (rows, triton.cdiv(max(config.counts), heads), len(inputs)),
        tables[0], tuple(tables[1:]), tuple(inputs), tuple(gains) or None, tuple(shifts) or None,
        tuple(outputs),
        CONFIG=config, PAIRS=tables[0].shape[1], BH=heads, BC=width, PDL=dependent_launch(inputs[0].device),
        ROW_STRIDES=tuple(map(row_stride, (*inputs, tables[0]))),
        TABLE_STEP=tables[0].stride(1), num_warps=min(16, max(1, heads * width // _WARP)),
    )  # fmt: skip
    return outputs


@triton.jit
def heads_kernel(
    cos0: tl.tensor,  # [rows, PAIRS]
    other_tables: tl.tuple,  # sin0, cos1 and sin1
    inputs: tl.tuple,
    gains: tl.tuple,  # or None
    shifts: tl.tuple,  # or None
    outputs: tl.tuple,
    CONFIG: tl.constexpr,  # a `HeadsConfig`
    PAIRS: tl.constexpr,
    BH: tl.constexpr,  # heads that a program takes
    BC: tl.constexpr,  # at least the head size
    ROW_STRIDES: tl.constexpr,  # of each input, then of the tables
    TABLE_STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each channel is loaded with its partner, so no value passes between threads but the norm's sums."""
    if PDL and not CONFIG.prefetch:
        gdc_wait()
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    own = tl.arange(0, BC)[None, :]
    if CONFIG.interleaved:
        is_second, pair, partner = own % 2 == 1, own // 2, own ^ 1
    else:
        is_second, pair, partner = own >= PAIRS, own % PAIRS, (own + PAIRS) % (2 * PAIRS)
    is_turned = own < 2 * PAIRS

    for part in tl.static_range(len(inputs)):
        if tl.program_id(2) == part:
            live = (head < CONFIG.counts[part]) & (own < CONFIG.head_size)
            at = head * (CONFIG.head_size if CONFIG.is_across_heads else 0)
            if gains is not None:
                gain, partner_gain = _load_both(gains[part] + at, own, partner, live, is_turned)
            if shifts is not None:
                shift, partner_shift = _load_both(shifts[part] + at, own, partner, live, is_turned)
            if PDL:
                gdc_launch_dependents()
                gdc_wait()
            heads = inputs[part] + row * ROW_STRIDES[part] + CONFIG.starts[part] + head * CONFIG.head_stride
            a, b = _load_both(heads, own, partner, live, is_turned)
            entry = row * ROW_STRIDES[len(inputs)] + pair * TABLE_STEP
            cos = tl.load(tl.where(is_second, other_tables[1], cos0) + entry, is_turned, 0.0)
            sin = tl.load(tl.where(is_second, other_tables[2], other_tables[0]) + entry, is_turned, 0.0)

            if CONFIG.norm == "layer":
                mean = _mean(a, CONFIG.counts[part], CONFIG)
                a, b = tl.where(live, a - mean, 0.0), b - mean
            if CONFIG.norm != "":
                scale = tl.rsqrt(_mean(a * a, CONFIG.counts[part], CONFIG) + CONFIG.eps)
                a, b = a * scale, b * scale
            if gains is not None:
                a, b = a * (gain + CONFIG.gain_offset), b * (partner_gain + CONFIG.gain_offset)
            if shifts is not None:
                a, b = a + shift, b + partner_shift
            result = tl.where(is_turned, a * cos + tl.where(is_second, b, -b) * sin, a)
            tl.store(
                outputs[part] + (row * CONFIG.counts[part] + head) * CONFIG.head_size + own, result, live
            )


@triton.jit
def _load_both(
    starts: tl.tensor, own: tl.tensor, partner: tl.tensor, live: tl.tensor, is_turned: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    a, b = tl.load(starts + own, live, 0.0), tl.load(starts + partner, live & is_turned, 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _mean(value: tl.tensor, HEADS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    mean = tl.sum(value, 1, keep_dims=True) / CONFIG.head_size
    if CONFIG.is_across_heads:
        mean = tl.sum(mean, 0, keep_dims=True) / HEADS
    return mean
