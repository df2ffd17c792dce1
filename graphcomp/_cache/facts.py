"""The parts of a cache key that lie outside the model: versions, hardware and the user's passes.

None is a file's path or a weight's value, so a moved or fine-tuned model still hits.
"""

import functools
import hashlib
import importlib.metadata
import os
import platform
import sys
import types
from pathlib import Path
from typing import Any

import torch

from graphcomp._guards import describe
from graphcomp._guards.paths import named_values

MAX_DEPTH = 6


@functools.cache
def software() -> dict[str, str]:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "absent"
    return {
        "graphcomp": _own_source(),
        "python": sys.implementation.cache_tag,
        "torch": f"{torch.__version__} ({torch.version.git_version[:8]})",
        "triton": triton,
    }


@functools.cache
def hardware(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return {"device": f"{device}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"}
    # Inductor builds for the very processor that it runs on.
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.processor()]
    features = next((line for line in lines if line.startswith(("flags", "Features"))), lines[0])
    return {"device": f"{device}, {platform.machine()} {hashlib.sha256(features.encode()).hexdigest()[:8]}"}


def weights(module: torch.nn.Module) -> dict[str, str]:
    """Enough to tell most models apart, even before they have storage."""
    sizes = [weight.numel() for weight in module.parameters() if not torch.nn.parameter.is_lazy(weight)]
    return {"weights": f"{len(sizes)} of {sum(sizes)} elements"}


def fingerprint(value: Any, depth: int = MAX_DEPTH) -> str:
    """Describe a user's pass with all that it can reach: its closure, the globals it names, its attributes.

    Past what can be described, the text holds an address, so no other process will match it.
    """
    if depth == 0:
        return describe.describe(value)
    parts: list[Any] = []
    if function := describe.function_in(value):
        if function.__module__.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
            parts = [*named_values(function).values(), function.__defaults__, function.__kwdefaults__]
            parts = [part for part in parts if part is not function] + [getattr(value, "__self__", None)]
    elif isinstance(value, functools.partial):
        value, parts = "partial", [value.func, value.args, value.keywords]
    elif isinstance(value, dict | list | tuple):
        value, parts = type(value), list(value.items() if isinstance(value, dict) else value)
    elif hasattr(value, "__dict__") and not isinstance(value, type | types.ModuleType | torch.Tensor):
        if describe.BY_IDENTITY in describe.describe(value):
            methods = [member for base in type(value).__mro__ for member in vars(base).values()]
            value, parts = type(value), [vars(value), *filter(describe.function_in, methods)]
    elif isinstance(value, torch.Tensor):
        parts = [tensor_digest(value)]
    return f"{describe.describe(value)}[{', '.join(fingerprint(part, depth - 1) for part in parts)}]"


def tensor_digest(tensor: torch.Tensor) -> str:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return f"{describe.describe(tensor)}#{hashlib.sha256(data).hexdigest()[:16]}"


def _own_source() -> str:
    """A version that also tells one checkout from the next."""
    root = Path(__file__).parents[1]
    files = [Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names]
    hashed = hashlib.sha256()
    for file in sorted(file for file in files if file.suffix == ".py"):
        hashed.update(file.read_bytes())
    return hashed.hexdigest()[:16]
