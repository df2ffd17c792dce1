"""Time the Triton attention backend and the sampler on a GPU: python benchmarks/attention.py

Each figure is the median of graph replays, in bfloat16. A graph runs several layers in a row, each with
a cache of its own, so that long contexts come from device memory and not from the L2 cache.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphcomp
from graphcomp.custom_ops import Attention, Batch, KVCache, TritonBackend, block_attention, sample

Heads = tuple[int, int, int]  # query heads, KV heads, head size

HEADS_8B = (32, 8, 128)
LAYERS = 8
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def microseconds(function: Callable[[], object]) -> float:
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def build(
    heads: Heads, requests: list[tuple[int, int]], layers: int, kv_dtype: torch.dtype | None = None
) -> tuple[TritonBackend, Batch]:
    """A backend over a random cache, and a batch of (cached, new) requests in scattered blocks."""
    counts = [-(-sum(request) // 64) for request in requests]
    model = [Attention(index, *heads) for index in range(layers)]
    cache = KVCache(model, sum(counts), kv_dtype=kv_dtype, **ON_GPU)
    scale, zero = torch.full((heads[1] * heads[2],), 40.0), torch.ones(heads[1] * heads[2])
    for index in range(layers):
        for tensor in cache.tensors(index):
            tensor.random_(-128, 128) if kv_dtype else tensor.normal_()
        if kv_dtype:
            cache.set_scales(index, scale, scale, zero, zero)
    tables = [table.tolist() for table in torch.randperm(sum(counts)).split(counts)]
    return TritonBackend(cache), Batch(tables, *zip(*requests, strict=True))


def attention(
    heads: Heads, requests: list[tuple[int, int]], layers: int = LAYERS, kv_dtype: torch.dtype | None = None
) -> float:
    """Microseconds a layer, with the grids that a replayed model launches."""
    backend, batch = build(heads, requests, layers, kv_dtype)
    widths = [heads[0] * heads[2], heads[1] * heads[2], heads[1] * heads[2]]
    q, k, v = torch.randn(batch.tokens, sum(widths), **ON_GPU).split(widths, 1)
    output = torch.empty_like(q)
    backend.prepare_graph(batch, batch.tokens)

    def run() -> None:
        for layer in backend.cache.layers.values():
            backend.forward(q, k, v, output, layer, batch, save_kv_cache=True)

    return microseconds(run) / layers


def block(requests: list[tuple[int, int]], fused: bool) -> float:
    """Microseconds a layer for block attention. Spliced, its torch ops are not compiled."""
    backend, batch = build(HEADS_8B, requests, LAYERS)
    qkv = torch.randn(batch.tokens, 48 * 128, **ON_GPU)
    positions = torch.cat([torch.arange(cached, cached + new) for cached, new in requests]).cuda()
    rotary = torch.rand(2, 1, 8192, 1, 128, device="cuda")

    def run() -> None:
        for layer in backend.cache.layers.values():
            block_attention(layer, qkv, positions, rotary, fused=fused)

    with graphcomp.forward_context(batch=batch, attention=backend):
        return microseconds(run) / LAYERS


def compare_int8_and_block() -> None:
    for name, requests, target in [
        ("decode 32 x 8192 cached", [(8192, 1)] * 32, " (target 1.5)"),
        ("decode 1 x 32768 cached", [(32_768, 1)], ""),
        ("decode 1 x 192 cached", [(192, 1)], ""),
        ("extend 1024", [(0, 1024)], ""),
        ("extend 1024 over 3072 cached", [(3072, 1024)], ""),
    ]:
        bf16, int8 = (attention(HEADS_8B, requests, 4, kv_dtype) for kv_dtype in (None, torch.int8))
        print(f"{name}: bf16 {bf16:.1f} us, int8 {int8:.1f} us, {bf16 / int8:.2f} x as fast{target}")
    for name, requests in [("decode 8 x 192 cached", [(192, 1)] * 8), ("extend 1024", [(0, 1024)])]:
        fused, spliced, alone = block(requests, True), block(requests, False), attention(HEADS_8B, requests)
        print(f"block {name}: fused {fused:.1f} us, spliced {spliced:.1f} us, attention alone {alone:.1f} us")


def fastest_sdpa(tokens: int) -> tuple[float, str]:
    q, k, v = (torch.randn(1, heads, tokens, 128, **ON_GPU) for heads in (32, 8, 8))

    def run() -> None:
        for _ in range(LAYERS):
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    times = []
    for kind in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(kind):
            times.append((microseconds(run) / LAYERS, kind.name))
    return min(times)


def sampler(rows: int, temperature: float, top_k: int | None, top_p: float | None) -> float:
    logits = torch.randn(rows, 128_256, **ON_GPU) * 3
    values = (temperature, top_k, top_p, 1, 2)
    columns = [None if value is None else torch.full((rows,), value, device="cuda") for value in values]
    return microseconds(lambda: [sample(logits, *columns) for _ in range(32)]) / 32


def host(rows: int) -> float:
    """Microseconds to describe a decode step and send its plan to the device."""
    backend, first = build(HEADS_8B, [(192, 1)] * rows, layers=1)
    tables = [list(table) for table in first.block_tables]
    start = time.perf_counter()
    for _ in range(200):
        batch = Batch(tables, first.cached, first.new)
        backend.graph_key(batch)
        backend.prepare_graph(batch, rows)
    return (time.perf_counter() - start) / 200 * 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    data = torch.randn(2**30, device="cuda")
    bandwidth = data.nbytes / microseconds(data.sum)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: reads {bandwidth / 1e6:.2f} TB/s")

    for rows, cached in [(32, 4096), (1, 32_768), (1, 8192)]:
        took = attention(HEADS_8B, [(cached, 1)] * rows)
        share = rows * cached * 8 * 128 * 2 * 2 / took / bandwidth
        print(f"decode {rows:2} x {cached:6} cached: {took:6.1f} us, {share:.0%} of bandwidth")
    for heads in [(9, 3, 64), (32, 8, 64), HEADS_8B]:
        times = " / ".join(f"{attention(heads, [(192, 1)] * rows, 32):.1f}" for rows in (1, 8, 64))
        print(f"decode 1 / 8 / 64 x 192 cached, heads {heads}: {times} us")
    for tokens in (128, 1024, 4096):
        took, (best, name) = attention(HEADS_8B, [(0, tokens)]), fastest_sdpa(tokens)
        print(f"extend {tokens:4}: {took:6.1f} us, {took / best:.2f} x {name} ({best:.1f} us)")
    print(f"extend 1024 over 3072 cached: {attention(HEADS_8B, [(3072, 1024)]):.1f} us")
    print(f"extend 128 beside a decode of 32768: {attention(HEADS_8B, [(0, 128), (32_768, 1)]):.1f} us")
    compare_int8_and_block()

    for settings in [(0.0, None, None), (1.0, None, None), (1.0, 50, 0.9), (1.0, 0, 0.9)]:
        times = " / ".join(f"{sampler(rows, *settings):.1f}" for rows in (1, 64))
        print(f"sample 1 / 64 x 128256, temperature, top-k, top-p {settings}: {times} us")
    print(f"host, decode step of 1 / 64: {host(1):.0f} / {host(64):.0f} us")


if __name__ == "__main__":
    main()
