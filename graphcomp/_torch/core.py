"""Private parts of eager torch. Importing this loads neither Dynamo nor Inductor."""

import contextlib
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _device, _python_dispatch

Op = torch._ops.OpOverload
OpPacket = torch._ops.OpOverloadPacket
HigherOrderOp = torch._ops.HigherOrderOperator

FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MODULE_STORES = ("_parameters", "_buffers", "_modules")
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}

without_dispatch_modes = _python_dispatch._disable_current_modes
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_modules = torch.nn.modules.module
_in_transform = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing
_precision = torch._C._get_fp32_precision_getter
_is_deterministic = torch._C._get_deterministic_algorithms
copy_all = torch._foreach_copy_  # with one launch, if the tensors are dense and of one dtype
assert_on_device = torch._assert_async  # with no wait for the device
_any_autocast = torch._C._is_any_autocast_enabled
# From a shape, strides and a dtype. It skips the dispatcher, which is half of what `empty_like` costs.
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
# For callers that know CUDA to be initialised. A build without CUDA has neither.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # of the device with this index
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def find_op(name: str) -> Any:
    """The op that prints as `name`, such as `aten.add.Tensor`."""
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def op_name(op: Any) -> str:
    """`library::name`, for an overload or a packet of overloads."""
    return op._qualified_op_name if isinstance(op, OpPacket) else op._schema.name


def schema(op: Any) -> Any:
    return op._schema


def resolve_overload(packet: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its name in the schema, defaults included."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(op._schema.arguments)
    }


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that `op` declares that it writes to, with lists opened."""
    if not op._schema.is_mutable:
        return []
    named = named_arguments(op, args, kwargs)
    values = [named[a.name] for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in items if item is not None]


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory. Unlike an address, it works for fake and empty tensors."""
    return tensor.untyped_storage()._cdata


def ambient_state() -> tuple[Any, ...] | None:
    """The thread's settings that change what an op computes.

    `None` under a mode, transform or global hook that must see every op, which only an eager run can offer.
    """
    default_device = None
    if modes := _function_modes():
        for mode in map(torch._C._get_function_stack_at, range(modes)):
            if not isinstance(mode, _device.DeviceContext):
                return None
            default_device = mode.device
    if _dispatch_modes() or _in_transform() or _in_jit_trace() or forward_ad._current_level >= 0:
        return None
    if _modules._global_forward_hooks or _modules._global_forward_pre_hooks:  # Dynamo misses some modules
        return None
    return (
        autocasts() if _any_autocast() else (),
        default_device,
        torch.get_default_dtype(),
        _precision("cuda", "matmul"),
        _is_deterministic(),
    )


@contextlib.contextmanager
def without_function_mode(kind: type) -> Iterator[None]:
    """Step out of the innermost torch function mode, if it is of this kind."""
    is_inside = isinstance(torch.overrides._get_current_function_mode(), kind)
    with torch.overrides._pop_mode_temporarily() if is_inside else contextlib.nullcontext():
        yield


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """The device types on which autocast is on, each with its dtype."""
    return tuple(
        (kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
    )


@contextlib.contextmanager
def only_autocast(wanted: Sequence[tuple[str, torch.dtype]]) -> Iterator[None]:
    """Run with exactly these autocasts, and without the cache of cast weights, which would go stale."""
    with contextlib.ExitStack() as stack:
        for kind, dtype in (dict.fromkeys(dict(autocasts())) | dict(wanted)).items():
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
        yield


def layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors are just like these. In another grad or autocast mode it may say no."""
    sizes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(tensor.stride()) for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def layout_check(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """A quick test that no tensor has changed its dtype, device, shape or strides in place."""
    by_mode = {}
    for inference in (False, True):
        with torch.inference_mode(inference):
            by_mode[inference] = layout_test(tensors)
    return lambda: by_mode[torch.is_inference_mode_enabled()](*tensors)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Counters that move when a tensor is written in place, unless that is done through `.data`."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def memory_users(storage: int) -> int:
    """How many tensors share the storage that `storage_id` named."""
    return torch._C._storage_Use_Count(storage)


def unowned_storage(address: int, device: torch.device, size: int) -> Any:
    """Memory that this storage does not keep allocated."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)


def with_signs_of(original: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, read as conjugated or negated if `original` is. Those are flags, and not in the memory."""
    tensor = tensor.conj() if original.is_conj() else tensor
    return torch._neg_view(tensor) if original.is_neg() else tensor


def leave_pool(device_index: int, pool: Any) -> None:
    """Stop allocating from `pool`. A capture that fails does not, and later frees would then be held back."""
    with contextlib.suppress(RuntimeError):  # it had got that far after all
        torch._C._cuda_endAllocateToPool(device_index, pool)


@contextlib.contextmanager
def loading_cpu_kernel() -> Iterator[None]:
    """Inductor's extension modules look in the environment for a function of torch's while they load."""
    name = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"
    added = name not in os.environ
    os.environ[name] = str(torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if added:
            os.environ.pop(name, None)


def hide_from_dynamo(function: Any) -> Any:
    """Keep an enclosing `torch.compile` out of `function` and all that it calls, at no cost to a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sends every op to `handle`."""

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it

    def __torch_dispatch__(self, op: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Inference mode leaves composite ops whole, which would hide what they do, such as `bool(tensor)`.
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
            with self:
                return op._op_dk(composite, *args, **kwargs or {})
        return self._handle(op, args, kwargs or {})


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_assumed_constant(value: Any) -> bool:
    """Whether this is a function under `assume_constant_result`, whose result a trace bakes in."""
    return isinstance(value, types.FunctionType) and hasattr(value, "_dynamo_marked_constant")
