"""Decide, once for each shape of call, which bucket it is padded to and which of its tensors are copied."""

import bisect
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._runtime import copy_nodes
from graphcomp._runtime.recordable import Recordable
from graphcomp._tracing.shapes import Layout, Sizes

MAX_PLANS = 4096
# A larger tensor that does not grow with the tokens, such as a KV cache, is never copied.
MAX_STAGED_BYTES = 1 << 20


class Staged(NamedTuple):
    """An input that is copied into a fixed buffer before each replay."""

    index: int  # type: ignore[assignment]  # among the call's tensors
    layout: Layout  # at the padded size
    dim: int | None  # that counts tokens
    is_written: bool


@dataclass
class CallPlan:
    target: Recordable
    sizes: Sizes
    padded: Sizes
    uses_graphs: bool = False
    staged: list[Staged] = field(default_factory=list)
    bound: list[int] = field(default_factory=list)  # tensors that a graph reads in place
    static: list[int] = field(default_factory=list)  # those of them that outlive a call, such as weights
    fallback: Reason | None = None  # why this is slower than it might be
    writes: bool = False  # to any input
    gpu: int | None = None
    copies_outputs: bool = True
    fits: Callable[..., bool] | None = None  # a quick test that other tensors have the planned layouts


class PlanCache(dict[Hashable, CallPlan]):
    """Plans by whatever tells a caller's calls apart. It is a dict, so that a hit runs no Python."""

    def add(self, key: Hashable, plan: CallPlan) -> CallPlan:
        if len(self) >= MAX_PLANS:
            self.clear()
        self[key] = plan
        return plan


def parameters_among(tensors: Sequence[Tensor]) -> list[int]:
    return [index for index, tensor in enumerate(tensors) if isinstance(tensor, nn.Parameter)]


def make_plan(options: Options, target: Recordable, sizes: Sizes, static: Collection[int]) -> CallPlan:
    """`static` are the inputs that will be the same tensors in the next call, such as weights."""
    plan = CallPlan(target, sizes, sizes, copies_outputs=options.copy_outputs)
    if not options.uses_graphs(target.device) or sizes[0] > options.capture_sizes[-1]:
        return plan
    plan.uses_graphs, plan.writes = True, target.writes
    plan.gpu = target.device.index if target.device.type == "cuda" else None
    plan.padded, plan.fallback = _pad(options, target, sizes)
    if options.mode == "full" and (op := target.eager_op):
        plan.fallback = Reason(Kind.PIECEWISE, f"{op.name} is not capturable", "Pass mode='auto'.")

    copy_nodes.compile_ahead(target.device)
    for index, (layout, dim, is_used, is_written) in enumerate(target.inputs(plan.padded)):
        is_small = layout.span * layout.dtype.itemsize <= MAX_STAGED_BYTES
        is_state = is_written or not is_small or index in static or index in target.exposed
        if is_used and (layout.overlaps or (dim is None and is_state)):
            plan.bound.append(index)
        elif is_used:
            plan.staged.append(Staged(index, layout, dim, is_written))
    plan.static = [index for index in plan.bound if index in static]
    return plan


def _pad(options: Options, target: Recordable, sizes: Sizes) -> tuple[Sizes, Reason | None]:
    """The sizes that the graph is to have, and why they are no bucket, if that deserves a warning."""
    padded = (options.capture_sizes[bisect.bisect_left(options.capture_sizes, sizes[0])], *sizes[1:])
    if options.padding == "never" or target.is_for_one_token(sizes):
        return sizes, None
    if target.unpaddable and options.padding == "auto":
        return sizes, target.unpaddable
    if padded == sizes:
        return sizes, None
    if not target.allows(padded):  # quietly, if the bucket is past the end of a table or past a branch
        return sizes, target.why_untied(sizes, padded[0])
    if any(item.token_dim is not None and item.layout.overlaps for item in target.inputs(padded)):
        cause = "an argument's rows share memory, as after `expand`, and cannot be padded"
        return sizes, Reason(Kind.NO_BUCKET, cause, "Make it contiguous, or pass padding='never'.")
    return padded, None
