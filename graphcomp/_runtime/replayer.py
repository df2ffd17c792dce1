"""Choose a bucket for each call, and rehearse, record or replay it there.

The first call with a given key is a rehearsal: it runs padded but uncaptured, which lets kernels set
themselves up. The second is recorded, and later ones replay. Each has its side effects exactly once.
"""

import bisect
import contextlib
import functools
import threading
import traceback
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphcomp import _clock, _context, _lines
from graphcomp._errors import CaptureError, GraphcompError, brief
from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._runtime import aliases, copy_nodes
from graphcomp._runtime.aliases import OutputAlias
from graphcomp._runtime.counters import Counters
from graphcomp._runtime.eager_call import real_rows
from graphcomp._runtime.recordable import Recordable, Recording
from graphcomp._runtime.recorder import CudaRecorder, GraphPool, Recorder
from graphcomp._runtime.run import Run
from graphcomp._runtime.staging import Staged, Staging
from graphcomp._runtime.tape import TapeRecorder
from graphcomp._torch import core
from graphcomp._tracing.shapes import Sizes

MAX_SHAPES = 32  # that get graphs although they are no bucket
MAX_GRAPHS_A_SIZE = 16
MAX_REHEARSED = 1024
MAX_WASTED = 64
# A larger tensor that does not grow with the tokens, such as a KV cache, is never copied.
MAX_STAGED_BYTES = 1 << 20

_WASTED = Reason(
    Kind.NO_GRAPHS,
    "its graphs are replaced before they pay off: a large argument, an op's key, or what a captured op reads "
    "from the forward context keeps changing",
    "Use fixed buffers.",
)
_TOO_MANY_SHAPES = Reason(
    Kind.NO_GRAPHS,
    f"this shape is new, and it already has graphs for {MAX_SHAPES} shapes that are no bucket",
    "Pad your inputs to fewer shapes, such as to lengths that are multiples of 32.",
)


@dataclass
class CallPlan:
    """How calls of one shape are run."""

    target: Recordable
    sizes: Sizes
    padded: Sizes | None = None  # None to run without graphs
    staged: list[Staged] = field(default_factory=list)
    bound: list[int] = field(default_factory=list)  # tensors that a graph reads in place
    static: list[int] = field(default_factory=list)  # those of them that outlive a call, such as weights
    fallback: Reason | None = None  # why this is slower than it might be
    writes: bool = False  # to any input
    gpu: int | None = None
    copies_outputs: bool = True


class Replayer:
    """The graphs of one model share its memory pool, its staging buffers, and a lock that guards both."""

    def __init__(self, options: Options, counters: Counters) -> None:
        self._options, self._counters = options, counters
        self._staging = Staging()
        self._pools = weakref.WeakValueDictionary[torch.device, GraphPool]()  # their recordings hold them
        self._lock = threading.Lock()
        self._streams: dict[int, tuple[int, torch.cuda.Stream]] = {}  # where each device's last replay ran
        self._targets = weakref.WeakSet[Recordable]()  # that have graphs of shapes that are no bucket

    def plan(self, target: Recordable, sizes: Sizes, static: Collection[int]) -> CallPlan:
        """`static` are the inputs that will be the same tensors in the next call, such as weights."""
        options = self._options
        if not options.uses_graphs(target.device) or sizes[0] > options.capture_sizes[-1]:
            return CallPlan(target, sizes)
        padded, fallback = self._pad(target, sizes)
        if options.mode == "full" and target.eager_op:
            fallback = Reason(
                Kind.PIECEWISE, f"{target.eager_op.name} is not capturable", "Pass mode='auto'."
            )

        gpu = target.device.index if target.device.type == "cuda" else None
        copy_nodes.compile_ahead(target.device)
        plan = CallPlan(target, sizes, padded, fallback=fallback, writes=target.writes, gpu=gpu)
        plan.copies_outputs = options.copy_outputs
        for index, (layout, dim, is_used, is_written) in enumerate(target.inputs(padded)):
            is_small = layout.span * layout.dtype.itemsize <= MAX_STAGED_BYTES
            is_state = is_written or not is_small or index in static or index in target.exposed
            if is_used and (layout.overlaps or (dim is None and is_state)):
                plan.bound.append(index)
            elif is_used:
                plan.staged.append(Staged(index, layout, dim, is_written))
        plan.static = [index for index in plan.bound if index in static]
        return plan

    def _pad(self, target: Recordable, sizes: Sizes) -> tuple[Sizes, Reason | None]:
        """The sizes that the graph is to have, and why they are no bucket, if that deserves a warning."""
        padding, buckets = self._options.padding, self._options.capture_sizes
        padded = (buckets[bisect.bisect_left(buckets, sizes[0])], *sizes[1:])
        if padding == "never" or target.is_for_one_token(sizes):
            return sizes, None
        if target.unpaddable and padding == "auto":
            return sizes, target.unpaddable
        if padded == sizes:
            return sizes, None
        if not target.allows(padded):  # quietly, if the bucket is past the end of a table or past a branch
            return sizes, target.why_untied(sizes, padded[0])
        if any(item.token_dim is not None and item.layout.overlaps for item in target.inputs(padded)):
            cause = "an argument's rows share memory, as after `expand`, and cannot be padded"
            return sizes, Reason(Kind.NO_BUCKET, cause, "Make it contiguous, or pass padding='never'.")
        return padded, None

    def call(self, plan: CallPlan, tensors: Sequence[Tensor]) -> list[Tensor]:
        target, padded = plan.target, plan.padded
        if padded is None:
            return target.run(tensors, plan.sizes)
        if problem := target.uncapturable or (target.failed and target.failed.get(padded)):
            self._counters.fall_back(problem)
            return target.run(tensors, plan.sizes)
        if plan.fallback:
            self._counters.fall_back(plan.fallback)
        if plan.writes:
            staged = {item.index for item in plan.staged}
            if any(not staged.isdisjoint(group) for group in target.shared_writes(tensors)):
                return target.run(tensors, plan.sizes)  # copies would not see each other's changes
        # Someone else's capture records the kernels itself. Another thread's call has the buffers.
        gpu = plan.gpu
        stream = 0 if gpu is None else core.raw_stream(gpu)  # the default stream, 0, cannot be captured
        if (stream and torch.cuda.is_current_stream_capturing()) or not self._lock.acquire(False):
            return target.run(tensors, plan.sizes)
        try:
            if gpu is not None:
                self._follow_stream(gpu, stream)
            context = _context.current.get()
            key = self._key(plan, tensors, context)
            graphs = target.graphs.get(padded)
            if graphs is None or (recording := graphs.get(key)) is None:
                return self._first_calls(plan, tensors, key)
            if not recording.inward:
                self._staging.fill(recording.staging, plan.staged, tensors, plan.sizes[0], padded[0])
            for hooks, count in recording.hooks:
                hooks.prepare(context, count)
            return self._replay(plan, recording, tensors)
        finally:
            self._lock.release()

    def warm_up(self, plan: CallPlan, tensors: Sequence[Tensor]) -> None:
        """Record a plan without running its split ops, and leave no trace of it in any tensor."""
        target, padded = plan.target, plan.padded
        target.compile(padded or plan.sizes)
        if padded is None or target.uncapturable:
            return
        with self._lock, torch.random.fork_rng([] if plan.gpu is None else [plan.gpu]):
            if plan.gpu is not None:
                self._follow_stream(plan.gpu, core.raw_stream(plan.gpu))
            key = self._key(plan, tensors, _context.current.get())
            if key in target.graphs.get(padded, ()) or not self._has_room(target, padded):
                return
            # As a rule one rehearsal sets up all that any size needs, and tells how to prepare the ops.
            any_bucket = ("warm-up", padded[1:], key[0])
            if (known := target.rehearsed.get(any_bucket)) is not None:
                with contextlib.suppress(CaptureError):
                    self._record(plan, tensors, key, [(hooks, padded[0]) for hooks, _ in known], dry=True)
                    return
            run, _, _ = self._rehearse(plan, tensors, key, dry=True)
            hooks = _hooks_of(run, key)
            if all(count == padded[0] for _, count in hooks):
                target.rehearsed[any_bucket] = hooks
            if not target.uncapturable:
                with contextlib.suppress(CaptureError):  # a real rehearsal may yet set up what it lacks
                    self._record(plan, tensors, key, hooks, dry=True)

    def _key(self, plan: CallPlan, tensors: Sequence[Tensor], context: Any) -> tuple[Any, ...]:
        """What picks a graph, besides its size. The first item is None if the split ops run eagerly."""
        target = plan.target
        keys: tuple[Hashable, ...] | None = None
        if target.eager_op is None and self._options.mode != "piecewise":
            keys = ()
            for hooks in target.hooks:
                if (key := hooks.key(context)) is None:
                    keys = None
                    break
                keys += (key,)
        addresses = plan.bound and tuple([tensors[index].data_ptr() for index in plan.bound])
        return keys, addresses or None, target.reads.key(context)

    def _first_calls(self, plan: CallPlan, tensors: Sequence[Tensor], key: tuple[Any, ...]) -> list[Tensor]:
        target, padded = plan.target, plan.padded or plan.sizes
        if not self._has_room(target, padded):
            return target.run(tensors, plan.sizes)
        if target.wasted > MAX_WASTED:
            self._counters.fall_back(_WASTED)
            return target.run(tensors, plan.sizes)
        target.compile(padded)
        hooks = target.rehearsed.pop((padded, key), None)
        if hooks is None:
            run, buffers, results = self._rehearse(plan, tensors, key)
            target.rehearsed[padded, (*key[:2], target.reads.key(_context.current.get()))] = _hooks_of(
                run, key
            )
            if len(target.rehearsed) > MAX_REHEARSED:
                del target.rehearsed[next(iter(target.rehearsed))]
            outputs = _real(plan, results.tensors, results.dims)
            return self._deliver(plan, tensors, buffers, outputs, results.aliases)
        try:
            recording, has_run = self._record(plan, tensors, key, hooks)
        except CaptureError as error:
            if self._options.strict:
                raise
            outputs = target.run(tensors, plan.sizes)  # if the fault is the call's own, this raises it
            target.failed[padded] = error.reason
            self._counters.fall_back(error.reason)
            return outputs
        if has_run:
            outputs = _real(plan, recording.outputs, recording.dims)
            return self._deliver(plan, tensors, recording.staging, outputs, recording.aliases)
        return self._replay(plan, recording, tensors)

    def _shape(self, padded: Sizes) -> Sizes | None:
        """What a graph of these sizes counts as, towards the limit on shapes. None for a plain bucket."""
        if padded[0] not in self._options.capture_sizes:
            return padded
        # A bucket with a size of its own beside it counts once for all buckets.
        return (0, *padded[1:]) if len(padded) > 1 else None

    def _has_room(self, target: Recordable, padded: Sizes) -> bool:
        shape = self._shape(padded)
        if shape is None or shape in target.shapes:
            return True
        for other in self._targets:
            if not other.failed and not any(other.graphs.values()):  # as after its model was deleted
                other.graphs, other.shapes = {}, set()
        if sum(len(other.shapes) for other in self._targets) < MAX_SHAPES:
            return True
        self._counters.fall_back(_TOO_MANY_SHAPES)
        return False

    def _stage(self, plan: CallPlan, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The filled buffers, and the call's tensors with the buffers in their places."""
        buffers, inputs = self._staging.buffers(plan.staged), list(tensors)
        self._staging.fill(buffers, plan.staged, tensors, plan.sizes[0], (plan.padded or plan.sizes)[0])
        for buffer, item in zip(buffers, plan.staged, strict=True):
            inputs[item.index] = buffer
        return buffers, inputs

    def _rehearse(
        self, plan: CallPlan, tensors: Sequence[Tensor], key: tuple[Any, ...], dry: bool = False
    ) -> tuple[Run, list[Tensor], aliases.GraphResults]:
        target, padded = plan.target, plan.padded or plan.sizes
        buffers, inputs = self._stage(plan, tensors)
        with Run(
            target.device, plan.sizes[0], padded[0], target.reads, captures_ops=key[0] is not None, dry=dry
        ) as run:
            results = _run(plan, inputs, run)
        target.uncapturable = target.uncapturable or run.obstacle
        for buffer, (index, _, dim, is_written) in zip(buffers, plan.staged, strict=True):
            if index in target.exposed and not is_written:
                copy = real_rows(buffer, dim, plan.sizes[0], padded[0])
                if not torch.allclose(copy, tensors[index], rtol=0, atol=0, equal_nan=True):
                    raise GraphcompError(
                        "A split op changed a tensor of the forward context that compiled code then reads. "
                        "Pass the tensor to the op, and name it in `mutates`."
                    )
        return run, buffers, results

    def _record(
        self,
        plan: CallPlan,
        tensors: Sequence[Tensor],
        key: tuple[Any, ...],
        hooks: list[Any],
        dry: bool = False,
    ) -> tuple[Recording, bool]:
        target, padded, context = plan.target, plan.padded or plan.sizes, _context.current.get()
        buffers, inputs = self._stage(plan, tensors)
        if shape := self._shape(padded):  # only now, so that shapes which come once use up nothing
            target.shapes.add(shape)
            self._targets.add(target)
        for capturable, count in hooks:
            capturable.prepare(context, count)
        recorder = self._recorder(target.device, buffers, [tensors[index] for index in plan.bound])
        run = Run(
            target.device,
            plan.sizes[0],
            padded[0],
            target.reads,
            captures_ops=key[0] is not None,
            recorder=recorder,
            dry=dry,
        )
        try:
            with _clock.phase("capture"), run, recorder.recording():
                staged_dims = [item.dim for item in plan.staged]
                inward = recorder.copy_in_graph(buffers, staged_dims, padded[0], is_inward=True)
                outputs, dims, views = _run(plan, inputs, run)
                outward = plan.copies_outputs and recorder.copy_in_graph(
                    outputs, dims, padded[0], is_inward=False
                )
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
            self._keep(target, padded, (*key[:2], target.reads.key(context)), recording, needed)
        return recording, recorder.executes

    def _recorder(self, device: torch.device, staging: list[Tensor], bound: list[Tensor]) -> Recorder:
        if device.type != "cuda":
            return TapeRecorder(bound)
        if (pool := self._pools.get(device)) is None:
            pool = self._pools[device] = GraphPool(device)
        return CudaRecorder(pool, staging)

    def _keep(
        self,
        target: Recordable,
        padded: Sizes,
        key: Hashable,
        recording: Recording,
        needed: list[torch.UntypedStorage],
    ) -> None:
        """Keep a recording for as long as all the `needed` memory lives."""
        graphs = target.graphs.setdefault(padded, {})
        for oldest in list(graphs)[: 1 - MAX_GRAPHS_A_SIZE]:
            target.drop_graph(padded, oldest)
        drop = functools.partial(_drop_graph, weakref.ref(target), padded, key)
        recording.references = [weakref.ref(storage, drop) for storage in needed]
        graphs[key] = recording
        self._counters.graphs += 1

    def _replay(self, plan: CallPlan, recording: Recording, tensors: Sequence[Tensor]) -> list[Tensor]:
        tokens = plan.sizes[0]
        if (outputs := recording.real_outputs.get(tokens)) is None:
            outputs = recording.real_outputs[tokens] = _real(plan, recording.outputs, recording.dims)
        copies: list[Tensor] = []
        if nodes := recording.nodes:
            addresses = [tensors[index].data_ptr() for index in recording.inward]
            if recording.outward:
                copies = nodes.empty_like(outputs, tokens)
                addresses += [copy.data_ptr() for copy in copies]
            nodes.set_addresses(tokens, addresses)
        for step in recording.steps:
            step(tokens)
        recording.replays += 1
        self._counters.replays += 1
        if not copies:
            return self._deliver(plan, tensors, recording.staging, outputs, recording.aliases)
        if plan.writes:
            self._write_back(plan, tensors, recording.staging)
        return _with_views(plan, tensors, copies, recording.aliases) if recording.aliases else copies

    def _write_back(self, plan: CallPlan, tensors: Sequence[Tensor], buffers: list[Tensor]) -> None:
        self._staging.write_back(buffers, plan.staged, tensors, plan.sizes[0], (plan.padded or plan.sizes)[0])

    def _deliver(
        self,
        plan: CallPlan,
        tensors: Sequence[Tensor],
        buffers: list[Tensor],
        outputs: list[Tensor],
        views: list[OutputAlias] | None,
    ) -> list[Tensor]:
        if plan.writes:
            self._write_back(plan, tensors, buffers)
        outputs = list(map(Tensor.clone if plan.copies_outputs else Tensor.detach, outputs))
        return _with_views(plan, tensors, outputs, views) if views else outputs

    def _follow_stream(self, device: int, current: int) -> None:
        """The buffers are shared, so a call on another stream must wait for the one before."""
        last = self._streams.get(device)
        if last is None or last[0] != current:
            stream = torch.cuda.current_stream(device)
            if last is not None:
                stream.wait_stream(last[1])
                if (pool := self._pools.get(stream.device)) and pool.table is not None:
                    pool.table.record_stream(
                        stream
                    )  # if it were reused early, a copy node would write anywhere
            self._streams[device] = (stream.cuda_stream, stream)


def _run(plan: CallPlan, inputs: list[Tensor], run: Run) -> aliases.GraphResults:
    target, staged = plan.target, [item.index for item in plan.staged]
    outputs = target.run(inputs, plan.padded or plan.sizes, run)
    bases = {index: inputs[index] for index in (*staged, *plan.bound)}
    bases.update(enumerate(target.state, len(inputs)))
    return aliases.separate(outputs, target.output_dims(outputs, run), bases, staged, run)


def _with_views(
    plan: CallPlan, tensors: Sequence[Tensor], results: list[Tensor], views: list[OutputAlias]
) -> list[Tensor]:
    def base(alias: OutputAlias) -> Tensor:
        if not alias.is_input:
            return results[alias.base]
        return (
            tensors[alias.base] if alias.base < len(tensors) else plan.target.state[alias.base - len(tensors)]
        )

    return [alias.of(base(alias), plan.sizes[0], (plan.padded or plan.sizes)[0]) for alias in views]


def _real(plan: CallPlan, outputs: list[Tensor], dims: Sequence[int | None]) -> list[Tensor]:
    tokens, padded = plan.sizes[0], (plan.padded or plan.sizes)[0]
    return [real_rows(output, dim, tokens, padded) for output, dim in zip(outputs, dims, strict=True)]


def _hooks_of(run: Run, key: tuple[Any, ...]) -> list[Any]:
    captured = run.ops if key[0] is not None else {}
    return list(
        {
            id(op.capturable): (op.capturable, n) for op, n in captured.items() if op.capturable is not True
        }.values()
    )


def _unkeyed(run: Run, keyed: list[Any]) -> list[torch.UntypedStorage]:
    """The older memory that a run's ops read, apart from that whose address is part of the key."""
    addresses = {value.untyped_storage().data_ptr() for value in keyed if isinstance(value, Tensor)}
    storages = {id(storage): storage for storage in (ref() for ref in run.touched) if storage is not None}
    return [storage for storage in storages.values() if storage.data_ptr() not in addresses]


def _drop_graph(target: weakref.ref[Recordable], padded: Sizes, key: Hashable, _: object) -> None:
    if (alive := target()) is not None:
        alive.drop_graph(padded, key)


def _capture_error(error: Exception) -> CaptureError:
    place = _lines.of_stack(traceback.extract_tb(error.__traceback__))
    if isinstance(error, torch.OutOfMemoryError):
        cause, fix = "capturing ran out of memory", "Free some, or pass smaller capture_sizes."
    else:
        cause, fix = f"capturing failed with {brief(error)}", "Run that in a split op that is not capturable."
    return CaptureError(Reason(Kind.NO_GRAPHS, cause, fix, place))
