"""What an ATen graph does besides computing: what it writes, and what would break a CUDA graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp import _lines
from graphcomp._reason import MOVE_IT, Kind, Reason
from graphcomp._torch import core

# What torch lowers `scaled_dot_product_attention` to, unless it falls back to two products.
FUSED_ATTENTION = frozenset(
    f"_scaled_dot_product_{name}"
    for name in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
)
_ALLOCATIONS = frozenset(
    ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")
)
_ADDRESSES = frozenset(("as_strided", "as_strided_", "as_strided_scatter", "sym_storage_offset"))
# These check their result on the host.
_WAITS = frozenset(("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "histc"))


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts. A node stands for its fake value."""
    value = value_of(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_of(item)]
    return [value] if isinstance(value, Tensor) else []


def name_of(node: fx.Node) -> str:
    """`add` for `aten.add.Tensor`. Another library's op keeps its `library::` prefix."""
    if isinstance(node.target, core.Op):
        return core.op_name(node.target).removeprefix("aten::")
    return getattr(node.target, "__name__", str(node.target))


def ops_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for node in module.graph.nodes if isinstance(node.target, core.Op | core.HigherOrderOp))


def read_by(node: fx.Node) -> list[Tensor]:
    return tensors_of((node.args, node.kwargs))


def written_by(node: fx.Node) -> list[Tensor]:
    if isinstance(node.target, core.HigherOrderOp):  # a Triton kernel does not declare what it writes
        return read_by(node) if "mutation" in name_of(node) else []
    return tensors_of(core.written_arguments(node.target, node.args, node.kwargs))


def launches(node: fx.Node) -> bool:
    """Whether an op does more than allocate, view or measure."""
    if isinstance(node.target, core.HigherOrderOp):
        return True
    is_size = name_of(node).startswith(("sym_", "_assert_scalar", "_assert_tensor_metadata"))
    return not (node.target.is_view or is_size or name_of(node) in _ALLOCATIONS)  # type: ignore[union-attr]


def uses_addresses(node: fx.Node) -> bool:
    """Whether an op depends on where its input lies in a larger buffer."""
    return name_of(node) in _ADDRESSES


def capture_hazards(module: fx.GraphModule, device: torch.device) -> Iterator[tuple[fx.Node, Reason]]:
    """The ops for which replaying the graph's kernels would not be the same as running it."""
    for node in ops_in(module):
        name, tensors = name_of(node), tensors_of((node.args, node.kwargs, node))
        elsewhere = [tensor for tensor in tensors if tensor.device != device]
        if name in _WAITS or (isinstance(node.target, core.HigherOrderOp) and "triton" not in name):
            problem = "waits for the device"
        elif uses_addresses(node) and any(source.op == "placeholder" for source in _origins(node)):
            problem = "depends on where an input lies in memory"
        # A literal such as `torch.tensor(2.0)` is the same in every call, so it may be baked in.
        elif elsewhere and (any(tensor.dim() for tensor in elsewhere) or not _is_literal(node, device)):
            problem = f"uses a tensor on {elsewhere[0].device}, while the graph runs on {device}"
        else:
            continue
        yield node, Reason(Kind.NO_GRAPHS, f"`{name}` {problem}", MOVE_IT, _lines.of_node(node))


def _origins(node: fx.Node) -> list[fx.Node]:
    """The nodes whose memory `node` takes as its first argument."""
    memory = {core.storage_id(tensor) for tensor in tensors_of(node.args[:1])}
    return [other for other in node.graph.nodes if memory & set(map(core.storage_id, tensors_of(other)))]


def _is_literal(node: fx.Node, device: torch.device) -> bool:
    """Whether all that `node` uses on the host comes from constants, with no copy between devices."""
    on_host = [
        source for source in node.all_input_nodes if any(t.device != device for t in tensors_of(source))
    ]
    stays = all(tensor.device != device for tensor in tensors_of(node))
    if node.op == "placeholder" or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return False
    devices = {tensor.device for tensor in tensors_of((node.args, node))}
    if name_of(node) in ("_to_copy", "copy_") and len(devices) > 1:
        return False
    return (stays or bool(on_host)) and all(_is_literal(source, device) for source in on_host)
