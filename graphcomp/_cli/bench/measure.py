"""How speed is measured, for the `bench` commands and the scripts in benchmarks/."""

import json
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from graphcomp._errors import file_errors
from graphcomp.custom_ops._moe.experts import Experts
from graphcomp.models import Engine
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._loading.checkpoint import build, weight_bytes

# Raise this when a field of a result line changes its meaning. New fields need no new version.
FORMAT_VERSION = 1

# Continues fixed prompts by so many tokens, and returns once they are on the host.
Generate = Callable[[int], object]


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def random_prompts(vocab_size: int, count: int, length: int) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(vocab_size), k=length) for _ in range(count)]


def generator(engine: Engine, batch_size: int, input_len: int) -> Generate:
    prompts = random_prompts(engine._model.vocab_size, batch_size, input_len)
    return lambda tokens: engine.generate(prompts, max_new_tokens=tokens, ignore_eos=True)


def warm(generate: Generate, output_len: int) -> None:
    """Get past compiling and capturing, which take the first calls at each size."""
    for tokens in (output_len, min(output_len, 8), min(output_len, 8), 1):
        generate(tokens)


def time_generate(generate: Generate, output_len: int, runs: int) -> dict[str, float]:
    """Median seconds to the first token, and for each token after it."""
    first = statistics.median(seconds(generate, 1) for _ in range(runs))
    if output_len == 1:
        return {"first_token_latency": first}
    whole = statistics.median(seconds(generate, output_len) for _ in range(runs))
    return {"first_token_latency": first, "generate_step_latency": (whole - first) / (output_len - 1)}


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, at best, when summing a buffer far larger than any cache."""
    size = min(2**32, torch.cuda.mem_get_info(device)[0] // 2) if device.type == "cuda" else 2**29
    buffer = torch.ones(size // 4, dtype=torch.float32, device=device)
    passes = 4

    def read() -> None:
        for _ in range(passes):
            buffer.sum()
        synchronize(device)

    return passes * buffer.nbytes / min(seconds(read) for _ in range(4))


def step_bytes(
    config: ModelConfig, dtype: torch.dtype, batch_size: int, cached: int, kv_dtype: torch.dtype | None = None
) -> int:
    """What one decode step must read: the layers, the head, and each request's visible keys and values.

    Of the experts, it counts as many as the batch would choose on average if all were equally likely.
    """
    model = build(config)
    weights = weight_bytes(model.body.layers, dtype) + weight_bytes(model.head, dtype)
    if mixture := config.mixture:
        experts = sum(weight_bytes(each, dtype) for each in model.modules() if isinstance(each, Experts))
        weights -= round(experts * (1 - mixture.top_k / mixture.experts) ** batch_size)
    visible = sum(min(cached, window or cached) for window in config.windows)
    return weights + batch_size * visible * config.kv_bytes(kv_dtype or dtype) // config.layers


def machine(device: torch.device) -> dict[str, str]:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {"device": name, "torch": str(torch.__version__)}


def append(path: Path, *rows: Mapping[str, object]) -> None:
    """Add result lines to a file. With none, this checks that it can be written."""
    with file_errors(f"write results to {path}"), path.open("a", encoding="utf-8") as file:
        # Many editors save a file with no newline at its end. A pipe or a terminal cannot be read back.
        if rows and path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n"):
            file.write("\n")
        file.writelines(json.dumps({"version": FORMAT_VERSION, **row}) + "\n" for row in rows)
