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
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphcomp import _clock, _context
from graphcomp._errors import CaptureError, GraphcompError
from graphcomp._options import Options
from graphcomp._runtime import ferry
from graphcomp._runtime.counters import Counters
from graphcomp._runtime.eager_call import real_rows
from graphcomp._runtime.job import Job, Recording
from graphcomp._runtime.recorder import CudaRecorder, Pool, Recorder
from graphcomp._runtime.run import Run
from graphcomp._runtime.staging import Staged, Staging
from graphcomp._runtime.tape import TapeRecorder
from graphcomp._torch import core
from graphcomp._tracing import lines
from graphcomp._tracing.shapes import Sizes

MAX_EXACT_SIZES = 32  # shapes that get graphs although they are no bucket
MAX_GRAPHS_A_SIZE = 16
MAX_REHEARSED = 1024
MAX_WASTED = 64
# A larger tensor that does not grow with the tokens, such as a KV cache, is never copied.
MAX_STAGED_BYTES = 1 << 20


@dataclass
class Plan:
    """How calls of one shape are run."""

    job: Job
    sizes: Sizes
    padded: Sizes | None = None  # None to run without graphs
    staged: list[Staged] = field(default_factory=list)
    bound: list[int] = field(default_factory=list)  # tensors that a graph reads in place
    fallback: str | None = None  # why this is slower than it might be
    writes: bool = False  # to any input
    gpu: int | None = None
    graphs: dict[Hashable, Recording] = field(default_factory=dict)  # the job's, for this size


class Replayer:
    """The graphs of one model share its memory pool, its staging buffers, and a lock that guards both."""

    def __init__(self, options: Options, counters: Counters) -> None:
        self._options, self._counters = options, counters
        self._staging = Staging()
        self._pools: dict[torch.device, Pool] = {}
        self._lock = threading.Lock()
        self._streams: dict[int, tuple[int, torch.cuda.Stream]] = {}  # where each device's last replay ran
        self._exact: set[tuple[int, Sizes]] = set()

    def uses_graphs(self, device: torch.device) -> bool:
        mode = self._options.mode
        return (
            bool(self._options.capture_sizes) and mode != "none" and (mode != "auto" or device.type == "cuda")
        )

    def plan(self, job: Job, sizes: Sizes, lasting: Collection[int]) -> Plan:
        """`lasting` are the inputs that will be the same tensors in the next call, such as weights."""
        options, buckets = self._options, self._options.capture_sizes
        if not self.uses_graphs(job.device) or sizes[0] > buckets[-1]:
            return Plan(job, sizes)
        fallback, padded = None, (buckets[bisect.bisect_left(buckets, sizes[0])], *sizes[1:])
        is_unproved = job.unpaddable and options.padding == "auto"
        if is_unproved and not job.is_for_one_token(sizes):
            fallback = (
                f"{job.unpaddable}, so padding could change the result, and each token count needs its "
                "own graph. Move that into a split op or out of the compiled code, or pass padding='never'."
            )
        if (
            is_unproved
            or options.padding == "never"
            or not job.allows(padded)
            or any(item.token_dim is not None and item.layout.overlaps for item in job.inputs(padded))
        ):
            padded = sizes
        if options.mode == "full" and job.eager_op:
            fallback = (
                f"{job.eager_op.name} is not capturable, so the graphs are piecewise. Pass mode='auto'."
            )

        gpu = job.device.index if job.device.type == "cuda" else None
        ferry.compile_ahead(job.device)
        graphs = job.graphs.setdefault(padded, {})
        plan = Plan(job, sizes, padded, fallback=fallback, writes=job.writes, gpu=gpu, graphs=graphs)
        for index, (layout, dim, is_used, is_written) in enumerate(job.inputs(padded)):
            is_small = layout.span * layout.dtype.itemsize <= MAX_STAGED_BYTES
            is_state = is_written or not is_small or index in lasting or index in job.exposed
            if is_used and (layout.overlaps or (dim is None and is_state)):
                plan.bound.append(index)
            elif is_used:
                plan.staged.append(Staged(index, layout, dim, is_written))
        return plan

    def call(self, plan: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
        job, padded = plan.job, plan.padded
        if padded is None:
            return job.run(tensors, plan.sizes)
        if problem := job.uncapturable or (job.failed and job.failed.get(padded)):
            self._counters.fall_back(f"It runs without CUDA graphs. {problem}")
            return job.run(tensors, plan.sizes)
        if plan.fallback:
            self._counters.fall_back(plan.fallback)
        if plan.writes:
            staged = {item.index for item in plan.staged}
            if any(not staged.isdisjoint(group) for group in job.shared_writes(tensors)):
                return job.run(tensors, plan.sizes)  # copies would not see each other's changes
        # Someone else's capture records the kernels itself. Another thread's call has the buffers.
        gpu = plan.gpu
        stream = 0 if gpu is None else core.raw_stream(gpu)  # the default stream, 0, cannot be captured
        if (stream and torch.cuda.is_current_stream_capturing()) or not self._lock.acquire(False):
            return job.run(tensors, plan.sizes)
        try:
            if gpu is not None:
                self._follow_stream(gpu, stream)
            context = _context.current.get()
            key = self._key(plan, tensors, context)
            recording = plan.graphs.get(key)
            if recording is None or not recording.is_sound:
                return self._first_calls(plan, tensors, key)
            if not recording.inward:
                self._staging.fill(recording.staging, plan.staged, tensors, plan.sizes[0], padded[0])
            for hooks, count in recording.hooks:
                hooks.prepare(context, count)
            return self._replay(plan, recording, tensors)
        finally:
            self._lock.release()

    def warm_up(self, plan: Plan, tensors: Sequence[Tensor]) -> None:
        """Record a plan without running its split ops, and leave no trace of it in any tensor."""
        job, padded = plan.job, plan.padded
        job.compile(padded or plan.sizes)
        if padded is None or job.uncapturable or not self._has_room(plan):
            return
        with self._lock, torch.random.fork_rng([] if plan.gpu is None else [plan.gpu]):
            if plan.gpu is not None:
                self._follow_stream(plan.gpu, core.raw_stream(plan.gpu))
            key = self._key(plan, tensors, _context.current.get())
            if key in plan.graphs:
                return
            # As a rule one rehearsal sets up all that any size needs, and tells how to prepare the ops.
            if (known := job.rehearsed.get(("warm-up", key[0]))) is not None:
                with contextlib.suppress(CaptureError):
                    self._record(plan, tensors, key, [(hooks, padded[0]) for hooks, _ in known], dry=True)
                    return
            run, _, _ = self._rehearse(plan, tensors, key, dry=True)
            hooks = _hooks_of(run, key)
            if all(count == padded[0] for _, count in hooks):
                job.rehearsed["warm-up", key[0]] = hooks
            if not job.uncapturable:
                with contextlib.suppress(CaptureError):  # a real rehearsal may yet set up what it lacks
                    self._record(plan, tensors, key, hooks, dry=True)

    def _key(self, plan: Plan, tensors: Sequence[Tensor], context: Any) -> tuple[Any, ...]:
        """What picks a graph, besides its size. The first item is None if the split ops run eagerly."""
        job = plan.job
        keys: tuple[Hashable, ...] | None = None
        if job.eager_op is None and self._options.mode != "piecewise":
            keys = ()
            for hooks in job.hooks:
                if (key := hooks.key(context)) is None:
                    keys = None
                    break
                keys += (key,)
        addresses = plan.bound and tuple([tensors[index].data_ptr() for index in plan.bound])
        return keys, addresses or None, job.probes.key(context)

    def _first_calls(self, plan: Plan, tensors: Sequence[Tensor], key: tuple[Any, ...]) -> list[Tensor]:
        job, padded = plan.job, plan.padded or plan.sizes
        if not self._has_room(plan):
            return job.run(tensors, plan.sizes)
        if job.wasted > MAX_WASTED:
            self._counters.fall_back(
                "Its graphs are replaced before they pay off, because a large argument, an op's key, or "
                "what a captured op reads from the forward context keeps changing. Use fixed buffers."
            )
            return job.run(tensors, plan.sizes)
        job.compile(padded)
        hooks = job.rehearsed.pop((padded, key), None)
        if hooks is None:
            run, buffers, outputs = self._rehearse(plan, tensors, key)
            job.rehearsed[padded, (*key[:2], job.probes.key(_context.current.get()))] = _hooks_of(run, key)
            if len(job.rehearsed) > MAX_REHEARSED:
                del job.rehearsed[next(iter(job.rehearsed))]
            return self._deliver(plan, tensors, buffers, _real(plan, outputs, job.output_dims(outputs, run)))
        try:
            recording, has_run = self._record(plan, tensors, key, hooks)
        except CaptureError as error:
            if self._options.strict:
                raise
            outputs = job.run(tensors, plan.sizes)  # if the fault is the call's own, this raises it
            job.failed[padded] = str(error)
            self._counters.fall_back(f"It runs without CUDA graphs. {error}")
            return outputs
        if has_run:
            return self._deliver(
                plan, tensors, recording.staging, _real(plan, recording.outputs, recording.dims)
            )
        return self._replay(plan, recording, tensors)

    def _has_room(self, plan: Plan) -> bool:
        padded = plan.padded or plan.sizes
        if len(padded) == 1 and padded[0] in self._options.capture_sizes:
            return True
        # A bucket with a size of its own beside it counts once for all buckets.
        shape = (id(plan.job), padded if padded[0] not in self._options.capture_sizes else (0, *padded[1:]))
        if len(self._exact) < MAX_EXACT_SIZES:
            self._exact.add(shape)
        return shape in self._exact

    def _stage(self, plan: Plan, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The filled buffers, and the call's tensors with the buffers in their places."""
        buffers, inputs = self._staging.buffers(plan.staged), list(tensors)
        self._staging.fill(buffers, plan.staged, tensors, plan.sizes[0], (plan.padded or plan.sizes)[0])
        for buffer, item in zip(buffers, plan.staged, strict=True):
            inputs[item.index] = buffer
        return buffers, inputs

    def _rehearse(
        self, plan: Plan, tensors: Sequence[Tensor], key: tuple[Any, ...], dry: bool = False
    ) -> tuple[Run, list[Tensor], list[Tensor]]:
        job, padded = plan.job, plan.padded or plan.sizes
        buffers, inputs = self._stage(plan, tensors)
        with Run(
            job.device, plan.sizes[0], padded[0], job.probes, captures_ops=key[0] is not None, dry=dry
        ) as run:
            outputs = job.run(inputs, padded, run)
        job.uncapturable = job.uncapturable or run.obstacle
        for buffer, (index, _, dim, is_written) in zip(buffers, plan.staged, strict=True):
            if index in job.exposed and not is_written:
                copy = real_rows(buffer, dim, plan.sizes[0], padded[0])
                if not torch.allclose(copy, tensors[index], rtol=0, atol=0, equal_nan=True):
                    raise GraphcompError(
                        "A split op changed a tensor of the forward context that compiled code then reads. "
                        "Pass the tensor to the op, and name it in `mutates`."
                    )
        return run, buffers, outputs

    def _record(
        self, plan: Plan, tensors: Sequence[Tensor], key: tuple[Any, ...], hooks: list[Any], dry: bool = False
    ) -> tuple[Recording, bool]:
        job, padded, context = plan.job, plan.padded or plan.sizes, _context.current.get()
        buffers, inputs = self._stage(plan, tensors)
        for capturable, count in hooks:
            capturable.prepare(context, count)
        recorder = self._recorder(job.device, buffers)
        run = Run(
            job.device,
            plan.sizes[0],
            padded[0],
            job.probes,
            captures_ops=key[0] is not None,
            recorder=recorder,
            dry=dry,
        )
        try:
            with _clock.phase("capture"), run, recorder.recording():
                staged_dims = [item.dim for item in plan.staged]
                inward = recorder.carry(buffers, staged_dims, padded[0], is_inward=True)
                outputs = job.run(inputs, padded, run)
                dims, copies = job.output_dims(outputs, run), self._options.copy_outputs
                outward = copies and recorder.carry(outputs, dims, padded[0], is_inward=False)
        except Exception as error:
            if recorder.executes or isinstance(error, CaptureError):
                raise
            raise _capture_error(error) from error
        sources, ferries = [item.index for item in plan.staged if inward], recorder.ferries
        recording = Recording(*recorder.finish(outputs), dims, buffers, hooks, ferries, sources, outward)
        del outputs
        job.uncapturable = job.uncapturable or run.obstacle
        if not run.obstacle:
            if not recorder.executes:
                _watch_memory(recording, run, [*tensors, *job.probes.values(context)])
            self._keep(job, padded, (*key[:2], job.probes.key(context)), recording)
        return recording, recorder.executes

    def _recorder(self, device: torch.device, staging: list[Tensor]) -> Recorder:
        if device.type != "cuda":
            return TapeRecorder()
        if device not in self._pools:
            self._pools[device] = Pool(device)
        return CudaRecorder(self._pools[device], staging)

    def _keep(self, job: Job, padded: Sizes, key: Hashable, recording: Recording) -> None:
        graphs = job.graphs.setdefault(padded, {})
        stale = [old for old in graphs if not graphs[old].is_sound]
        for old in (
            stale
            or list(graphs)[: len(graphs) + 1 - MAX_GRAPHS_A_SIZE if len(graphs) >= MAX_GRAPHS_A_SIZE else 0]
        ):
            job.wasted += graphs.pop(old).replays < 2
        graphs[key] = recording
        self._counters.graphs += 1

    def _replay(self, plan: Plan, recording: Recording, tensors: Sequence[Tensor]) -> list[Tensor]:
        tokens = plan.sizes[0]
        if (outputs := recording.real_outputs.get(tokens)) is None:
            outputs = recording.real_outputs[tokens] = _real(plan, recording.outputs, recording.dims)
        copies: list[Tensor] = []
        if ferries := recording.ferries:
            addresses = [tensors[index].data_ptr() for index in recording.inward]
            if recording.outward:
                copies = ferries.empty_like(outputs, tokens)
                addresses += [copy.data_ptr() for copy in copies]
            ferries.aim(tokens, addresses)
        for step in recording.steps:
            step(tokens)
        recording.replays += 1
        self._counters.replays += 1
        if not copies:
            return self._deliver(plan, tensors, recording.staging, outputs)
        if plan.writes:
            self._write_back(plan, tensors, recording.staging)
        return copies

    def _write_back(self, plan: Plan, tensors: Sequence[Tensor], buffers: list[Tensor]) -> None:
        self._staging.write_back(buffers, plan.staged, tensors, plan.sizes[0], (plan.padded or plan.sizes)[0])

    def _deliver(
        self, plan: Plan, tensors: Sequence[Tensor], buffers: list[Tensor], outputs: list[Tensor]
    ) -> list[Tensor]:
        if plan.writes:
            self._write_back(plan, tensors, buffers)
        if self._options.copy_outputs:
            return list(map(Tensor.clone, outputs))
        # A view of a staging buffer could not be fed back in.
        return [
            output.clone() if index in plan.job.borrowed else output.detach()
            for index, output in enumerate(outputs)
        ]

    def _follow_stream(self, device: int, current: int) -> None:
        """The buffers are shared, so a call on another stream must wait for the one before."""
        last = self._streams.get(device)
        if last is None or last[0] != current:
            stream = torch.cuda.current_stream(device)
            if last is not None:
                stream.wait_stream(last[1])
                if (pool := self._pools.get(stream.device)) and pool.board is not None:
                    pool.board.record_stream(stream)  # if it were reused early, a ferry would write anywhere
            self._streams[device] = (stream.cuda_stream, stream)


def _real(plan: Plan, outputs: list[Tensor], dims: Sequence[int | None]) -> list[Tensor]:
    tokens, padded = plan.sizes[0], (plan.padded or plan.sizes)[0]
    return [real_rows(output, dim, tokens, padded) for output, dim in zip(outputs, dims, strict=True)]


def _hooks_of(run: Run, key: tuple[Any, ...]) -> list[Any]:
    captured = run.ops if key[0] is not None else {}
    return list(
        {
            id(op.capturable): (op.capturable, n) for op, n in captured.items() if op.capturable is not True
        }.values()
    )


def _watch_memory(recording: Recording, run: Run, keyed: list[Any]) -> None:
    """Drop the graph when memory that it reads is freed, unless its address is part of the key anyway."""
    addresses = {value.untyped_storage().data_ptr() for value in keyed if isinstance(value, Tensor)}
    storages = {id(storage): storage for storage in (ref() for ref in run.touched) if storage is not None}
    spoil: Callable[..., None] = functools.partial(_spoil, weakref.ref(recording))
    recording.watched = [weakref.ref(s, spoil) for s in storages.values() if s.data_ptr() not in addresses]


def _spoil(recording: weakref.ref[Recording], _: object) -> None:
    if (alive := recording()) is not None:
        alive.is_sound = False


def _capture_error(error: Exception) -> CaptureError:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, torch.OutOfMemoryError):
        problem = "Capturing ran out of memory. Free some, or pass smaller capture_sizes."
    else:
        first_line = str(error).strip().partition("\n")[0]
        problem = (
            f"Capturing failed with {type(error).__name__}: {first_line}. "
            "Run that in a split op that is not capturable."
        )
    return CaptureError(lines.of_stack(frames) + problem)
