"""Time Double Sparsity and the host cache on a GPU: python benchmarks/sparse.py

Each figure is the median of graph replays, in bfloat16, with the heads of Llama 3.1 8B. A graph runs several
layers in a row, so that their caches do not fit in L2. Keys and queries are random.
"""

import argparse
import gc
import itertools
import sys

import torch
from attention import HEADS_8B, ON_GPU, microseconds

from graphcomp.custom_ops import (
    Attention,
    AttentionBackend,
    Batch,
    DoubleSparsityBackend,
    HostKVCache,
    HotBuffers,
    KVCache,
    TritonBackend,
    copy_misses,
)

LENGTH, HEAVY_TOKENS = 32_768, 2048


def filled(kind: type[KVCache], layers: int, requests: int) -> KVCache:
    cache = kind([Attention(index, *HEADS_8B) for index in range(layers)], requests * LENGTH // 64, **ON_GPU)
    for index in range(layers):
        for pages in cache.tensors(index):
            pages.copy_(torch.randn(pages.shape, **ON_GPU))
    return cache


def sparse(cache: KVCache, channels: int = 8, heavy_tokens: int = HEAVY_TOKENS) -> DoubleSparsityBackend:
    chosen = {index: torch.rand(8, 128).argsort()[:, :channels] for index in cache.layers}
    backend = DoubleSparsityBackend(cache, chosen, heavy_tokens=heavy_tokens)
    backend.refresh()
    return backend


def attention(backend: AttentionBackend, requests: int, cached: int, new: int = 1, queries: int = 1) -> float:
    """Microseconds a layer. With many different `queries` in turn, a hot buffer keeps missing."""
    tables = torch.randperm(backend.cache.blocks).view(-1, LENGTH // 64)[:requests].tolist()
    batch, layers = Batch(tables, [cached] * requests, [new] * requests), backend.cache.layers.values()
    inputs = [torch.randn(batch.tokens, 6144, **ON_GPU).split([4096, 1024, 1024], 1) for _ in range(queries)]
    output = torch.empty_like(inputs[0][0])
    backend.prepare_graph(batch, batch.tokens)

    def run() -> None:
        for (q, k, v), layer in itertools.product(inputs, layers):
            backend.forward(q, k, v, output, layer, batch, save_kv_cache=True)

    return microseconds(run) / (queries * len(layers))


def copy_rate(width: int, requests: int, misses: int) -> float:
    """GB/s, for rows of `width` bytes from all over 256 MiB."""
    host = torch.empty((2**28 // width, width), dtype=torch.uint8, pin_memory=True)
    device = torch.empty((requests * misses, width), dtype=torch.uint8, device="cuda")
    sources = torch.randperm(len(host), device="cuda")[: 8 * len(device)].view(8, requests, misses)
    dst = torch.randperm(len(device), dtype=torch.int32, device="cuda").view(requests, misses)
    count = torch.full((requests,), misses, dtype=torch.int32, device="cuda")
    took = microseconds(lambda: [copy_misses(host, device, src, dst, count) for src in sources])
    return len(sources) * device.nbytes / took / 1e3


def speculative_swap(misses: int) -> float:
    """Microseconds to swap 4 steps of 2,048 tokens, each with `misses` of its own, in rows of 576 bytes."""
    hot, page, scratch, length = 4096, 64, 4096, 2**17
    ids = torch.arange(length, dtype=torch.int32, device="cuda")
    buffers = HotBuffers(
        host_cache=torch.empty((length, 72), dtype=torch.int64, pin_memory=True),
        device_cache=torch.empty((hot + page + scratch, 72), dtype=torch.int64, device="cuda"),
        host_cache_locs=torch.randperm(length, device="cuda")[None],
        device_buffer_tokens=torch.full_like(ids[None, : hot + page], -1),
        device_buffer_locs=ids[None, : hot + page].clone(),
        scratch_locs=ids[None, hot + page : hot + page + scratch].clone(),
    )
    calls = ids[:2048].repeat(8, 1, 4, 1)
    calls[..., :misses] = ids[2048 : 2048 + 32 * misses].view(8, 1, 4, misses)
    rest = torch.full_like(ids[:4], length), ids[:1].long(), ids[1:2]
    return microseconds(lambda: [buffers.swap_speculative(tokens, *rest) for tokens in calls]) / len(calls)


def on_device() -> None:
    cache = filled(KVCache, 4, 8)
    dense = {rows: attention(TritonBackend(cache), rows, LENGTH - 1) for rows in (8, 1)}
    for channels, tokens in [(8, HEAVY_TOKENS), (32, HEAVY_TOKENS), (32, 256)]:
        backend = sparse(cache, channels, tokens)
        for rows in dense:
            took = attention(backend, rows, LENGTH - 1)
            print(
                f"decode {rows} x {LENGTH}, {channels:2} channels, {tokens:4} tokens: {took:5.1f} us, dense "
                f"{dense[rows]:5.1f} us, {dense[rows] / took:.2f} x"
                + (" (target 2.5)" if (rows, tokens) == (8, HEAVY_TOKENS) else "")
            )


def on_host() -> None:
    for width, requests, misses in [(256, 64, 1024), (576, 1, 8192), (576, 1, 782)]:
        rate = copy_rate(width, requests, misses)
        print(f"copy {requests:2} x {misses:4} misses of {width} bytes: {rate:.1f} GB/s (target 30)")
    print(f"speculative swap, 0 / 784 misses: {speculative_swap(0):.1f} / {speculative_swap(196):.1f} us")

    cache = filled(HostKVCache, 1, 8)
    hits, misses = (attention(sparse(cache), 8, LENGTH - 1, queries=count) for count in (1, 8))
    print(
        f"decode 8 x {LENGTH} from the host: {hits:.1f} us if all hit, {misses:.1f} us for unrelated queries"
    )

    cache, plain = filled(HostKVCache, 8, 1), filled(KVCache, 8, 1)
    gc.collect()
    before = torch.cuda.memory_allocated()
    backend = sparse(cache)
    torch.cuda.reset_peak_memory_stats()
    attention(backend, 1, LENGTH - 1)
    full = cache.blocks * cache.block_bytes(cache.layers.values(), dtype=cache.dtype)
    share = (torch.cuda.max_memory_allocated() - before) / full - 8 / 256  # labels: 8 of 256 channels
    print(f"device memory at {LENGTH} tokens, labels aside: {share:.1%} of the cache (target 25%)")
    for cached, new in [(4000, 1), (3072, 1024), (LENGTH - 1024, 1024)]:
        times = (attention(each, 1, cached, new) for each in (backend, sparse(plain), TritonBackend(plain)))
        listed = " / ".join(f"{each:.1f}" for each in times)
        print(f"dense, {new:4} over {cached:5} cached, host / device / no labels: {listed} us")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    on_device()
    on_host()


if __name__ == "__main__":
    main()
