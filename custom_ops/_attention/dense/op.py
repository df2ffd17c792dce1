"""The private ops that stand for dense attention in a compiled piece."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphcomp.custom_ops._attention.dense.operands import Operands, Plan, empty_output


def _make_plan(mask: Tensor, positions: Tensor | None) -> list[Tensor]:
    from graphcomp.custom_ops._attention.dense import run  # it loads Triton

    return list(run.make_plan(mask, positions))


def _attend(*args: Any, saves: bool = False) -> Tensor:
    from graphcomp.custom_ops._attention.dense import run

    return run.attend(Operands(*args), saves)


_REST = "Tensor[] plan, Tensor? new_keys, Tensor? new_values, float scale, bool is_safe, bool prefetch"
_library = torch.library.Library("graphcomp", "FRAGMENT")
# The mask is boolean or additive. Negative positions, of `[batch or 1, new rows]`, count from the end.
_library.define("_dense_plan(Tensor mask, Tensor? positions) -> Tensor[]")
_library.define(f"_dense_attention(Tensor q, Tensor keys, Tensor values, {_REST}) -> Tensor")
_library.define(f"_dense_attention_saving(Tensor q, Tensor(a!) keys, Tensor(b!) values, {_REST}) -> Tensor")
dense_plan = torch.ops.graphcomp._dense_plan.default
dense_attention = torch.ops.graphcomp._dense_attention.default
dense_attention_saving = torch.ops.graphcomp._dense_attention_saving.default  # it also stores the new rows

KERNELS: dict[Any, Callable[..., Any]] = {
    dense_plan: _make_plan,
    dense_attention: _attend,
    dense_attention_saving: functools.partial(_attend, saves=True),
}
for _op, _kernel in KERNELS.items():
    _library.impl(_op, _kernel, "CompositeExplicitAutograd")
_library.impl(dense_plan, lambda mask, positions: list(Plan.empty(mask)), "Meta")
for _op in (dense_attention, dense_attention_saving):
    _library.impl(_op, lambda *args: empty_output(Operands(*args)), "Meta")
