"""Record a run as CUDA graphs, with eager split ops between them.

A graph remembers addresses, not values. Capturing runs nothing, so a capture that fails has no effects.
A recording owns none of the memory that it works in: that belongs to the pool, where every recording of a
model uses the same bytes in turn.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graphcomp import _clock
from graphcomp._codegen.driver import beside_any_capture
from graphcomp._runtime import copy_nodes
from graphcomp._runtime.copy_nodes import CopyNodes
from graphcomp._runtime.eager_call import EagerCall, OpSite
from graphcomp._splitting.code import Function
from graphcomp._torch import core

_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = {}
_capturing = threading.Lock()  # torch's random state follows one capture at a time
_dropped: list[torch.cuda.CUDAGraph] = []


class _Graph:
    """A step of a replay. Freeing a graph ends its thread's capture, if any, so then it is put off."""

    def __init__(self) -> None:
        self.cuda = torch.cuda.CUDAGraph(keep_graph=True)  # for its nodes
        self.executable = ctypes.c_void_p()
        weakref.finalize(self, _drop, self.cuda).atexit = False

    def replay(self, tokens: int) -> None:
        self.cuda.replay()


def _drop(graph: torch.cuda.CUDAGraph) -> None:
    _dropped.append(graph)
    if not torch.cuda.is_current_stream_capturing():
        # The collector runs in any thread, even one that compiles for a capture, and in several at once.
        with beside_any_capture(), contextlib.suppress(IndexError):
            while True:
                _dropped.pop().reset()


class GraphPool:
    """The memory of one model's graphs, and the stream on which they are captured."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # cuBLAS keeps a workspace for each stream, for good. Models that may replay at once need their own.
        idle = _idle_streams.setdefault(device, [])
        self.stream = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self.stream)
        self.handle = torch.cuda.graph_pool_handle()
        self.first: _Graph | None = None  # a pool cannot be used again once all its graphs are gone
        self._threads: set[int] = set()
        self.table = copy_nodes.new_address_table(device) if copy_nodes.runs_on(device) else None

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Work on the capture stream, in turn with the caller's.

        Starting a capture resets the random state on the device, which replays before and after it read.
        """
        caller = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            caller.wait_stream(self.stream)

    def ready_thread(self) -> None:
        """cuBLAS sets itself up for each thread and stream on first use, which a capture would not allow."""
        if threading.get_ident() not in self._threads:
            self._threads.add(threading.get_ident())
            square = torch.ones(16, 16, dtype=torch.float16, device=self.device)
            torch.addmm(square[0], square @ square, square)


class CudaRecorder:
    executes = False  # whether recording a call also runs it

    def __init__(self, pool: GraphPool, staging: Sequence[Tensor]) -> None:
        self.nodes = None if pool.table is None else CopyNodes(pool.table)
        self.pool, self._staging = pool, staging
        self._steps: list[Callable[[int], Any]] = []
        self._graph: _Graph | None = None
        self._is_idle = True

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Collecting someone's old graph or event in the middle of a capture would end it.
        with _capturing, _clock.without_collection(), self.pool.on_stream():
            self.pool.ready_thread()
            self._begin()
            try:
                yield
                self._end()
            except BaseException:
                self._abandon()
                raise

    def launch(self, function: Function, args: list[Any], run: Function) -> Any:
        """Record `function(args)`. `run` stands for it in this run."""
        self._is_idle = False
        return run(args)

    def eager(self, site: OpSite, leaves: list[Any], run: Callable[[], list[Tensor]]) -> list[Tensor]:
        """End the graph before a split op that is not captured, and begin the next after it."""
        outputs = [layout.empty() for layout in site.results]
        self._end()
        bind = functools.partial(EagerCall(site).bind, self._unowned(leaves), self._unowned(outputs))
        bound_for = functools.lru_cache(1)(bind)  # most replays have the token count of the one before
        self._steps.append(lambda tokens: bound_for(tokens)())
        self._begin()
        return outputs

    def copy_in_graph(
        self, tensors: Sequence[Tensor], dims: Sequence[int | None], padded: int, is_inward: bool
    ) -> bool:
        """Record a copy into, or out of, each tensor. False if the caller must copy them itself."""
        pairs, graph = list(zip(tensors, dims, strict=True)), self._graph
        if not (graph and self.nodes and self.nodes.add(pairs, padded, graph.executable, is_inward)):
            return False
        self._is_idle = False
        return True

    def finish(self, outputs: Sequence[Tensor]) -> tuple[list[Callable[[int], Any]], list[Tensor]]:
        """The steps of a replay, which take its real token count, and where they leave the outputs."""
        return self._steps, self._unowned(outputs)

    def _begin(self) -> None:
        self._graph, self._is_idle = _Graph(), True
        # The random state's buffers are made here, and must stay writable outside inference mode.
        with torch.inference_mode(False):
            self._graph.cuda.capture_begin(self.pool.handle, capture_error_mode="thread_local")

    def _end(self) -> None:
        if (graph := self._graph) is None:
            return
        if self._is_idle:
            torch.zeros(1, device=self.pool.device)  # torch warns of an empty graph
        graph.cuda.capture_end()
        self._graph, self.pool.first = None, self.pool.first or graph
        if not self._is_idle:
            graph.cuda.instantiate()
            graph.executable.value = graph.cuda.raw_cuda_graph_exec()
            self._steps.append(graph.replay)

    def _abandon(self) -> None:
        """Leave the stream, the allocator and the random state as they were before the capture."""
        if self._graph is None:
            return
        with contextlib.suppress(RuntimeError):  # CUDA refuses all work in a capture that it has given up
            torch.zeros(1, device=self.pool.device)
        try:
            self._graph.cuda.capture_end()
            self.pool.first = self.pool.first or self._graph
        except RuntimeError:
            core.leave_pool(self.pool.device.index, self.pool.handle)
            self.pool.handle, self.pool.first = torch.cuda.graph_pool_handle(), None
            self._begin()  # only a capture that ends well tells the random state that none is under way
            self._end()

    def _unowned(self, values: Sequence[Any]) -> list[Any]:
        """The same memory, held weakly. Holding it would make the pool grow with buckets and layers."""
        return unowned(values, self.pool.device.type, keeps=(self.pool, self.pool.first, self._staging))


def unowned(values: Sequence[Any], device_type: str, keeps: object) -> list[Any]:
    """Tensors that shared a storage still do, since that is how an op's call tells which are tied."""
    storages: dict[int, Any] = {}

    def weakly(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.device.type != device_type or not value.numel():
            return value
        if (memory := core.storage_id(value)) not in storages:
            original = value.untyped_storage()
            storages[memory] = core.unowned_storage(original.data_ptr(), value.device, original.nbytes())
            storages[memory].keeps = keeps  # a caller's view may outlive the recording
        tensor = value.new_empty(0).set_(
            storages[memory], value.storage_offset(), value.shape, value.stride()
        )
        return core.with_signs_of(value, tensor)

    with torch.inference_mode(False):
        return list(map(weakly, values))
