"""Follow one execution at a padded size, either to rehearse it or to record it.

A traced program hands its pieces and split ops to the `Run`. Untraced code reaches it op by op, through a
dispatch mode. So one mechanism makes full graphs, piecewise graphs, graphs without tracing, and one graph
around several compiled callables.
"""

import contextlib
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphcomp import _context, _lines, _split_op, _tree
from graphcomp._errors import CaptureError
from graphcomp._reason import Kind, Place, Reason
from graphcomp._runtime.captured_reads import CapturedReads, TrackedContext
from graphcomp._runtime.eager_call import EagerCall, OpSite, checked_results
from graphcomp._runtime.recorder import CudaRecorder
from graphcomp._runtime.tape import TapeRecorder
from graphcomp._split_op import SplitOp
from graphcomp._splitting.code import Function
from graphcomp._splitting.effects import tensors_of
from graphcomp._torch import core
from graphcomp._tracing.shapes import Layout

Recorder = CudaRecorder | TapeRecorder


class _Active(threading.local):
    run: "Run | None" = None


active = _Active()

_READS_ON_HOST = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__dlpack__)


class Run:
    def __init__(
        self,
        device: torch.device,
        tokens: int,
        padded: int,
        reads: CapturedReads,
        captures_ops: bool = False,
        recorder: Recorder | None = None,
        dry: bool = False,
    ) -> None:
        """A `dry` run skips the split ops, and undoes what the rest writes."""
        self.device, self.tokens, self.padded = device, tokens, padded
        self.ops: dict[SplitOp, int] = {}  # each with the token count that it was given
        self.checks: dict[Any, Callable[[], bool]] = {}  # of the compiled callables that it spans
        self.spanned: dict[Any, tuple[int, ...]] = {}  # their executables, each with its sizes
        self.written: set[int] = set()
        self.touched: list[weakref.ref[torch.UntypedStorage]] = []
        self.obstacle: Reason | None = None
        self._reads, self._captures_ops, self._recorder, self._dry = reads, captures_ops, recorder, dry
        self._executes = recorder is None or recorder.executes
        self._context = _context.current.get()
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._prepared: set[int] = set()
        self._tracked: list[Any] = [self._context]
        self._untraced: tuple[Collection[str], int] = ((), 0)

    def __enter__(self) -> "Run":
        self._outer, active.run = active.run, self
        return self

    def __exit__(self, *exception: object) -> None:
        active.run = self._outer
        for tensor, value in reversed(self._saved):
            tensor.copy_(value)
        self._reads.learn(self._context)

    def launch(self, function: Function, args: list[Any], launches: bool = True) -> Any:
        """Run, or record, code that needs no Python at replay."""
        if self._recorder is None or not (launches or self._executes):
            return function(args)
        return self._recorder.launch(function, args, function)

    def tracking_context(self, function: Function) -> Function:
        """For a piece with other libraries' ops: a graph bakes in what they read of the context."""

        def call(args: list[Any]) -> Any:
            if active.run is not self:  # a tape is replaying
                return function(args)
            with self._inside_op(self._track(())):
                return function(args)

        return call

    def will_write(self, tensor: Tensor) -> None:
        self.written.add(core.storage_id(tensor))
        if self._dry and self._executes:
            self._saved.append((tensor, tensor.clone()))

    def split(self, site: OpSite, leaves: list[Any]) -> list[Tensor]:
        rows = site.op.token_rows(*_tree.unflatten(site.arguments, iter(leaves)))
        self.ops.setdefault(site.op, site.tokens if rows is None else rows)
        self.written.update(core.storage_id(leaves[index]) for index in site.written)
        if _context.current.get() not in self._tracked:
            self.refuse(
                f"{site.op.name} runs in a forward context opened inside the callable", "Open it outside."
            )
        if self._captures_ops:
            return self._captured(site, leaves)

        def run() -> list[Tensor]:
            outputs = self._blank(site, leaves)
            if not self._dry:
                tokens = self.tokens if site.tokens == self.padded else site.tokens
                with self._inside_op(self._context):
                    EagerCall(site).bind(leaves, outputs, tokens)()
            return outputs

        if site.tokens != self.padded and (site.dims or site.counts):
            if self.tokens != self.padded:
                cause = f"{site.op.name} gets {site.tokens} tokens in a call padded to {self.padded}"
                raise CaptureError(Reason(Kind.NO_GRAPHS, cause, "Pass padding='never'."))
            site = OpSite(
                site.op, site.arguments, site.results, site.tokens, result_dims=[None] * len(site.results)
            )
        return self._recorder.eager(site, leaves, run) if self._recorder else run()

    def refuse(self, cause: str, fix: str, place: Place | None = None) -> None:
        """Note why this callable cannot be replayed. A capture has run nothing, so it stops here."""
        obstacle = Reason(Kind.NO_GRAPHS, cause, fix, place)
        self.obstacle = self.obstacle or obstacle
        if not self._executes:
            raise CaptureError(obstacle)

    def _captured(self, site: OpSite, leaves: list[Any]) -> list[Tensor]:
        hooks = site.op.capturable
        # A recording is prepared for ahead, since a capture cannot hold the copies that this makes.
        if not isinstance(hooks, bool) and self._recorder is None and id(hooks) not in self._prepared:
            self._prepared.add(id(hooks))
            tracked = self._context and TrackedContext(self._context, self._reads.keyed.add)
            hooks.key(tracked)
            hooks.prepare(tracked, self.ops[site.op])
        self._reads.notice_globals(site.op)

        def call(values: list[Any]) -> list[Tensor]:
            return conformed(site.op, site.call(values), site.results)

        def run(values: list[Any]) -> list[Tensor]:
            if self._dry and self._executes:
                return self._blank(site, values)
            checking = contextlib.nullcontext() if self._executes else core.DispatchMode(self._checked_op)
            with self._inside_op(self._track(self._reads.keyed)), checking:
                return call(values)

        return self._recorder.launch(call, leaves, run) if self._recorder else run(leaves)

    def _blank(self, site: OpSite, leaves: list[Any]) -> list[Tensor]:
        if not self._dry:
            return [layout.empty() for layout in site.results]
        for index in site.dims.keys() & site.written:  # or what follows would compute on garbage
            self.will_write(leaves[index])
            leaves[index].zero_()
        return [layout.empty().zero_() for layout in site.results]

    def _track(self, keyed: Collection[str]) -> Any:
        if self._context is None:
            self._reads.notice_field(None, None)
            return None
        context = self._context
        tracked = TrackedContext(
            context, lambda name: self._reads.notice_field(context, name, is_keyed=name in keyed)
        )
        self._tracked.append(tracked)
        return tracked

    @contextlib.contextmanager
    def _inside_op(self, context: Any) -> Iterator[None]:
        """Inside a split op, where any call of compiled code is a run of its own."""
        active.run = None
        try:
            with _context.setting(_context.current, context):
                yield
        finally:
            active.run = self

    @contextlib.contextmanager
    def untraced(self, split_ops: Collection[str], token_dim: int) -> Iterator[None]:
        """Follow code that was never traced, op by op."""
        self._untraced = (split_ops, token_dim)
        tracking = _context.setting(_context.current, self._track(()))
        with tracking, _HostReads(self), core.DispatchMode(self._untraced_op):
            yield

    @contextlib.contextmanager
    def traced(self) -> Iterator[None]:
        """A compiled callable, called from untraced code, hands over its steps itself."""
        with core.without_dispatch_modes(), core.without_function_mode(_HostReads):
            yield

    def unobserved(self) -> contextlib.AbstractContextManager[Any]:
        """Stop tracking reads of the context, since tracing looks at more of it than a graph bakes in."""
        context = _context.current.get()
        return _context.setting(_context.current, self._context if context in self._tracked else context)

    def _untraced_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, leaves = _tree.flatten((args, kwargs), _tree.is_op_argument)
        if core.op_name(op) in _split_op.registered or core.op_name(op) in self._untraced[0]:
            return self._untraced_split(op, arguments, leaves)
        for tensor in core.written_arguments(op, args, kwargs):
            self.will_write(tensor)

        def call(values: list[Any]) -> Any:
            args, kwargs = _tree.unflatten(arguments, iter(values))
            return op(*args, **kwargs)

        def run(values: list[Any]) -> Any:
            return self._checked_op(op, args, kwargs)

        is_free = op.is_view or "empty" in core.op_name(op)
        if self._recorder is None or (is_free and not self._executes):
            return run(leaves)
        return self._recorder.launch(call, leaves, run)

    def _untraced_split(self, op: Any, arguments: _tree.Tree, leaves: list[Any]) -> Any:
        args, kwargs = _tree.unflatten(arguments, iter(leaves))
        self._touch(leaves)
        written = list(map(id, core.written_arguments(op, args, kwargs)))
        form, promised = _tree.flatten(on_meta(op, arguments, leaves))
        results = [Layout.of(item)._replace(device=self.device) for item in promised if item is not None]
        dims = {i: self.token_dim(leaf.shape) for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        split_op = _split_op.find(op)
        rows = split_op.token_rows(args, kwargs)
        if rows and rows != self.padded and rows % self.padded == 0:  # a flattened [batch, sequence]
            dims = {i: 0 if leaves[i].shape[:1] == (rows,) else None for i in dims}
        site = OpSite(
            split_op,
            arguments,
            results,
            self.padded,
            dims={index: dim for index, dim in dims.items() if dim is not None},
            written=[index for index, leaf in enumerate(leaves) if id(leaf) in written],
            result_dims=[self.token_dim(layout.shape) for layout in results],
        )
        outputs = iter(self.split(site, leaves))
        return _tree.unflatten(form, (item if item is None else next(outputs) for item in promised))

    def token_dim(self, shape: tuple[int, ...]) -> int | None:
        """A guess: the declared dimension if it has the padded size, else the first that has."""
        dims = [dim for dim, size in enumerate(shape) if size == self.padded]
        return self._untraced[1] if self._untraced[1] in dims else next(iter(dims), None)

    def _checked_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one op, unless it would break the capture. Refusing first lets CUDA end it cleanly."""
        tensors = self._touch((args, kwargs))
        devices = {tensor.device for tensor in tensors if tensor.dim() or "copy" in core.op_name(op)}
        devices |= {kwargs["device"]} if kwargs.get("device") and "copy" in core.op_name(op) else set()
        if _waits(op, tensors, kwargs) and (not tensors or tensors[0].device.type == self.device.type):
            self.refuse_here(f"`{op}` needs a tensor's values on the host")
        elif any(device.type != self.device.type for device in devices) and not op.is_view:
            self.refuse_here(f"`{op}` uses a tensor that is not on {self.device}")
        return op(*args, **kwargs)

    def refuse_here(self, problem: str) -> None:
        place = _lines.of_stack(traceback.extract_stack())
        self.refuse(problem, "Move it into a split op that runs eagerly.", place)

    def _touch(self, values: Any) -> list[Tensor]:
        """The tensors among an op's arguments. A graph will need their memory."""
        tensors = tensors_of(values)
        self.touched += [weakref.ref(t.untyped_storage()) for t in tensors if t.layout == torch.strided]
        return tensors


class _HostReads(TorchFunctionMode):
    """Catches the reads of a CPU tensor that never reach the dispatcher."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS_ON_HOST and active.run is self._run:
            self._run.refuse_here(f"`{function.__name__}` needs a tensor's values on the host")
        return function(*args, **(kwargs or {}))


def _waits(op: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    if core.op_name(op) in ("aten::index", "aten::index_put_", "aten::index_put"):
        masked = any(tensor.dtype == torch.bool for tensor in tensors[1:])
        return masked and (core.op_name(op) == "aten::index" or tensors[-1].dim() > 0)
    tagged = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return tagged and kwargs.get("output_size") is None


def conformed(op: SplitOp, returned: Any, expected: Any) -> list[Tensor]:
    """An op's results, with the strides that compiled code expects."""
    pairs = zip(checked_results(op, returned, expected), expected, strict=True)
    return [r if layout.matches(r.shape, r.stride()) else layout.empty().copy_(r) for r, layout in pairs]


def on_meta(op: Any, arguments: _tree.Tree, leaves: Any) -> Any:
    """What `op` returns according to its fake. A leaf may be a tensor or just a layout."""

    def meta(leaf: Any) -> Any:
        leaf = Layout.of(leaf) if isinstance(leaf, Tensor) else leaf
        return leaf._replace(device=torch.device("meta")).empty() if isinstance(leaf, Layout) else leaf

    args, kwargs = _tree.unflatten(arguments, map(meta, leaves))
    return op(*args, **kwargs) if core.schema(op).returns else None
