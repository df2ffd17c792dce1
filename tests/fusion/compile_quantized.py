"""Compile quantised layers for GPUs that need not be present, and print each kernel's shared memory.

It fails if a product's loop waits for a tile, which Triton does silently if it cannot vectorise a load.

Usage: python tests/fusion/compile_quantized.py CAPABILITY SHARED_BYTES CASE..., with TRITON_INTERPRET unset.
A case is [experts:|rope:]SCHEME:ROWS[:GROUP].
"""

import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton

from graphcomp._codegen import binaries
from graphcomp.custom_ops._fusion import layer
from graphcomp.custom_ops._fusion.kernels import run, tiles
from graphcomp.custom_ops._moe import run as moe
from graphcomp.custom_ops._moe.gates import Gate
from graphcomp.custom_ops._moe.layer import Layer
from graphcomp.custom_ops._quantized.weight import QuantizedWeight


def compile_and_report(kernel, grid, *args, **constants):
    if constants.get("FORMAT"):
        kinds = tuple(binaries._kind(arg, is_fake=True) for arg in args)
        print(binaries.compile_for(kernel, kinds, constants, CAPABILITY).shared)


def compile_pipelined(*args, compile=triton.compile, **kwargs):
    kernel = compile(*args, **kwargs)
    for loop in re.finditer(r"^( +).*scf\.for(.*\n)+?\1}", kernel.asm["ttgir"], re.MULTILINE):
        waits = re.search(r"tt\.load .*tensor<\d\d+x\d\d+x!tt.ptr", loop[0])
        assert not (waits and re.search(r"[._]dot ", loop[0])), waits[0]
    return kernel


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def linear(scheme, rows, group_size=None, is_rope=False):
    """A gate and its value, or q and k."""
    x = empty(rows, 4096)
    values, scales, offsets, _ = QuantizedWeight(
        (14336, 4096), scheme, group_size=group_size, device="meta"
    ).packed
    offsets = [] if offsets is None else [offsets] * 2
    tables = [empty(rows, 64)] * 4 * is_rope
    operands = layer.Operands(x, [values] * 2, [], x[0], None, None, tables, [scales] * 2, offsets)
    epilogue = {"rotated": 2, "head_size": 128} if is_rope else {"activation": "silu", "gated": True}
    config = layer.LayerConfig(
        strides=(14336,) * (1 + is_rope), scheme=scheme, norm="rms", prefetch=True, **epilogue
    )
    run.run(
        operands, config, tiles.choose(tiles.Shape.of(operands, config)._replace(device=torch.device("cuda")))
    )


def experts(scheme, rows, group_size=None):
    """As gpt-oss has them."""
    w13, w2 = (
        QuantizedWeight((32, n, 2880), scheme, group_size=group_size, device="meta") for n in (5760, 2880)
    )
    gate = Gate(interleaved=True, slope=1.702, limit=7.0, up_offset=1.0)
    held = Layer(w13.packed, w2.packed, w2.format, 0, 1.0, gate, empty(32, 5760), empty(32, 2880))
    moe.experts(empty(rows, 2880), empty(rows, 4), empty(rows, 4, dtype=torch.int32), held, None)


if __name__ == "__main__":
    CAPABILITY = int(sys.argv[1])
    gpu = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=int(sys.argv[2]))
    launching = {"launch": compile_and_report, "dependent_launch": lambda _: CAPABILITY >= 90}
    with (
        patch.multiple(run, **launching),
        patch.multiple(moe, **launching, _side_by_side=lambda launches, *_: launches()),
        patch.object(torch.cuda, "get_device_properties", lambda _: gpu),
        patch.object(tiles, "check_device"),
        patch.object(triton, "compile", compile_pipelined),
    ):
        for case in sys.argv[3:]:
            scheme, *numbers = case.removeprefix("experts:").removeprefix("rope:").split(":")
            if case.startswith("experts:"):
                experts(scheme, *map(int, numbers))
            else:
                linear(scheme, *map(int, numbers), is_rope=case.startswith("rope:"))
