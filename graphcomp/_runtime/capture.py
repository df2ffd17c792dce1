"""Make the graph for a plan: rehearse the call once, then record it.

A rehearsal runs padded but uncaptured. It lets kernels set themselves up, which a capture would not allow,
and shows which split ops the call meets and what they read.
"""

import traceback
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphcomp import _clock, _context, _lines
from graphcomp._errors import CaptureError, GraphcompError, brief
from graphcomp._reason import Kind, Reason
from graphcomp._runtime import aliases
from graphcomp._runtime.eager_call import real_rows
from graphcomp._runtime.plan import CallPlan
from graphcomp._runtime.recordable import Hooks, Recordable, Recording
from graphcomp._runtime.recorder import CudaRecorder, GraphPool
from graphcomp._runtime.run import Recorder, Run
from graphcomp._runtime.staging import Staging
from graphcomp._runtime.tape import TapeRecorder
from graphcomp._tracing.shapes import Sizes

MAX_GRAPHS_A_SIZE = 16

# What picks a graph, besides its size: the split ops' keys (None if they run between graphs), the addresses
# of the tensors that it reads in place, and the values that it baked in.
Key = tuple[Any, Any, Any]


class Rehearsal(NamedTuple):
    hooks: Hooks
    buffers: list[Tensor]
    results: aliases.GraphResults


class Capturer:
    """Owns the staging buffers and the memory pools that all of one model's graphs share."""

    def __init__(self) -> None:
        self.staging = Staging()
        self.pools = weakref.WeakValueDictionary[torch.device, GraphPool]()  # their recordings hold them

    def rehearse(self, plan: CallPlan, tensors: Sequence[Tensor], key: Key, dry: bool = False) -> Rehearsal:
        target, (buffers, inputs) = plan.target, self.staging.stage(plan, tensors)
        with _new_run(plan, key, None, dry) as run:
            results = _run(plan, inputs, run)
        target.uncapturable = target.uncapturable or run.obstacle
        for buffer, (index, _, dim, is_written) in zip(buffers, plan.staged, strict=True):
            if index in target.exposed and not is_written:
                copy = real_rows(buffer, dim, plan.sizes[0], plan.padded[0])
                if not torch.allclose(copy, tensors[index], rtol=0, atol=0, equal_nan=True):
                    raise GraphcompError(
                        "A split op changed a tensor of the forward context that compiled code then reads. "
                        "Pass the tensor to the op, and name it in `mutates`."
                    )
        captured = [(op.capturable, count) for op, count in run.ops.items() if key[0] is not None]
        hooks: Any = {id(each): (each, count) for each, count in captured if each is not True}
        return Rehearsal(list(hooks.values()), buffers, results)

    def record(
        self, plan: CallPlan, tensors: Sequence[Tensor], key: Key, hooks: Hooks, dry: bool = False
    ) -> Recording:
        """Record the call, and keep the recording if it can be replayed. On a GPU, none of the call runs."""
        target, padded, context = plan.target, plan.padded[0], _context.current.get()
        buffers, inputs = self.staging.stage(plan, tensors)
        for capturable, count in hooks:
            capturable.prepare(context, count)
        recorder = self._recorder(target.device, buffers, [tensors[index] for index in plan.bound])
        try:
            with _clock.phase("capture"), _new_run(plan, key, recorder, dry) as run, recorder.recording():
                inward = recorder.copy_in_graph(buffers, [item.dim for item in plan.staged], padded, True)
                outputs, dims, views = _run(plan, inputs, run)
                outward = plan.copies_outputs and recorder.copy_in_graph(outputs, dims, padded, False)
        except Exception as error:
            if recorder.executes or isinstance(error, CaptureError):
                raise
            raise _capture_error(error) from error
        sources, nodes = [item.index for item in plan.staged if inward], recorder.nodes
        recording = Recording(
            *recorder.finish(outputs), dims, views, buffers, hooks, nodes, sources, outward, recorder.pool
        )
        del outputs
        target.uncapturable = target.uncapturable or run.obstacle
        if not run.obstacle:
            # Memory that is read at a fixed address must not be freed under the graph. And once a model's
            # weights are, nothing will ask for its graphs again.
            needed = [] if recorder.executes else _unkeyed(run, [*tensors, *target.reads.values(context)])
            needed += [tensors[index].untyped_storage() for index in plan.static]
            _keep(target, plan.padded, (*key[:2], target.reads.key(context)), recording, needed)
        return recording

    def _recorder(self, device: torch.device, staging: list[Tensor], bound: list[Tensor]) -> Recorder:
        if device.type != "cuda":
            return TapeRecorder(bound)
        if (pool := self.pools.get(device)) is None:
            pool = self.pools[device] = GraphPool(device)
        return CudaRecorder(pool, staging)


def _new_run(plan: CallPlan, key: Key, recorder: Recorder | None, dry: bool) -> Run:
    target, tokens, padded = plan.target, plan.sizes[0], plan.padded[0]
    return Run(target.device, tokens, padded, target.reads, key[0] is not None, recorder, dry)


def _run(plan: CallPlan, inputs: list[Tensor], run: Run) -> aliases.GraphResults:
    target, staged = plan.target, [item.index for item in plan.staged]
    outputs = target.run(inputs, plan.padded, run)
    bases = {index: inputs[index] for index in (*staged, *plan.bound)}
    bases.update(enumerate(target.state, len(inputs)))
    return aliases.separate(outputs, target.output_dims(outputs, run), bases, staged, run)


def _keep(target: Recordable, padded: Sizes, key: Key, recording: Recording, needed: list[Any]) -> None:
    """Keep a recording for as long as all the `needed` storages live."""
    graphs = target.graphs.setdefault(padded, {})
    for oldest in list(graphs)[: 1 - MAX_GRAPHS_A_SIZE]:
        target.drop_graph(padded, oldest)
    owner = weakref.ref(target)

    def drop(_: object) -> None:
        if (alive := owner()) is not None:
            alive.drop_graph(padded, key)

    recording.references = [weakref.ref(storage, drop) for storage in needed]
    graphs[key] = recording


def _unkeyed(run: Run, keyed: list[Any]) -> list[torch.UntypedStorage]:
    """The older memory that a run's ops read, apart from that whose address is part of the key."""
    addresses = {value.untyped_storage().data_ptr() for value in keyed if isinstance(value, Tensor)}
    storages = {id(storage): storage for storage in (ref() for ref in run.touched) if storage is not None}
    return [storage for storage in storages.values() if storage.data_ptr() not in addresses]


def _capture_error(error: Exception) -> CaptureError:
    place = _lines.of_stack(traceback.extract_tb(error.__traceback__))
    if isinstance(error, torch.OutOfMemoryError):
        cause, fix = "capturing ran out of memory", "Free some, or pass smaller capture_sizes."
    else:
        cause, fix = f"capturing failed with {brief(error)}", "Run that in a split op that is not capturable."
    return CaptureError(Reason(Kind.NO_GRAPHS, cause, fix, place))
