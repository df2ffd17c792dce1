"""Patches that follow what traced code stores in Python objects that existed before the call.

Dynamo makes such stores after the graph has run, and a replay does not make them at all. That is right only
if each location holds its old value at the end, and whenever an op runs Python that could look at it.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from graphcomp._torch import core
from graphcomp._torch.patch_helpers import break_graph
from graphcomp._torch.reads import Read

_MISSING = object()
# transformers' stand-in for a `ContextVar`. It is set around attention, but eager stores nothing in it.
_ONLY_WHEN_TRACED = "CompileableContextVar"

Objects = list[tuple[Any, Any]]  # each of Dynamo's variables with the object that it stands for


class Stores:
    """The stores of one trace."""

    def __init__(self) -> None:
        self.changed: list[str] = []  # the source of each location that gets another value
        self.reads: list[Read] = []  # why the other stores change nothing, as with `self.buffer += 1`
        self.fills_class = False  # whether it stopped at a store to an empty member, such as a lazy table

    def finish(self, effects: Any) -> None:
        self.compare(effects, _older(effects, effects._get_modified_vars()))

    def note_store(self, owner: Any, name: str) -> None:
        if isinstance(owner, variables.UserDefinedClassVariable):
            self.fills_class = inspect.getattr_static(owner.value, name, None) is None

    def compare(self, effects: Any, modified: Objects) -> None:
        for variable, original in modified:
            for location, new, old in _locations(effects, variable, original):
                if read := _unchanged(effects, location, new, old):
                    self.reads.append(read)
                else:
                    self.changed.append(location)


current: ContextVar[Stores] = ContextVar("graphcomp.stores")  # of the trace under way


def on_store(
    store: Callable[..., Any], effects: Any, owner: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    current.get().note_store(owner, name)
    return store(effects, owner, name, *args, **kwargs)


def on_builtin(call: Callable[..., Any], builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn is setattr and args[1].is_python_constant():  # torch 2.11 stops before the store
        current.get().note_store(args[0], args[1].as_python_constant())
    return call(builtin, translator, args, kwargs)


def compare_before_op(create: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
    """Note the stores that an op's Python could see, even if the code undoes them later."""
    if library := _foreign_library(*args):
        effects = output.side_effects
        # Quicker than Dynamo's own list. What it misses cannot be undone, so `finish` sees it.
        modified = [
            variable
            for variable in effects.id_to_variable.values()
            if variable in effects.store_attr_mutations
            or getattr(variable.mutation_type, "is_modified", False)
        ]
        current.get().compare(effects, _seen_from(library, _older(effects, modified)))
    return create(output, *args, **kwargs)


def break_before_op(create: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile` makes the stores at a graph break, so break before an op that could see them."""
    effects, library = output.side_effects, not output.root_tx.one_graph and _foreign_library(*args)
    if library and _seen_from(library, _older(effects, effects._get_modified_vars())):
        break_graph(
            "An op after a Python side effect",
            "The op runs Python, which must see what has been stored before it.",
        )
    return create(output, *args, **kwargs)


def break_at_class_store(
    store: Callable[..., Any], effects: Any, owner: Any, *args: Any, **kwargs: Any
) -> Any:
    """As torch 2.11 does. Later releases put the store off, but go on reading the class through instances."""
    if isinstance(owner, variables.UserDefinedClassVariable):
        break_graph("It sets an attribute of a class", "A replay would not.")
    return store(effects, owner, *args, **kwargs)


def _foreign_library(kind: str = "", target: Any = None, *_: Any) -> str | None:
    """Whose Python a node runs, unseen by Dynamo. None for torch's own ops."""
    if isinstance(target, core.Op | core.OpPacket):
        namespace = core.op_name(target).partition("::")[0]
        return None if namespace in ("aten", "prims") else namespace
    package = _package(target) if kind == "call_function" else "torch"
    return None if package == "torch" or package in sys.stdlib_module_names else package


def _package(value: Any) -> str:
    return (getattr(value, "__module__", None) or "torch").partition(".")[0]


def _seen_from(library: str, modified: Objects) -> Objects:
    """Our ops look only at our objects, such as the forward context. Any other may look at anything."""
    return [
        (variable, original)
        for variable, original in modified
        if type(original).__name__ != _ONLY_WHEN_TRACED
        and (library != "graphcomp" or "graphcomp" in map(_package, type(original).__mro__))
    ]


def _older(effects: Any, modified: list[Any]) -> Objects:
    """Without the objects that the call has made."""
    existing = AttributeMutationExisting | ValueMutationExisting
    if not (older := [variable for variable in modified if isinstance(variable.mutation_type, existing)]):
        return []
    addresses = {id(variable): address for address, variable in effects.id_to_variable.items()}
    objects = {id(item): item for item in effects.keepalive}
    return [(variable, objects.get(addresses[id(variable)])) for variable in older]


def _locations(effects: Any, variable: Any, original: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each source in a modified object, with the variable that is there now, and the value that was."""
    source = variable.source.name if variable.source else "L['function'].__closure__"
    stores = effects.store_attr_mutations.get(variable)
    if stores and not isinstance(original, dict | list | set):  # whose items may have changed as well
        for name, item in stores.items():
            yield f"{source}.{name}", item, getattr(original, name, _MISSING)
    elif type(original) is dict and _keys(variable) == list(original):
        for (key, old), item in zip(original.items(), variable.items.values(), strict=True):
            location = f"{source}[{key!r}]"
            if item.is_realized() or not item.source or item.source.name != location:  # else it is untouched
                yield location, item, old
    else:
        yield source, variable, _MISSING


def _keys(variable: Any) -> list[Any] | None:
    if not isinstance(variable, variables.ConstDictVariable):
        return None
    return [key.vt.as_python_constant() if key.vt.is_python_constant() else key for key in variable.items]


def _unchanged(effects: Any, location: str, new: Any, old: Any) -> Read | None:
    """If `new` stands for `old`, what must hold for that to be so in a later call."""
    new = new.realize()
    tracked = effects.id_to_variable.get(id(old))
    if isinstance(new, variables.TensorVariable):
        fake = new.as_proxy().node.meta["example_value"]
        is_same = isinstance(old, Tensor) and fake is fake.fake_mode.fake_tensor_converter._get_memo(old)
    else:
        is_same = new is tracked or (new.is_python_constant() and new.as_python_constant() is old)
    if not is_same:
        return None
    origin = (new if tracked is None else tracked).source
    if origin and not isinstance(new, variables.ConstantVariable):
        return Read(location, "DUPLICATE_INPUT", origin.name)
    return Read(location, "CONSTANT_MATCH")
