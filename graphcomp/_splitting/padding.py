"""Prove, op by op, that padding a call with extra rows cannot change its real rows.

A tensor has at most one dimension that follows the token count, and its real rows come first, or first in
each block (`row_order.py`). An op is safe if it keeps that true and computes real rows from real rows alone.
Whatever is not known to be safe is refused, as is an op that could fail on what the padded rows hold.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graphcomp import _lines, _split_op
from graphcomp._splitting import effects, padded_values
from graphcomp._splitting.padded_values import Holds, PaddedValues
from graphcomp._splitting.row_order import RESHAPES, RowOrder
from graphcomp._torch import core, symbolic
from graphcomp._tracing.shapes import Spec, varies


class Proved(NamedTuple):
    inputs: list[PaddedValues]  # afterwards
    outputs: list[PaddedValues]
    conditions: set[str]  # on the padded sizes


class Unpaddable(Exception):
    """Padding could change the result. Its arguments are the cause and the user's line."""


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Each element of the result comes from the same place in the inputs, or from nothing.
_ELEMENTWISE = _names(
    """_to_copy copy clone alias detach lift_fresh lift_fresh_copy contiguous fill zero masked_fill where
    empty_like zeros_like ones_like full_like empty empty_strided zeros ones full new_empty new_empty_strided
    new_zeros new_ones new_full rand randn randint rand_like randn_like randint_like bernoulli uniform normal
    exponential native_dropout gelu silu mish hardswish hardsigmoid hardtanh leaky_relu elu celu softplus
    log_sigmoid_forward threshold rsub floor_divide polar complex _conj view_as_real view_as_complex
    t transpose permute expand unsqueeze squeeze _assert_tensor_metadata
    _c10d_functional::all_reduce _c10d_functional::wait_tensor"""
)
_ALONG_DIM = _names(
    """sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp
    linalg_vector_norm _softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp sort topk flip roll glu
    cat split unsafe_split split_with_sizes unbind select slice select_scatter slice_scatter
    gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill"""
)
_OVER_LAST_DIMS = _names("native_layer_norm _fused_rms_norm")
_PRODUCTS = {  # with the place of the left operand, which a bias may come before
    **dict.fromkeys(_names("mm bmm mv _int_mm _scaled_mm graphcomp::_quantized_linear"), 0),
    **dict.fromkeys(_names("addmm baddbmm"), 1),
}
_BATCHED = _names(
    """convolution max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d upsample_nearest2d
    upsample_bilinear2d native_group_norm _native_batch_norm_legit_no_training native_batch_norm
    cudnn_batch_norm"""
)
_SIZE_ARGUMENTS = _names("size shape stride N")


def prove(module: fx.GraphModule, given: Sequence[PaddedValues], expr: Callable[[Any], Any]) -> Proved:
    """`given` are the padded values of the piece's tensor inputs."""
    inputs = effects.tensors_of(module.graph.find_nodes(op="placeholder"))
    proof = _Proof(expr)
    for tensor, values in zip(inputs, given, strict=True):
        proof.add_padding(tensor, values)
    for node, problem in proof.problems(module):
        raise Unpaddable(f"`{effects.name_of(node)}` {problem}", _lines.of_node(node))
    outputs = effects.tensors_of(module.graph.output_node().args)
    return Proved(list(map(proof.padding_of, inputs)), list(map(proof.padding_of, outputs)), proof.conditions)


def problems(module: fx.GraphModule, expr: Callable[[Any], Any]) -> Iterator[tuple[fx.Node, str]]:
    """Every op that is refused even if the piece's inputs are padded with copies, and why."""
    return _Proof(expr).problems(module)


def _equate_sizes(named: dict[str, Any]) -> None:
    """A fake `index_put` compares no sizes, so one that must equal the token count would stay unpadded.

    Reading and broadcasting do compare them, and what they find joins the trace's conditions.
    """
    target, values = effects.value_of(named["self"]), effects.value_of(named["values"])
    with symbolic.fake_mode_of([target]):
        picked = torch.ops.aten.index(target, list(map(effects.value_of, named["indices"])))
        torch.broadcast_tensors(picked, values)


class _Proof:
    def __init__(self, expr: Callable[[Any], Any]) -> None:
        self._expr = expr
        self._padding: dict[int, PaddedValues] = {}
        self._order = RowOrder(expr)
        self.conditions: set[str] = set()

    def problems(self, module: fx.GraphModule) -> Iterator[tuple[fx.Node, str]]:
        yield from ((node, problem) for node in effects.ops_in(module) if (problem := self.step(node)))
        # Split ops and callers take the first rows for the real ones.
        for output in module.graph.output_node().all_input_nodes:
            has_rows = any(self.dim(tensor) is not None for tensor in effects.tensors_of(output))
            if has_rows and not self._order.is_plain(output):
                yield self._order.folded_by(output), "folds the tokens into an earlier dimension"

    def padding_of(self, tensor: Tensor) -> PaddedValues:
        return self._padding.get(core.storage_id(tensor), padded_values.COPIES)

    def add_padding(self, tensor: Tensor, values: PaddedValues) -> None:
        self._padding[core.storage_id(tensor)] = values | self.padding_of(tensor)

    def dim(self, tensor: Any) -> int | None:
        return Spec.of(effects.value_of(tensor), self._expr).token_dim

    def step(self, node: fx.Node) -> str | None:
        """Check one op, and note what its padded rows hold. Returns what is wrong, if anything is."""
        name = effects.name_of(node)
        name = name[:-1] if name.endswith("_") and not name.endswith("__") else name
        read, made = effects.read_by(node), effects.tensors_of(node)
        rows = [tensor for tensor in read if self.dim(tensor) is not None]
        if name.startswith("sym_") or name == "_assert_scalar":
            return None  # a size is judged where it is used
        if not isinstance(node.target, core.Op):
            return "is opaque" if rows or self._counts((node.args, node.kwargs)) else None
        named = core.named_arguments(node.target, node.args, node.kwargs)
        sized = _SIZE_ARGUMENTS | ({"end"} if name in ("slice", "arange") else set())
        if self._counts([value for key, value in named.items() if key not in sized]):
            return "uses the token count as a value"
        if not rows and all(self.dim(tensor) is None for tensor in made):
            return None
        if not all(Spec.of(tensor, self._expr).is_rows for tensor in (*read, *made)):
            return "has a shape that is no plain multiple of the token count"
        if not self._order.follow(node):
            return "mixes tokens"
        if problem := self._mixing(node, name, named) or self._failing(node):
            return problem

        written = effects.written_by(node)
        if any(self.dim(tensor) is None or self.padding_of(tensor).kind == Holds.STATE for tensor in written):
            return "writes the tokens into a tensor that does not grow with them"
        if name == "index_put" and not self._fills_a_mask(read[0], named):
            _equate_sizes(named)
        if name == "slice" and not rows:
            self.add_padding(read[0], padded_values.STATE)
        elif written or not node.target.is_view:
            # This index picks padding for padding, so the result does not depend on what it holds.
            if own := self._own_rows(named):
                del rows[[tensor is effects.value_of(own) for tensor in rows].index(True)]
            given = functools.reduce(PaddedValues.__or__, map(self.padding_of, rows), padded_values.COPIES)
            for tensor in (*written, *made):
                self.add_padding(tensor, padded_values.after(node, given, tensor, self._expr))
        return None

    def _counts(self, value: Any) -> bool:
        """Whether a structure of arguments holds a number that depends on the token count."""
        found: list[Any] = []
        fx.node.map_arg(value, lambda node: found.append(effects.value_of(node)))
        return any(isinstance(item, symbolic.SCALARS) and varies(self._expr(item)) for item in found)

    def _mixing(self, node: fx.Node, name: str, named: dict[str, Any]) -> str | None:
        read, made = effects.read_by(node), effects.tensors_of(node)
        first: Any = read[0] if read else None
        if torch.Tag.pointwise in node.target.tags or name in _ELEMENTWISE:  # type: ignore[union-attr]
            safe = True
        elif name in _split_op.inlined:  # the rows, and any routing after them, must be padded together
            dims = list(map(self.dim, read))
            safe = set(dims[:2]) == {0} and set(dims) <= {None, 0}
            safe = safe and self._order.is_plain(node)
        elif name == "all" and all(effects.name_of(user) == "_assert_async" for user in node.users):
            safe = True  # if the padded rows pass the check, which is asked next
        elif name == "arange":
            safe = not isinstance(named.get("step", 1), float)
        elif name in RESHAPES:
            safe = True  # it has kept the order of the rows
        elif name == "slice" and self.dim(first) in (None, named["dim"] % first.dim()):
            whole = self.dim(first) is None or self._shape(first) == self._shape(made[0])
            start = named["start"] or 0
            safe = (
                whole
                and isinstance(start, int)
                and start >= 0
                and self.dim(made[0]) == named["dim"] % first.dim()
            )
        elif name in _ALONG_DIM or name == "stack":
            safe = self._along_other_dims(name, named, read, made)
        elif name in _OVER_LAST_DIMS:
            safe = not self._counts(named["normalized_shape"]) and all(self.dim(t) is None for t in read[1:])
        elif name in _PRODUCTS:
            left = effects.value_of(node.args[_PRODUCTS[name]])
            safe = self.dim(left) != left.dim() - 1
        elif name in _BATCHED:
            learns = name.endswith("batch_norm") and named["training"]
            safe = not learns and self.dim(first) == 0 and all(self.dim(t) is None for t in read[1:])
        elif name in effects.FUSED_ATTENTION:
            safe = self._attends_apart(named, read)
        elif name in ("tril", "triu"):
            safe = self.dim(first) in range(first.dim() - 2)
        elif name == "bucketize":
            safe = self.dim(named["boundaries"]) is None
        elif name == "index_put" and self._fills_a_mask(first, named):
            safe = True
        elif name == "embedding":
            safe = self.dim(first) is None
        elif name in ("index", "_unsafe_index", "index_put"):
            indexed = [dim for dim, index in enumerate(named["indices"]) if index is not None]
            indices = effects.tensors_of(named["indices"])
            stays_apart = all(self.dim(index) is None for index in indices) or name != "index_put"
            safe = bool(self._own_rows(named)) or (self.dim(first) not in indexed and stays_apart)
            safe = safe and not any(index.dtype in (torch.bool, torch.uint8) for index in indices)
        elif name == "repeat":
            extra = len(named["repeats"]) - first.dim()
            safe = self.dim(first) is not None and named["repeats"][extra + self.dim(first)] == 1  # type: ignore[operator]
        elif name == "constant_pad_nd":
            widths = list(named["pad"])[2 * (first.dim() - 1 - self.dim(first)) :][:2]  # type: ignore[operator]
            safe = not any(widths)
        else:
            return "is not known to keep tokens apart"
        return None if safe else "mixes tokens"

    def _attends_apart(self, named: dict[str, Any], read: list[Tensor]) -> bool:
        """The tokens are the batch or, as in cross-attention, queries of keys that are no tokens."""
        query, key, value, *masks = map(self._dim_from_end, read)
        if query == -4:
            return {key, value, *masks} <= {None, -4}
        is_cross = query == -2 and key is None and value is None
        return is_cross and set(masks) <= {None, -2} and not named["is_causal"]

    def _own_rows(self, named: dict[str, Any]) -> fx.Node | None:
        """Any index with which each row picks itself, as in `x[arange(len(x)), columns]`."""
        indices, source = named.get("indices"), effects.value_of(named.get("self"))
        if not isinstance(indices, list | tuple) or (dim := self.dim(source)) is None:
            return None
        if len(set(map(self._dim_from_end, effects.tensors_of(indices))) - {None}) > 1:
            return None  # broadcasting would pair each row with every other row's index
        index = indices[dim] if dim < len(indices) else None
        return index if self._order.numbers_rows(index, source.shape[dim]) else None

    def _dim_from_end(self, tensor: Tensor) -> int | None:
        dim = self.dim(tensor)
        return None if dim is None else dim - tensor.dim()

    def _fills_a_mask(self, target: Tensor, named: dict[str, Any]) -> bool:
        """Whether this is `target[mask] = number`, which is elementwise."""
        masks, value = effects.tensors_of(named["indices"]), effects.value_of(named["values"])
        is_one_mask = len(named["indices"]) == len(masks) == 1 and masks[0].dtype == torch.bool
        return is_one_mask and self._shape(masks[0]) == self._shape(target) and not value.dim()

    def _along_other_dims(
        self, name: str, named: dict[str, Any], read: list[Tensor], made: list[Tensor]
    ) -> bool:
        dims = named.get("dim", named.get("dims"))
        dims = [dims] if isinstance(dims, int) else list(dims or ())  # none means all
        if not dims or all(self.dim(tensor) is None for tensor in made):
            return False
        if name == "stack":
            return True
        if name in ("index_select", "gather") and self.dim(read[0]) is None:
            # A table lookup. `gather` also walks the table's other dimensions in step with the index.
            return name == "index_select" or self.dim(read[1]) == dims[0] % read[1].dim()
        if name.startswith("index_"):
            target, index, *source = map(self.dim, read)
            return (
                index is None and target not in (None, dims[0] % read[0].dim()) and source in ([], [target])
            )
        if name == "select_scatter" and self.dim(read[1]) is not None:  # it has one dimension less
            read = read[:1]
        same_dim = len({self.dim(tensor) for tensor in read}) == 1
        return same_dim and all(self.dim(read[0]) != dim % read[0].dim() for dim in dims)

    def _failing(self, node: fx.Node) -> str | None:
        for tensor, length in padded_values.checked_operands(node):
            values = self.padding_of(tensor)
            is_mask = length is not None and tensor.dtype == torch.bool
            if self.dim(tensor) is None or values.kind == Holds.COPIES or is_mask:
                continue
            if values.kind != Holds.INDICES or length is None:
                return "takes indices, divisors or the like that may be invalid in padded rows"
            length = self._expr(length)
            for end in values.ends - {length}:
                if isinstance(end, str) or isinstance(length, str):
                    self.conditions.add(f"({end} <= {length})")
                elif end > length:
                    return f"has {length} entries to pick from, but a padded row may ask for number {end - 1}"
        return None

    def _shape(self, tensor: Any) -> tuple[Any, ...]:
        return Spec.of(tensor, self._expr).shape
