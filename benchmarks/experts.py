"""Time the mixture-of-experts op on a GPU: python benchmarks/experts.py

A timed graph draws the next routing from a table, routes, and runs the experts, so each replay reads other
weights. Bandwidth counts each expert that a replay uses once.
"""

import argparse
import sys

import torch
from torch import Tensor

from graphcomp._cli.bench.measure import read_bandwidth
from graphcomp.custom_ops._moe.experts import Experts
from graphcomp.custom_ops._moe.routing import route

EXPERTS, TOP_K, HIDDEN, INNER = 32, 8, 7168, 2048
EXPERT_WEIGHTS = 3 * HIDDEN * INNER
KINDS = {
    "bf16": {},
    "w4a8": {"scheme": "w4a8"},
    "w4a8 static": {"scheme": "w4a8", "static_input": True},
    "w8a8": {"scheme": "w8a8"},
    "w8a16": {"scheme": "w8a16"},
}


def build(options: dict, shape: tuple[int, int, int] = (EXPERTS, HIDDEN, INNER)) -> Experts:
    experts = Experts(*shape, device="cuda", dtype=torch.bfloat16, **options)
    for weight in (experts.w13, experts.w2):
        if isinstance(weight, Tensor):
            weight.normal_(0, 0.02)
            continue
        weight.values.random_(-128, 128)
        weight.scales.normal_(0, 0.005 if weight.scheme == "w4a8" else 0.0003)
        if weight.offsets is not None:
            weight.offsets.random_(-8, 8)
        if weight.input_scale is not None:
            weight.input_scale.fill_(0.1)
    return experts


def microseconds(experts: Experts, x: Tensor, routings: Tensor) -> float:
    """The mean over one replay for each of `routings`, which are logits `[replays, tokens, experts]`."""
    logits = routings[0].clone()
    experts(x, *route(logits, TOP_K))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        experts(x, *route(logits, TOP_K))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for fresh in routings:
        logits.copy_(fresh)
        graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / len(routings)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    torch.manual_seed(0)
    bandwidth = read_bandwidth(torch.device("cuda"))
    print(f"{torch.cuda.get_device_name()}, reading {bandwidth / 1e12:.2f} TB/s")
    print(f"Top {TOP_K} of {EXPERTS} experts, H={HIDDEN}, I={INNER}. Times in µs, routing included.")
    kinds = {name: build(options) for name, options in KINDS.items()}
    for tokens in (1, 2, 4, 8, 16, 128, 1024, 4096):
        x = torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
        routings = torch.randn(64 if tokens <= 16 else 8, tokens, EXPERTS, device="cuda", dtype=x.dtype)
        times = {name: microseconds(experts, x, routings) for name, experts in kinds.items()}
        plain = times.pop("bf16")
        used = sum(len(route(logits, TOP_K)[1].unique()) for logits in routings) / len(routings)
        share = used * EXPERT_WEIGHTS * 2 / bandwidth / (plain / 1e6)
        rate = tokens * TOP_K * EXPERT_WEIGHTS * 2 / plain / 1e6
        targets = (" (target 75%)", " (target 2x)") if tokens <= 16 else (f", {rate:.0f} TFLOP/s", "")
        print(f"\n{tokens} tokens, {used:.1f} experts read")
        print(f"  {'bf16':12}{plain:8.1f}  {share:.1%} of bandwidth{targets[0]}")
        for name, time in times.items():
            print(f"  {name:12}{time:8.1f}  {plain / time:.2f}x{targets[1] if 'w4a8' in name else ''}")


if __name__ == "__main__":
    main()
