"""Run a planned call: replay its graph if it has one, and otherwise take the next step towards one.

The first call with a given key is rehearsed, the second is recorded, and later ones replay. Each has its
side effects exactly once.
"""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphcomp import _context
from graphcomp._errors import CaptureError
from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._runtime.aliases import OutputAlias
from graphcomp._runtime.capture import Capturer, Key
from graphcomp._runtime.counters import Counters
from graphcomp._runtime.eager_call import real_rows
from graphcomp._runtime.plan import CallPlan
from graphcomp._runtime.recordable import Hooks, Recordable, Recording
from graphcomp._runtime.staging import write_back
from graphcomp._torch import core
from graphcomp._tracing.shapes import Sizes

MAX_SHAPES = 32  # that get graphs although they are no bucket
MAX_REHEARSED = 1024
MAX_WASTED = 64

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


class Replayer:
    """Runs all the calls of one model. Its graphs share their buffers, so they take turns under a lock."""

    def __init__(self, options: Options, counters: Counters) -> None:
        self._options, self._counters = options, counters
        self._capturer = Capturer()
        self._lock = threading.Lock()
        self._streams: dict[int, tuple[int, torch.cuda.Stream]] = {}  # where each device's last replay ran
        self._targets = weakref.WeakSet[Recordable]()  # that have graphs of shapes that are no bucket

    def call(self, plan: CallPlan, tensors: Sequence[Tensor]) -> list[Tensor]:
        target, padded = plan.target, plan.padded
        if not plan.uses_graphs:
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
                self._capturer.staging.fill(recording.staging, plan, tensors)
            for hooks, count in recording.hooks:
                hooks.prepare(context, count)
            return self._replay(plan, recording, tensors)
        finally:
            self._lock.release()

    def warm_up(self, plan: CallPlan, tensors: Sequence[Tensor]) -> None:
        """Record a plan without running its split ops, and leave no trace of it in any tensor."""
        target, padded = plan.target, plan.padded
        target.compile(padded)
        if not plan.uses_graphs or target.uncapturable:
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
            hooks = self._capturer.rehearse(plan, tensors, key, dry=True).hooks
            if all(count == padded[0] for _, count in hooks):
                target.rehearsed[any_bucket] = hooks
            if not target.uncapturable:
                with contextlib.suppress(CaptureError):  # a real rehearsal may yet set up what it lacks
                    self._record(plan, tensors, key, hooks, dry=True)

    def _key(self, plan: CallPlan, tensors: Sequence[Tensor], context: Any) -> Key:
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

    def _first_calls(self, plan: CallPlan, tensors: Sequence[Tensor], key: Key) -> list[Tensor]:
        target, padded = plan.target, plan.padded
        if not self._has_room(target, padded):
            return target.run(tensors, plan.sizes)
        if target.wasted > MAX_WASTED:
            self._counters.fall_back(_WASTED)
            return target.run(tensors, plan.sizes)
        target.compile(padded)
        hooks = target.rehearsed.pop((padded, key), None)
        if hooks is None:
            hooks, buffers, results = self._capturer.rehearse(plan, tensors, key)
            target.rehearsed[padded, (*key[:2], target.reads.key(_context.current.get()))] = hooks
            if len(target.rehearsed) > MAX_REHEARSED:
                del target.rehearsed[next(iter(target.rehearsed))]
            outputs = _real(plan, results.tensors, results.dims)
            return _deliver(plan, tensors, buffers, outputs, results.aliases)
        try:
            recording = self._record(plan, tensors, key, hooks)
        except CaptureError as error:
            if self._options.strict:
                raise
            outputs = target.run(tensors, plan.sizes)  # if the fault is the call's own, this raises it
            target.failed[padded] = error.reason
            self._counters.fall_back(error.reason)
            return outputs
        if recording.pool is None:  # recording a tape has run the call
            outputs = _real(plan, recording.outputs, recording.dims)
            return _deliver(plan, tensors, recording.staging, outputs, recording.aliases)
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

    def _record(
        self, plan: CallPlan, tensors: Sequence[Tensor], key: Key, hooks: Hooks, dry: bool = False
    ) -> Recording:
        if shape := self._shape(plan.padded):  # only now, so that shapes which come once use up nothing
            plan.target.shapes.add(shape)
            self._targets.add(plan.target)
        recording = self._capturer.record(plan, tensors, key, hooks, dry)
        self._counters.graphs += not plan.target.uncapturable
        return recording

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
            return _deliver(plan, tensors, recording.staging, outputs, recording.aliases)
        if plan.writes:
            write_back(recording.staging, plan, tensors)
        return _with_views(plan, tensors, copies, recording.aliases) if recording.aliases else copies

    def _follow_stream(self, device: int, current: int) -> None:
        """The buffers are shared, so a call on another stream must wait for the one before."""
        last = self._streams.get(device)
        if last is None or last[0] != current:
            stream = torch.cuda.current_stream(device)
            if last is not None:
                stream.wait_stream(last[1])
                if (pool := self._capturer.pools.get(stream.device)) and pool.table is not None:
                    pool.table.record_stream(stream)  # if it were reused early, a copy could write anywhere
            self._streams[device] = (stream.cuda_stream, stream)


def _deliver(
    plan: CallPlan, tensors: Sequence[Tensor], buffers: list[Tensor], outputs: list[Tensor], views: Any
) -> list[Tensor]:
    if plan.writes:
        write_back(buffers, plan, tensors)
    outputs = list(map(Tensor.clone if plan.copies_outputs else Tensor.detach, outputs))
    return _with_views(plan, tensors, outputs, views) if views else outputs


def _with_views(
    plan: CallPlan, tensors: Sequence[Tensor], results: list[Tensor], views: list[OutputAlias]
) -> list[Tensor]:
    state = plan.target.state

    def base(alias: OutputAlias) -> Tensor:
        if not alias.is_input:
            return results[alias.base]
        return tensors[alias.base] if alias.base < len(tensors) else state[alias.base - len(tensors)]

    return [alias.of(base(alias), plan.sizes[0], plan.padded[0]) for alias in views]


def _real(plan: CallPlan, outputs: list[Tensor], dims: Sequence[int | None]) -> list[Tensor]:
    tokens, padded = plan.sizes[0], plan.padded[0]
    return [real_rows(output, dim, tokens, padded) for output, dim in zip(outputs, dims, strict=True)]
