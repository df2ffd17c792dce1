"""What a replayed call costs the host on a 32-layer model, and whether memory stays flat over many calls.

    python benchmarks/host.py

Calls follow each other as in a runner, in bursts too short to fill the device's queue, so none waits for it.
"""

import argparse
import gc
import itertools
import os
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphcomp
from graphcomp._cli.bench import measure
from graphcomp.custom_ops import Attention, Batch, KVCache, default_backend

LAYERS, WIDTH, HEAD, BLOCKS = 32, 128, 64, 8


@graphcomp.split_op("host::mix", mutates=["out"], capturable=True)
def mix(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """One launch, so that what is timed is the runtime and not an op's own bookkeeping."""
    torch.addcmul(q, k, v, out=out)


class Mix(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = torch.empty_like(q)
        mix(q, k, v, out)
        return out


class Layer(nn.Module):
    """As many modules and weights as a transformers Llama layer."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attention, self.activation = attention, nn.SiLU()
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(7)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.first(x)
        x = x + self.out(self.attention(self.q(normed), self.k(normed), self.v(normed)))
        normed = self.second(x)
        return x + self.down(self.activation(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    def __init__(self, paged: bool) -> None:
        super().__init__()
        self.register_buffer("tables", torch.randn(2, 1024, WIDTH))
        heads = WIDTH // HEAD
        self.layers = nn.ModuleList(
            Layer(Attention(i, heads, heads, HEAD) if paged else Mix()) for i in range(LAYERS)
        )

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        x = F.embedding(input_ids, self.tables[0]) + F.embedding(positions, self.tables[1])
        for layer in self.layers:
            x = layer(x)
        return x


class Clock:
    """Counts seconds, except those spent in the methods that it leaves out."""

    def __init__(self) -> None:
        self.left_out = 0.0

    def read(self) -> float:
        return time.perf_counter() - self.left_out

    def leave_out(self, owner: object, name: str) -> None:
        method = getattr(owner, name)

        def timed(*args: object) -> object:
            start = time.perf_counter()
            result = method(*args)
            self.left_out += time.perf_counter() - start
            return result

        setattr(owner, name, timed)


@torch.inference_mode()
def microseconds(
    model: Model,
    tokens: int,
    fields: dict[str, object],
    now: Callable[[], float] = time.perf_counter,
    new_blocks: bool = False,
) -> float:
    """The median time in the call itself. Each has a new batch, and tensors at other addresses."""
    times, kept, ids = [], deque(maxlen=4), torch.arange(tokens, device=model.tables.device)
    for step in range(1000):
        tables = [[(row + step * new_blocks) % BLOCKS] for row in range(tokens)]
        batch = Batch(tables, [step % 60] * tokens, [1] * tokens)
        inputs = ids.clone(), ids.clone()
        if step % 10 == 0:
            measure.synchronize(ids.device)
        with graphcomp.forward_context(batch=batch, **fields):
            start = now()
            output = model(*inputs)
            times.append(now() - start)
        kept.append((inputs, output))
    return 1e6 * statistics.median(times[50:])


def less_planning(model: Model, cache: KVCache) -> float:
    """Without the time that the backend takes to plan a batch and upload it, as it does in eager too."""
    backend, clock = default_backend(cache), Clock()
    clock.leave_out(backend, "graph_key")
    clock.leave_out(backend, "prepare_graph")
    return microseconds(model, 4, {"attention": backend}, clock.read)


def memory(device: torch.device) -> str:
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    reserved = torch.cuda.memory_reserved() if device.type == "cuda" else 0
    return f"host {resident / 2**20:.1f} MiB, device {reserved / 2**20:.1f} MiB"


@torch.inference_mode()
def soak(model: Model, device: torch.device, calls: int) -> None:
    ids, draw, start = (
        torch.zeros(1024, dtype=torch.int64, device=device),
        random.Random(0),
        time.perf_counter(),
    )
    positions = ids.clone()
    for tokens in [*range(1, 1025)] * 2:
        model(ids[:tokens], positions[:tokens])
    for call in range(calls + 1):
        if call % max(1, calls // 4) == 0:
            print(f"after {call:>7,} calls of 1 to 1,024 tokens: {memory(device)}")
        tokens = int(1024.99 ** draw.random())
        model(ids[:tokens], positions[:tokens])
    print(f"{graphcomp.stats(model).graphs} graphs, {time.perf_counter() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--soak", type=int, metavar="CALLS", help="watch memory in place of timing")
    calls = parser.parse_args().soak
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if calls:
        soak(graphcomp.compile(Model(paged=False).to(device, torch.bfloat16)), device, calls)
        return
    for paged in (False, True):
        model = Model(paged).to(device, torch.bfloat16)
        cache = KVCache(model, BLOCKS, dtype=torch.bfloat16, device=device) if paged else None
        fields = {"attention": default_backend(cache)} if cache else {}
        for mode, frozen in itertools.product(("full", "piecewise"), (False, True)):
            graphcomp.compile(model, mode=mode, frozen=frozen, dynamic={"input_ids": 0, "positions": 0})
            exact, padded = (microseconds(model, tokens, fields) for tokens in (4, 3))
            name = f"{'paged attention' if paged else 'one-launch op'}, {mode}{', frozen' * frozen}"
            print(f"{name:38} {exact:7.1f} us at a bucket's size, {padded:7.1f} us padded")
            if cache and mode == "full":
                afresh = microseconds(model, 4, fields, new_blocks=True)  # so that no plan is reused
                print(f"{'  with other blocks in each call':38} {afresh:7.1f} us")
                print(f"{'  less planning the batch':38} {less_planning(model, cache):7.1f} us")


if __name__ == "__main__":
    main()
