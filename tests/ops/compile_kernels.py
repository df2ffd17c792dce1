"""Compile the kernels for a GPU that need not be present, and print what each one takes.

Usage: python tests/ops/compile_kernels.py CAPABILITY, with TRITON_INTERPRET unset.
"""

import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import graphcomp
from graphcomp._runtime import copy_nodes
from graphcomp.custom_ops import Attention, Batch, KVCache, TritonBackend, block_attention
from graphcomp.custom_ops._attention import bidirectional, triton_backend
from graphcomp.custom_ops._attention.dense import run as dense
from graphcomp.custom_ops._attention.dense.operands import Operands
from graphcomp.custom_ops._attention.tuning import Chip
from graphcomp.custom_ops._drafting import lookup_kernels
from graphcomp.custom_ops._recurrent.batch import SlotBatch
from graphcomp.custom_ops._recurrent.kernels import run as recurrent_kernels
from graphcomp.custom_ops._recurrent.ops import causal_convolution, gated_delta_net
from graphcomp.custom_ops._recurrent.slots import Recurrent, SlotCache
from graphcomp.custom_ops._sampling import kernels, logprob_kernels, penalty_kernels
from graphcomp.custom_ops._sampling.penalty_state import PenaltyState


def pretend(capability, launch):
    """Make our modules plan for this GPU, and hand their launches to `launch`."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    stack = ExitStack()
    stack.enter_context(patch.object(Chip, "of", lambda device: Chip(132, hopper=capability == 90)))
    stack.enter_context(patch.object(triton_backend, "has_kernels", lambda device: True))
    for module in (triton_backend, dense, kernels, penalty_kernels, recurrent_kernels, bidirectional):
        stack.enter_context(
            patch.multiple(module, launch=launch, dependent_launch=lambda _: capability >= 90)
        )
    for module in (copy_nodes, logprob_kernels, lookup_kernels):
        stack.enter_context(patch.object(module, "launch", launch))
    return stack


def compile_and_report(kernel, grid, *args, **constants):
    binary = kernel.run(*args, grid=grid, warmup=True, launch_pdl=constants.get("PDL", False), **constants)
    waits = "griddepcontrol.wait" in binary.asm["ptx"]
    print(json.dumps({"name": binary.name, "shared": binary.metadata.shared, "waits": waits}))


def attend(layer, dtype, block_size=64):
    backend = TritonBackend(KVCache([layer], 600, block_size=block_size, dtype=dtype))
    tables = [[block] for block in range(200)]
    for batch in (Batch([range(600)], [0], [2]), Batch([[0]], [0], [1]), Batch(tables, [0] * 200, [1] * 200)):
        q = torch.empty(batch.tokens, layer.heads, layer.head_size, dtype=dtype)
        k = torch.empty(batch.tokens, layer.kv_heads, layer.head_size, dtype=dtype)
        with graphcomp.forward_context(batch=batch, attention=backend):
            layer(q, k, k, sinks=q[0, :, 0] if layer.settings.sinks else None)


def decode_int8_block(layer, dtype):
    cache = KVCache([layer], 1, dtype=dtype, kv_dtype=torch.int8)
    scale = torch.ones(layer.kv_heads * layer.head_size)
    cache.set_scales(0, scale, scale)
    qkv = torch.empty(1, (layer.heads + 2 * layer.kv_heads) * layer.head_size, dtype=dtype)
    with graphcomp.forward_context(batch=Batch([[0]], [0], [1]), attention=TritonBackend(cache)):
        block_attention(layer, qkv, torch.tensor([0]), torch.empty(2, 1, 1, 1, layer.head_size))


def attend_densely(dtype):
    q, cache = torch.empty(1, 32, 1, 128, dtype=dtype), torch.empty(1, 8, 600, 128, dtype=dtype)
    plan = dense.make_plan(torch.ones(1, 1, 1, 600, dtype=torch.bool), torch.tensor([[0]]))
    dense.attend(Operands(q, cache, cache, plan, q[:, :8], q[:, :8], 0.1, False, True), saves=True)


def encode(size, dtype, reach, averages):
    q, is_key = torch.empty(100, 12, size, dtype=dtype), torch.ones(100, dtype=torch.bool)
    bidirectional.with_kernel(q, q, q, is_key, torch.tensor([10]), q, 0.1, reach, averages)


def recur(dtype):
    layers = Recurrent(0, 512, 4), Recurrent(1, 512, 4, heads=2, key_size=128, value_size=128)
    cache = SlotCache(layers, 2, torch.device("cpu"), kernels=True)
    x, weight, gate, gain = (torch.empty(shape, dtype=dtype) for shape in ((3, 512), (512, 4), (3, 256), 128))
    with graphcomp.forward_context(slots=SlotBatch(cache, [0, 0], [2, 1], [0, 1])):
        causal_convolution(x, weight, None, True, 0)
        gated_delta_net(x, weight, None, True, torch.empty(3, 2, 2), gate, gain, 1e-6, 256, 1)


if __name__ == "__main__":
    with pretend(int(sys.argv[1]), compile_and_report):
        attend(Attention(0, 32, 8, 128), torch.bfloat16)
        attend(Attention(0, 6, 2, 256, window=100, logit_cap=30.0), torch.float16, block_size=1)
        attend(Attention(0, 8, 1, 512, chunk=8192, sinks=True), torch.bfloat16)
        attend(Attention(0, 16, 1, 256), torch.float32)
        decode_int8_block(Attention(0, 32, 8, 128), torch.bfloat16)
        attend_densely(torch.bfloat16)
        encode(64, torch.bfloat16, None, False)
        encode(32, torch.float32, 64, True)
        recur(torch.bfloat16)
        floats, integers = torch.ones(1), torch.ones(1, dtype=torch.int64)
        logits = torch.empty(1, 128_256, dtype=torch.bfloat16)
        state = PenaltyState.zeros(1, logits.shape[1], logits.device)
        scores = penalty_kernels.penalize(logits, integers, state)
        kernels.sample_with_kernels(
            scores, floats, integers, floats, integers, integers, integers, min_p=floats
        )
        penalty_kernels.penalize(logits, integers, state, integers.expand(1, 1, 8))
        penalty_kernels.count(integers, integers, state)
        logprob_kernels.logprobs(logits, integers, 20)
        texts = torch.zeros((1, 64), dtype=torch.int64)
        lookup_kernels.look_up(integers, texts[:, :9], integers, texts, texts.int(), 8)
        copy_nodes._launch_idle(torch.device("cpu"))
