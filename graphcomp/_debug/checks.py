"""Findings in a graph that did trace: ops that a CUDA graph cannot capture, or that padding would change."""

import re
from collections.abc import Iterator

import torch
from torch import fx

from graphcomp import _lines
from graphcomp._compile.shared_state import SharedState
from graphcomp._debug import sites
from graphcomp._debug.findings import HAZARD, PINNED
from graphcomp._debug.sites import Findings, Stack
from graphcomp._reason import Reason, unpaddable
from graphcomp._runtime.executable import Executable
from graphcomp._splitting import effects, padding
from graphcomp._splitting.build import Built
from graphcomp._tracing.shapes import Spec


def check(built: Built, shared: SharedState, findings: Findings) -> Executable:
    """Add the findings, and give the executable that the runtime would make of the program."""
    executable, options = Executable(built.program, built.program.input_count, shared.codegen), shared.options
    executable.bind([], has_moved=False)
    if options.mode == "none" or not options.capture_sizes:
        return executable

    for node, cause, fix in _host_tensors(built.graph.module):
        findings.add(HAZARD, _lines.stack_of(node), cause, fix)
    for module in built.modules:
        for node, reason in effects.capture_hazards(module, executable.device):
            findings.add_reason(reason, _lines.stack_of(node))
    if executable.uncapturable:
        findings.add_reason(executable.uncapturable, start_of(built.graph.module))
    if executable.unpaddable and options.padding == "auto":
        for reason, stack in [*_unpaddable(built), (executable.unpaddable, start_of(built.graph.module))]:
            findings.add_reason(reason, stack)
    return executable


def add_pin(findings: Findings, stack: Stack, tokens: int) -> None:
    findings.add(
        PINNED,
        stack,
        f"It needs the token count to be exactly {tokens}, so every other count is traced again.",
        "Use tensor ops on the whole batch: no Python loop over tokens, and no fixed size in their place.",
    )


def start_of(module: fx.GraphModule) -> Stack:
    stacks = (_lines.stack_of(node) for node in module.graph.nodes if node.op.startswith("call"))
    return next(filter(None, stacks), [])


def _unpaddable(built: Built) -> Iterator[tuple[Reason, Stack]]:
    expr = built.graph.symbols.expr
    for module in built.modules:
        for node, problem in padding.problems(module, expr):
            # An odd shape is the fault of the op that made it, and not of all that go on to use it.
            if all(Spec.of(tensor, expr).is_rows for tensor in effects.read_by(node)):
                yield unpaddable(f"`{effects.name_of(node)}` {problem}"), _lines.stack_of(node)


def _host_tensors(module: fx.GraphModule) -> Iterator[tuple[fx.Node, str, str]]:
    """Tensors that would be on the CPU even if the model were not. Dynamo's graph shows that with no GPU."""
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if not node.op.startswith("call") or not isinstance(value, torch.Tensor) or not value.is_cpu:
            continue
        site = _lines.of_node(node)
        # The name may also come from a setting that would say "cuda" elsewhere, so the source decides.
        names_cpu = site and re.search(r"""["']cpu["']""", sites.code_at(site))
        devices = [str(item) for item in (*node.args, node.kwargs.get("device"))]
        if node.target == "cpu" or (names_cpu and "cpu" in devices):
            yield (
                node,
                "It puts a tensor on the CPU, and a CUDA graph holds only the GPU's work.",
                "Keep the tensor on the model's device, and copy results after the call.",
            )
        elif value.dim() and _is_made_from_nothing(node) and node.kwargs.get("device") is None:
            yield (
                node,
                f"`{effects.name_of(node)}` has no device, so on a GPU it makes a CPU tensor in every call.",
                "Pass device=, such as an input's, or keep the tensor as a buffer.",
            )


def _is_made_from_nothing(node: fx.Node) -> bool:
    values = [source.meta.get("example_value") for source in node.all_input_nodes]
    is_torch = hasattr(torch, effects.name_of(node))
    return is_torch and not any(isinstance(value, torch.Tensor | tuple | list) for value in values)
