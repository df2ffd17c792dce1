"""Load and launch a compiled GPU kernel with the CUDA driver alone.

A stored kernel then runs with no compiler imported, and no launcher has to be built for its signature.
"""

import ctypes
import functools
import struct
import threading
from dataclasses import dataclass
from typing import Any

from graphcomp._errors import GraphcompError

# From cuda.h.
_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_CONFIG = struct.Struct("7IPPI0P")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, their count
_DEPENDENT = ctypes.create_string_buffer(struct.pack("i4xi60x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1))

_FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
_SCRATCH = "PP"  # Triton gives every kernel two more pointers


@dataclass(frozen=True)
class Binary:
    """A kernel as it is stored."""

    name: str
    cubin: bytes
    formats: str  # of its arguments, for `struct`
    warps: int
    shared: int
    scratch: int  # bytes of global memory that each program needs

    @classmethod
    def compile(
        cls,
        function: Any,
        signature: dict[str, str],
        constants: dict[str, Any],
        attributes: Any,
        options: dict[str, Any],
        capability: int,
    ) -> "Binary":
        import triton
        from triton.backends.compiler import GPUTarget

        source = triton.compiler.ASTSource(function, signature, constants, attributes)
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        types = [kind for name, kind in signature.items() if kind != "constexpr" and name not in constants]
        formats = "".join("P" if kind.startswith("*") else _FORMATS[kind] for kind in types)
        entry = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
        if entry.count(".param") != len(formats + _SCRATCH):
            raise GraphcompError(f"Triton {triton.__version__} passes arguments in a new way. Install 3.6 to 3.8.")
        meta = kernel.metadata
        return cls(meta.name, kernel.asm["cubin"], formats, meta.num_warps, meta.shared, meta.global_scratch_size)


class Launcher:
    """A binary, loaded on one device."""

    def __init__(self, binary: Binary, device: int) -> None:
        self.binary = binary
        self._device = device
        self._function = _load(binary.cubin, binary.name, binary.shared, device)
        formats = binary.formats + _SCRATCH
        self._pack = struct.Struct(formats).pack_into
        self._values = ctypes.create_string_buffer(struct.calcsize(formats))
        ends = [struct.calcsize(formats[: index + 1]) for index in range(len(formats))]
        starts = [end - struct.calcsize(kind) for end, kind in zip(ends, formats, strict=True)]
        self._pointers = (ctypes.c_void_p * len(formats))(*(ctypes.addressof(self._values) + at for at in starts))
        self._config = ctypes.create_string_buffer(_CONFIG.size)
        self._lock = threading.Lock()  # the buffers above serve every thread

    def __call__(
        self, grid: tuple[int, ...], stream: int, values: list[Any], *, dependent: bool = False, scratch: int = 0
    ) -> None:
        """Launch on the current device. `values` has an address for each tensor."""
        if 0 in grid:
            return
        binary, launch = self.binary, _cuda().cuLaunchKernelEx
        with self._lock:
            self._pack(self._values, 0, *values, scratch, 0)
            block = (32 * binary.warps, 1, 1, binary.shared)
            _CONFIG.pack_into(self._config, 0, *(*grid, 1, 1)[:3], *block, stream, ctypes.addressof(_DEPENDENT), dependent)
            result = launch(self._config, self._function, self._pointers, None)
            if result == _INVALID_CONTEXT:  # a new thread
                _check(_cuda().cuCtxSetCurrent(_context(self._device)), "Choosing the device")
                result = launch(self._config, self._function, self._pointers, None)
        if result:
            _check(result, f"Launching {binary.name}")


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """The context that torch uses on this device."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_cuda().cuDeviceGet(ctypes.byref(device), index), "Finding the device")
    _check(_cuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), "Opening the device")
    return context


@functools.cache  # never unloaded: a recorded graph may point into it
def _load(cubin: bytes, name: str, shared: int, device: int) -> ctypes.c_void_p:
    cuda, module, function = _cuda(), ctypes.c_void_p(), ctypes.c_void_p()
    _check(cuda.cuCtxPushCurrent_v2(_context(device)), "Choosing the device")
    try:
        _check(cuda.cuModuleLoadData(ctypes.byref(module), cubin), f"Loading {name}")
        _check(cuda.cuModuleGetFunction(ctypes.byref(function), module, name.encode()), f"Loading {name}")
        result = cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        _check(result, f"Giving {name} its {shared} bytes of shared memory")
    finally:
        cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    return function


def _check(result: int, action: str) -> None:
    if result:
        message = ctypes.c_char_p()
        _cuda().cuGetErrorString(result, ctypes.byref(message))
        raise GraphcompError(f"{action} failed with CUDA error {result}: {(message.value or b'').decode()}.")
