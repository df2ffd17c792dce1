"""Compile quantised layers for a GPU that need not be present, and print each kernel's shared memory.

Usage: python tests/fusion/compile_quantized.py CAPABILITY SHARED_BYTES SCHEME:ROWS[:GROUP]..., with
TRITON_INTERPRET unset.
"""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch

from graphcomp._codegen import binaries
from graphcomp.custom_ops._fusion import layer
from graphcomp.custom_ops._fusion.kernels import run, tiles
from graphcomp.custom_ops._quantized.weight import QuantizedWeight


def compile_and_report(kernel, grid, *args, **constants):
    kinds = tuple(binaries._kind(arg, is_fake=True) for arg in args)
    print(binaries.compile_for(kernel, kinds, constants, CAPABILITY).shared)


def gated(scheme, rows, group_size=None):
    x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta")
    values, scales, offsets, _ = QuantizedWeight(
        (14336, 4096), scheme, group_size=group_size, device="meta"
    ).packed
    offsets = [] if offsets is None else [offsets] * 2
    operands = layer.Operands(x, [values] * 2, [], x[0], None, None, [], [scales] * 2, offsets)
    config = layer.LayerConfig(
        strides=(14336,), scheme=scheme, norm="rms", activation="silu", gated=True, prefetch=True
    )
    run.run(
        operands, config, tiles.choose(tiles.Shape.of(operands, config)._replace(device=torch.device("cuda")))
    )


if __name__ == "__main__":
    CAPABILITY = int(sys.argv[1])
    gpu = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=int(sys.argv[2]))
    with (
        patch.multiple(run, launch=compile_and_report, dependent_launch=lambda _: CAPABILITY >= 90),
        patch.object(torch.cuda, "get_device_properties", lambda _: gpu),
        patch.object(tiles, "check_device"),
    ):
        for scheme, *numbers in (case.split(":") for case in sys.argv[3:]):
            gated(scheme, *map(int, numbers))
