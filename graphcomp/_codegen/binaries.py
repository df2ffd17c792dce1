"""Our Triton kernels, compiled once for each kind of launch and kept in the compile cache.

Triton's own launch path hashes its compiler and builds a C launcher for every signature, even when it has
the kernel cached. This one needs neither, so a warm start compiles nothing.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from graphcomp import _clock
from graphcomp._cache import facts
from graphcomp._cache.store import Store, in_use, store_at
from graphcomp._codegen.driver import Binary, Launcher, tiles_of
from graphcomp._torch import core

_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_TYPES = {
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}

# An argument's type in a signature, and whether it is known to be a multiple of 16.
# For a tuple, each is a tuple too.
Kind = tuple[Any, Any]

_launchers: dict[Any, Launcher] = {}
_binaries: dict[Any, Future[Binary]] = {}
_ahead = threading.local()


def run(
    kernel: Any, grid: tuple[int, ...], device: int, args: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    """Launch on the current stream. `args` are the kernel's first parameters, `constants` the rest.

    An argument may be a tuple of arguments, named or not.
    """
    if getattr(_ahead, "is_on", False):
        _binary(kernel, device, tuple(_kind(arg, is_fake=True) for arg in args), constants)
        return
    # Between graphs this runs for every layer of every step, so one pass gives both the values and the key.
    values: list[Any] = []
    key: list[Any] = [id(kernel), device, *constants, *constants.values()]
    _flatten(args, values, key)
    if (launcher := _launchers.get(tuple(key))) is None:
        kinds = tuple(map(_kind, args))
        with _clock.phase("wait for our kernels"):
            launcher = Launcher(_binary(kernel, device, kinds, constants).result(), device)
        _launchers[tuple(key)] = launcher
    if launcher.binary.tilings:
        tilings = iter(launcher.binary.tilings)
        values = [item for value in values for item in _described(value, tilings)]
    launcher(grid, core.raw_stream(device), values, constants.get("PDL", False))


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Inside, a launch only starts its kernel's compilation, in the background. Tensors may be fake."""
    was_on, _ahead.is_on = getattr(_ahead, "is_on", False), True
    try:
        yield
    finally:
        _ahead.is_on = was_on


def _flatten(args: tuple[Any, ...], values: list[Any], key: list[Any]) -> None:
    for arg in args:
        if arg is None:
            key.append(None)
        elif type(arg) is int:
            values.append(arg)
            key.append(arg % 16 == 0 if -(2**31) <= arg < 2**31 else _kind(arg))
        elif isinstance(arg, tuple):
            key.append((len(arg),))
            _flatten(arg, values, key)
        elif isinstance(arg, Tensor):
            values.append(address := arg.data_ptr())
            key.append(_kind(arg) if address % 16 else arg.dtype)
        else:
            values.append(arg)
            key.append(_kind(arg))


def _kind(arg: Any, is_fake: bool = False) -> Kind:
    if isinstance(arg, Tensor):
        return _POINTERS[arg.dtype], is_fake or arg.data_ptr() % 16 == 0
    if isinstance(arg, tuple):  # Triton takes the names of the fields from the signature
        kinds = [_kind(item, is_fake) for item in arg]
        return getattr(arg, "_make", tuple)(kind[0] for kind in kinds), tuple(kind[1] for kind in kinds)
    if type(arg) is int:
        return "i32" if -(2**31) <= arg < 2**31 else "i64", arg % 16 == 0
    if arg is None or isinstance(arg, bool | float):
        return "constexpr" if arg is None else "u1" if isinstance(arg, bool) else "fp32", False
    return f"tensordesc<{_TYPES[arg.base.dtype]}{list(arg.block_shape)}>", False


_POINTERS = {dtype: f"*{name}" for dtype, name in _TYPES.items()}


def _described(value: Any, tilings: Iterator[dict[str, Any]]) -> list[Any]:
    if isinstance(value, int | float):
        return [value]
    return tiles_of(value.base.data_ptr(), value.shape, value.strides, next(tilings))


def _binary(kernel: Any, device: int, kinds: tuple[Kind, ...], constants: dict[str, Any]) -> Future[Binary]:
    loose = [parameter.do_not_specialize for parameter in kernel.params]
    kinds = tuple(
        (name, not is_loose and is_round) for (name, is_round), is_loose in zip(kinds, loose, strict=False)
    )
    major, minor = torch.cuda.get_device_capability(device)
    key = (kernel.fn.__module__, kernel.fn.__name__, 10 * major + minor, kinds, *sorted(constants.items()))
    if key not in _binaries or (_binaries[key].done() and _binaries[key].exception()):
        store = in_use.store or store_at()
        _binaries[key] = _workers().submit(_load_or_compile, kernel, kinds, constants, key, store)
    return _binaries[key]


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "graphcomp")


def _load_or_compile(
    kernel: Any, kinds: tuple[Kind, ...], constants: dict[str, Any], key: Any, store: Store
) -> Binary:
    label, known = f"kernel {kernel.fn.__name__.lstrip('_')}", facts.software() | {"launch": repr(key)}

    binary: Binary
    if binary := store.find(label, known):
        return binary
    with store.building(label, known):
        if not (binary := store.find(label, known)):
            binary = compile_for(kernel, kinds, constants, capability=key[2])
            store.save(label, known, None, binary)
    return binary


def compile_for(kernel: Any, kinds: tuple[Kind, ...], constants: dict[str, Any], capability: int) -> Binary:
    """Compile a kernel for a GPU, which need not be present."""
    names = kernel.arg_names
    signature = dict.fromkeys(names, "constexpr") | {
        name: kind for name, (kind, _) in zip(names, kinds, strict=False)
    }
    leaves = _leaves(tuple(signature.values()))
    fixed = {path: constants.get(names[path[0]]) for path, kind in leaves if kind == "constexpr"}
    leaves = _leaves(tuple(is_round for _, is_round in kinds))
    attributes = {path: [["tt.divisibility", 16]] for path, is_round in leaves if is_round}
    options = {name: constants[name] for name in _OPTIONS if name in constants}
    options["enable_fp_fusion"] = True  # Triton 3.9 warns that it will stop being the default
    return Binary.compile(kernel, signature, fixed, attributes, options, capability)


def _leaves(tree: Any, *path: int) -> list[tuple[tuple[int, ...], Any]]:
    """The items of nested tuples, each with the indices that lead to it."""
    if not isinstance(tree, tuple):
        return [(path, tree)]
    return [leaf for index, item in enumerate(tree) for leaf in _leaves(item, *path, index)]
