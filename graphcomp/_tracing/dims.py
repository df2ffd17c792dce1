"""Decide which dimensions of a call are symbolic."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp._guards.paths import Path
from graphcomp._guards.reachable import reachable
from graphcomp._options import Options

Dim = tuple[Tensor, int]


@dataclass(frozen=True)
class Dims:
    named: list[list[Dim]]  # each list shares one size; the first counts the tokens
    guessed: list[Dim]  # symbolic too, until the trace shows what they equal
    is_declared: bool = True  # if not, the dimensions that share a size may be equal only by chance

    @property
    def all(self) -> list[Dim]:
        return [*(dim for group in self.named for dim in group), *self.guessed]

    @property
    def token_dims(self) -> list[Dim]:
        return self.named[0] if self.named else []

    @property
    def tokens(self) -> int:
        return next((tensor.shape[dim] for tensor, dim in self.token_dims), 1)


def tensors_in(value: Any, root: str = "args") -> dict[Path, Tensor]:
    """In the order in which a reader meets them: by argument, then by depth."""
    found = reachable(value, (("root", root),))
    tensors = {path: item for path, item in found.items() if isinstance(item, Tensor) and item.dim()}
    first_steps = [path[:2] for path in found]
    return dict(sorted(tensors.items(), key=lambda pair: first_steps.index(pair[0][:2])))


def check_names(function: Callable[..., Any], options: Options) -> None:
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in (options.dynamic or {}).keys() - parameters.keys():
            raise GraphcompError(f"dynamic names {name!r}, but the arguments are {', '.join(parameters)}.")


def choose(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: Any,
    options: Options,
    earlier_shapes: Mapping[Path, torch.Size],
) -> tuple[Dims, dict[Path, torch.Size]]:
    """The symbolic dimensions, and this call's shapes, which are the next trace's `earlier_shapes`."""
    given = tensors_in(args) | tensors_in(kwargs, "kwargs")
    given = {path: tensor for path, tensor in given.items() if not isinstance(tensor, torch.nn.Parameter)}
    beside = tensors_in(context, "context")
    if options.dynamic is None:
        batch = _batch(given, earlier_shapes) if given else []
        # Only the proof for padding makes it safe to tie what may be equal by chance.
        named = [batch[:1] if options.padding == "assume" else batch] if batch else []
    else:
        named = _declared(function, args, kwargs, options)

    tokens = Dims(named, []).tokens
    first = named[0][0][0] if named else None
    guessed = []
    for path, tensor in (given | beside).items():
        earlier = earlier_shapes.get(path, tensor.shape)
        sizes = list(
            zip(tensor.shape, earlier if len(earlier) == tensor.dim() else tensor.shape, strict=True)
        )
        may_count_tokens = (
            first is not None and tensor is not first and (options.dynamic is None or path in beside)
        )
        alike = [dim for dim, size in enumerate(tensor.shape) if may_count_tokens and size == tokens]
        # A size that has changed once will change again, and each value would cost a trace.
        changed = [dim for dim, (size, before) in enumerate(sizes) if size and size != before]
        guessed += [(tensor, dim) for dim in {*alike, *changed}]
    return Dims(named, guessed, options.dynamic is not None), {
        path: tensor.shape for path, tensor in (given | beside).items()
    }


def _batch(given: dict[Path, Tensor], earlier_shapes: Mapping[Path, torch.Size]) -> list[Dim]:
    """Dimension 0 of the first tensor, and of those that come with it as a mask comes with its ids.

    A trace seldom shows that those are equal, since a mask is read by index. Two floating matrices are not
    tied, because one may be a table that has as many rows by chance.
    """
    (start, first), *others = given.items()

    def comes_with_first(path: Path, tensor: Tensor) -> bool:
        has_differed = earlier_shapes.get(path, tensor.shape)[0] != earlier_shapes.get(start, first.shape)[0]
        are_floats = tensor.is_floating_point() and first.is_floating_point()
        return (
            min(tensor.dim(), first.dim()) > 1
            and len(tensor) == len(first)
            and not (are_floats or has_differed)
        )

    return [(first, 0), *((tensor, 0) for path, tensor in others if comes_with_first(path, tensor))]


def _declared(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
) -> list[list[Dim]]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    arguments = kwargs | bound.arguments
    groups: dict[str, list[Dim]] = {}
    for argument, dims in (options.dynamic or {}).items():
        for dim, name in ({dims: "tokens"} if isinstance(dims, int) else dims).items():
            for tensor in tensors_in(arguments.get(argument)).values():
                if not -tensor.dim() <= dim < tensor.dim():
                    raise GraphcompError(
                        f"dynamic names dimension {dim} of {argument}, which has shape {list(tensor.shape)}."
                    )
                group = groups.setdefault(name, [])
                if group and (size := group[0][0].shape[group[0][1]]) != tensor.shape[dim]:
                    raise GraphcompError(
                        f"dynamic says that dimension {dim} of {argument} is {name!r}, which is {size} here, "
                        f"but it is {tensor.shape[dim]}. Name sizes that can differ: "
                        f"{{{argument!r}: {{{dim}: 'other'}}}}."
                    )
                group.append((tensor, dim % tensor.dim()))
    return list(groups.values())
