"""Load and launch a compiled GPU kernel with the CUDA driver alone.

A stored kernel then runs with no compiler imported, and no launcher has to be built for its signature.
"""

import contextlib
import ctypes
import functools
import importlib.util
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from graphcomp._errors import GraphcompError

_LIBRARY = "libcuda.so.1"

# From cuda.h.
_CAPTURE_MODE_RELAXED = 2
_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
# CUlaunchConfig: grid, block, shared bytes, stream, attributes, their count
_CONFIG = struct.Struct("7IPPI0P")
_NODE_SIZE, _NODE_ARGUMENTS = 72, 40  # CUDA_KERNEL_NODE_PARAMS_v2, and where `kernelParams` lies in it
_DEPENDENT = ctypes.create_string_buffer(struct.pack("i4xi60x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1))

_FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
_SCRATCH = ("P", "P")  # Triton gives every kernel two more pointers
_TILES = ("128s", "i", "i", "q", "q")  # a matrix for the TMA unit: its CUtensorMap, shape and strides
_L2_PROMOTION_128B = 2
_TENSOR_MAP_TYPES = {8: 10, 9: 8, 10: 9}  # where Triton's numbers for element types differ from the driver's


@dataclass(frozen=True)
class Binary:
    """A kernel as it is stored."""

    name: str
    cubin: bytes
    formats: tuple[str, ...]  # of its arguments, for `struct`
    warps: int
    shared: int
    tilings: tuple[dict[str, Any], ...]  # how the TMA unit is to read each matrix described to it

    @classmethod
    def compile(
        cls,
        function: Any,
        signature: dict[str, Any],
        constants: dict[Any, Any],
        attributes: Any,
        options: dict[str, Any],
        capability: int,
    ) -> "Binary":
        import triton
        from triton.backends.compiler import GPUTarget

        source = triton.compiler.ASTSource(function, signature, constants, attributes)
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        formats = _formats(tuple(kind for name, kind in signature.items() if name not in constants))
        entry = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
        meta = kernel.metadata
        if entry.count(".param") != len(formats + _SCRATCH) or meta.global_scratch_size:
            raise GraphcompError(
                f"Triton {triton.__version__} passes arguments in a new way. Install 3.6 to 3.9."
            )
        tilings = tuple(getattr(meta, "tensordesc_meta", None) or ())
        return cls(meta.name, kernel.asm["cubin"], formats, meta.num_warps, meta.shared, tilings)


def _formats(kind: str | tuple[Any, ...]) -> tuple[str, ...]:
    if isinstance(kind, tuple):
        return tuple(item for inner in kind if inner != "constexpr" for item in _formats(inner))
    return _TILES if kind.startswith("tensordesc") else ("P",) if kind.startswith("*") else (_FORMATS[kind],)


def tiles_of(address: int, shape: list[int], strides: list[int], tiling: dict[str, Any]) -> list[Any]:
    """The values that stand for a matrix which the TMA unit reads in tiles."""
    space = ctypes.create_string_buffer(128 + 64)
    tensor_map = (ctypes.addressof(space) + 63) // 64 * 64
    result = _cuda().cuTensorMapEncodeTiled(
        ctypes.c_void_p(tensor_map),
        _TENSOR_MAP_TYPES.get(tiling["elem_type"], tiling["elem_type"]),
        2,
        ctypes.c_void_p(address),
        struct.pack("2Q", *reversed(shape)),
        struct.pack("2Q", strides[0] * tiling["elem_size"], 0),
        struct.pack("2I", *reversed(tiling["block_size"])),
        struct.pack("2I", 1, 1),
        0,
        tiling["swizzle"],
        _L2_PROMOTION_128B,
        0,
    )
    _check(result, "Describing a tensor to the TMA unit")
    return [ctypes.string_at(tensor_map, 128), *shape, *strides]


class _Arguments:
    """A kernel's arguments as the driver takes them: an array of pointers into one buffer."""

    def __init__(self, formats: Sequence[str]) -> None:
        formats = (*formats, *_SCRATCH)  # which stay null
        ends = [struct.calcsize("".join(formats[: index + 1])) for index in range(len(formats))]
        starts = [end - struct.calcsize(kind) for end, kind in zip(ends, formats, strict=True)]
        values = ctypes.create_string_buffer(ends[-1])
        self.pack = functools.partial(struct.Struct("".join(formats[: -len(_SCRATCH)])).pack_into, values, 0)
        self.pointers = (ctypes.c_void_p * len(formats))(*(ctypes.addressof(values) + at for at in starts))


class Launcher:
    """A binary, loaded on one device."""

    def __init__(self, binary: Binary, device: int) -> None:
        self.binary = binary
        self._device = device
        self._function = _load(binary.cubin, binary.name, binary.shared, device)
        self._arguments = _Arguments(binary.formats)
        self._config = ctypes.create_string_buffer(_CONFIG.size)
        self._settings: tuple[Any, ...] = ()  # what the config holds
        self._launch = _cuda().cuLaunchKernelEx
        self._lock = threading.Lock()  # the buffers above serve every thread

    def __call__(
        self, grid: tuple[int, ...], stream: int, values: list[Any], dependent: bool = False
    ) -> None:
        """Launch on the current device. `values` has an address for each tensor."""
        if 0 in grid:
            return
        launch, arguments = self._launch, self._arguments
        with self._lock:
            arguments.pack(*values)
            if (settings := (grid, stream, dependent)) != self._settings:
                block, attributes = (32 * self.binary.warps, 1, 1), ctypes.addressof(_DEPENDENT)
                shape = (*(*grid, 1, 1)[:3], *block, self.binary.shared)
                _CONFIG.pack_into(self._config, 0, *shape, stream, attributes, dependent)
                self._settings = settings
            result = launch(self._config, self._function, arguments.pointers, None)
            if result == _INVALID_CONTEXT:  # a new thread
                _check(_cuda().cuCtxSetCurrent(_context(self._device)), "Choosing the device")
                result = launch(self._config, self._function, arguments.pointers, None)
        if result:
            _check(result, f"Launching {self.binary.name}")


class Node:
    """The launch that a stream has just captured, whose arguments can change from one replay to the next."""

    def __init__(self, formats: Sequence[str], device: int, stream: int, graph: ctypes.c_void_p) -> None:
        """`graph` is to hold the executable graph. The one that it is made from must be kept too."""
        cuda, latest, count = _cuda(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
        outputs = ctypes.byref(ctypes.c_int()), None, None, ctypes.byref(latest), ctypes.byref(count)
        _check(cuda.cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *outputs), "Looking into a capture")
        (node,) = map(ctypes.c_void_p, latest[: count.value])
        arguments, settings = _Arguments(formats), ctypes.create_string_buffer(_NODE_SIZE)
        _check(cuda.cuGraphKernelNodeGetParams_v2(node, settings), "Reading a graph's node")
        struct.pack_into("P", settings, _NODE_ARGUMENTS, ctypes.addressof(arguments.pointers))
        self._arguments = arguments
        update = functools.partial(cuda.cuGraphExecKernelNodeSetParams_v2, graph, node, settings)
        self._update = _for_device(device, update, "Changing a graph's node")

    def set(self, values: Sequence[Any]) -> None:
        """Replays that have been launched already keep the arguments that they had."""
        self._arguments.pack(*values)
        self._update()


class Upload:
    """Copies the first bytes of a buffer on the host to a tensor on a GPU."""

    def __init__(self, source: memoryview, target: torch.Tensor) -> None:
        self._size, self._stream = ctypes.c_size_t(), ctypes.c_void_p()
        ends = ctypes.c_void_p(target.data_ptr()), ctypes.byref(ctypes.c_char.from_buffer(source))
        copy = functools.partial(_cuda().cuMemcpyHtoDAsync_v2, *ends, self._size, self._stream)
        self._copy = _for_device(target.get_device(), copy, "Copying to the device")

    def start(self, stream: int, size: int) -> None:
        self._stream.value, self._size.value = stream, size
        self._copy()


@contextlib.contextmanager
def beside_any_capture() -> Iterator[None]:
    """Let this thread make the calls, such as freeing a graph, that would end another thread's capture."""
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    _check(_cuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)), "Changing the capture mode")
    try:
        yield
    finally:
        _cuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@functools.cache
def wake_triton() -> None:
    """Inductor will ask Triton about the GPU, which first builds a C module. Do that during the trace."""
    if torch.cuda.is_initialized() and importlib.util.find_spec("triton"):
        import triton

        ThreadPoolExecutor(1, "graphcomp").submit(lambda: triton.runtime.driver.active)


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """The context that torch uses on this device."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_cuda().cuDeviceGet(ctypes.byref(device), index), "Finding the device")
    _check(_cuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), "Opening the device")
    return context


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[None]:
    _check(_cuda().cuCtxPushCurrent_v2(_context(index)), "Choosing the device")
    try:
        yield
    finally:
        _cuda().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def _for_device(index: int, function: Callable[[], int], action: str) -> Callable[[], None]:
    """A driver call that is safe in any thread. One may have another device current, or, if new, none."""
    wanted, current = _context(index).value, ctypes.c_void_p()
    # This one cannot block, so it need not let go of the interpreter's lock.
    find_current, found = ctypes.PyDLL(_LIBRARY).cuCtxGetCurrent, ctypes.byref(current)

    def call() -> None:
        if not find_current(found) and current.value == wanted:
            result = function()
        else:
            with _on_device(index):
                result = function()
        if result:
            _check(result, action)

    return call


@functools.cache  # never unloaded: a recorded graph may point into it
def _load(cubin: bytes, name: str, shared: int, device: int) -> ctypes.c_void_p:
    cuda, module, function = _cuda(), ctypes.c_void_p(), ctypes.c_void_p()
    with _on_device(device):
        _check(cuda.cuModuleLoadData(ctypes.byref(module), cubin), f"Loading {name}")
        _check(cuda.cuModuleGetFunction(ctypes.byref(function), module, name.encode()), f"Loading {name}")
        result = cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        _check(result, f"Giving {name} its {shared} bytes of shared memory")
    return function


def _check(result: int, action: str) -> None:
    if result:
        message = ctypes.c_char_p()
        _cuda().cuGetErrorString(result, ctypes.byref(message))
        raise GraphcompError(f"{action} failed with CUDA error {result}: {(message.value or b'').decode()}.")
