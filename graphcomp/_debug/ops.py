"""Check, during an eager run, that each split op writes and returns only what it declared."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from graphcomp import _split_op, _tree
from graphcomp._debug.findings import FAKE, MUTATION
from graphcomp._debug.sites import Findings
from graphcomp._debug.state import same_bytes
from graphcomp._runtime.run import on_meta
from graphcomp._splitting.effects import tensors_of
from graphcomp._torch import core, debugging

MAX_KEPT_BYTES = 1 << 24  # of one argument; a larger one is a cache, and not what a piece computed


class OpChecker:
    def __init__(self, split_ops: Collection[str], findings: Findings) -> None:
        self.calls: list[list[Tensor]] = []  # what each call of a split op read
        self.is_random = False
        self._split_ops, self._findings = split_ops, findings
        self._reported: set[tuple[str, str]] = set()

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = core.op_name(op)
        if name not in self._split_ops or _split_op.is_inlined(name, next(iter(args), None)):
            self.is_random = self.is_random or draws(op)
            return op(*args, **kwargs)
        read = read_by(op, args, kwargs)
        before = [tensor.clone() for _, tensor in read]
        self.calls.append([copy for copy in before if copy.nbytes <= MAX_KEPT_BYTES])
        result = op(*args, **kwargs)

        pairs = zip(read, before, strict=True)
        if changed := [key for (key, tensor), old in pairs if not same_bytes(_bytes(tensor), _bytes(old))]:
            cause = f"{name} writes to `{changed[0]}`, and does not declare that."
            self._add(MUTATION, name, cause, f"Add {changed[0]!r} to its `mutates`, or work on a copy.")
        memory = {core.storage_id(tensor) for tensor in tensors_of((args, kwargs))}
        if any(core.storage_id(tensor) in memory for tensor in tensors_of(result)):
            cause = f"{name} returns memory of an argument, where its schema promises a new tensor."
            self._add(MUTATION, name, cause, "Return a clone, or write to the argument and return nothing.")
        if (promised := _promised(op, args, kwargs)) not in (None, found := _layouts(result)):
            cause = f"{name} returns {found}, but its fake promises {promised}."
            self._add(FAKE, name, cause, "Make the fake return the same shapes and dtypes as the op.")
        return result

    def _add(self, kind: str, op: str, cause: str, fix: str) -> None:
        if (kind, op) not in self._reported:
            self._reported.add((kind, op))
            self._findings.add(kind, debugging.live_stack(), cause, fix)


def draws(op: Any) -> bool:
    """Whether an op gives random numbers. Attention is tagged so for a dropout that inference leaves off."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and "attention" not in str(op)


def read_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Tensor]]:
    """The tensors that an op promises to leave alone, each with its argument's name."""
    written = set(map(core.storage_id, core.written_arguments(op, args, kwargs)))
    named = core.named_arguments(op, args, kwargs).items()
    return [
        (name, t) for name, value in named for t in tensors_of(value) if core.storage_id(t) not in written
    ]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8)


def _layouts(value: Any) -> str:
    return ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors_of(value)) or "no tensor"


def _promised(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    try:
        return _layouts(on_meta(op, *_tree.flatten((args, kwargs), _tree.is_op_argument)))
    except Exception:  # the fake needs more than the meta device; the split stage then checks it
        return None
