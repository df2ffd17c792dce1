"""Inductor, used as a code generator: it writes the source, and builds and loads nothing.

Importing this takes seconds, so it happens only when something must be compiled.
"""

import contextlib
import copy
import functools
import importlib
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import codecache, compile_fx, dependencies, graph, scheduler, select_algorithm
from torch._inductor.runtime import triton_heuristics

if not torch.cuda.is_available():
    # C++ kernels need this module, which on import tells the user that there is no GPU.
    _log = logging.getLogger("torch.utils.cpp_extension")
    _was_disabled, _log.disabled = _log.disabled, True
    importlib.import_module("torch.utils.cpp_extension")
    _log.disabled = _was_disabled

_SETTINGS = {
    "fx_graph_cache": False,  # ours holds the result
    "fx_graph_remote_cache": False,
    "compile_threads": 1,  # or it starts a pool of processes, which would have nothing to do
    "graph_partition": False,
    "benchmark_harness": False,
    "autotune_local_cache": False,
    # Timing candidates is slow, and makes the last bits of a result differ from one start to the next.
    "triton.autotune_pointwise": False,
    "triton.autotune_at_compile_time": False,
    "shape_padding": False,
    # Its patterns take seconds to set up, and are mostly for attention, which is not in a piece.
    "pattern_matcher": False,
    "use_pre_grad_passes": False,  # they would see one opaque call
    "use_joint_graph_passes": False,  # their constant folding also returns inputs where the code made a copy
    "fallback_random": True,  # Inductor's own generator needs those passes
    "cpp.dynamic_threads": True,  # so that the code does not depend on the thread count
}


class _Written(BaseException):
    """Carries the source out of Inductor, past its own error handling, before it builds anything."""


def generate(
    function: Callable[[list[Any]], Sequence[Any]], examples: Sequence[Any], outputs: int, fake_mode: Any
) -> tuple[str, dict[str, Any]]:
    """The source of a module with `call(args)`, and the constants that it names."""
    # AOTAutograd traces the function in any case, so it gets a graph of one node.
    calling = fx.Graph()
    results = calling.call_function(function, ([calling.placeholder(f"x{i}") for i in range(len(examples))],))
    calling.output(tuple(calling.call_function(operator.getitem, (results, i)) for i in range(outputs)))
    module = fx.GraphModule({}, calling)

    def write(lowering: Any) -> Any:
        # AOTAutograd's wrappers are left out, which is right only while they would have nothing to do.
        if (len(lowering.graph_input_names), len(lowering.graph_outputs)) != (len(examples), outputs):
            raise NotImplementedError("the graph has effects that need AOTAutograd at run time")
        raise _Written(lowering.codegen()[0].value, dict(lowering.constants))

    original = graph.GraphLowering.compile_to_module
    graph.GraphLowering.compile_to_module = write  # type: ignore[method-assign, assignment]
    try:
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # advice to turn on TF32
            torch._guards.tracing(torch._guards.TracingContext(fake_mode)),
            torch._functorch.config.patch(enable_autograd_cache=False),
            torch._inductor.config.patch(_SETTINGS),
            _keeping_writes_in_order(),
            torch._subclasses.fake_tensor.unset_fake_temporarily(),
        ):
            compile_fx.compile_fx(module, list(examples))
    except _Written as written:
        return written.args  # type: ignore[return-value]
    finally:
        graph.GraphLowering.compile_to_module = original  # type: ignore[method-assign]
    raise NotImplementedError("Inductor found nothing to compile")


@contextlib.contextmanager
def _keeping_writes_in_order() -> Iterator[None]:
    """When torch 2.11 reshapes a CPU loop to fuse it, it forgets what the loop must run after.

    A write to an input can then pass a kernel that reads the old values. Torch 2.14 no longer needs this.
    """
    original = scheduler.SchedulerNode.recompute_size_and_body

    def recompute(node: Any, *args: Any, **kwargs: Any) -> None:
        orders = [read for read in node.read_writes.reads if not isinstance(read, dependencies.MemoryDep)]
        original(node, *args, **kwargs)
        read_writes = functools.reduce(dependencies.ReadWrites.with_read, orders, node.read_writes)
        node.set_read_writes(read_writes.rename(node.mutation_renames))

    scheduler.SchedulerNode.recompute_size_and_body = recompute  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        scheduler.SchedulerNode.recompute_size_and_body = original  # type: ignore[method-assign]


@dataclass(frozen=True)
class TritonKernel:
    function: Any
    signature: dict[str, str]
    constants: dict[str, Any]
    attributes: Any
    options: dict[str, Any]
    capability: int
    device: int
    parameters: list[str]  # of a launch
    grid: list[str]  # Python statements over the parameters, then an expression for the grid


def triton_kernel(name: str, source: str) -> TritonKernel | None:
    """All that Triton needs to compile a generated kernel. None if only Inductor can launch it."""
    source = source.replace("triton_helpers.set_driver_to_gpu()", "")  # compiling needs no driver
    with torch._inductor.config.patch(_SETTINGS):
        tuner = getattr(codecache.PyCodeCache.load(source), name)
    meta = tuner.inductor_meta
    if (
        tuner.device_props.type != "cuda"
        or tuner.custom_kernel
        or tuner.triton_meta.get("launch_cooperative_grid")
    ):
        return None
    config = copy.deepcopy(tuner.configs[0])
    compile_meta = tuner._create_compile_meta(config)
    grid = triton_heuristics.GridExpr.from_meta(meta, {**config.kwargs, "num_warps": config.num_warps})
    parameters = [name for name in tuner.fn.arg_names if name not in config.kwargs]
    return TritonKernel(
        function=tuner.fn,
        signature=compile_meta["signature"],
        constants=compile_meta["constants"],
        attributes=compile_meta["configs"][0],
        options=tuner._create_compile_options(config, compile_meta),
        capability=compile_meta["cc"],
        device=tuner.device_props.index,
        parameters=[*parameters, *meta.get("extra_launcher_args", ())],
        grid=[*grid.prefix, f"{grid.x_grid}, {grid.y_grid}, {grid.z_grid}"],
    )


def cpu_kernel(argument_types: list[str], source: str) -> bytes:
    """Build a generated C++ kernel into an extension module that has the function `kernel`."""
    function = codecache.CppPythonBindingsCodeCache.load_pybinding(argument_types, source)
    return Path(function.__self__.__file__).read_bytes()


def public_name(extern_kernel: str) -> str | None:
    """`mm` for Inductor's `extern_kernels.mm`, if that is just `torch.mm`."""
    function = getattr(select_algorithm.extern_kernels, extern_kernel, None)
    name = getattr(function, "__name__", "")
    return name if name and getattr(torch, name, None) is function else None
