"""Guards for code that uses a module's `id()` only to tell it from others, as in `table[id(module)]`.

Dynamo guards the address itself, which no other process shares. But such code can tell only whether two
addresses are equal, or an address and a number that it read. Guards on those two things replace Dynamo's.
"""

import ast
import dis
import linecache
import re
import types
from collections.abc import Iterator

from torch import nn

from graphcomp._guards import describe, identity
from graphcomp._guards.guards import KIND, VALUE
from graphcomp._guards.paths import Path, Values, text

_LONG_NUMBER = re.compile(r"\d{6,}")  # no object has a shorter address
_KEYED_METHODS = ("get", "pop", "setdefault", "add", "discard", "remove")
_EQUALITIES = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)


def portable(tested: list[Path], code: set[types.CodeType], values: Values) -> list[Path]:
    """`tested` without its tests of addresses, if all of them can go. Otherwise it is unchanged."""
    local = [
        path for path in tested if type(answer := values[path]) is str and describe.BY_IDENTITY in answer
    ]
    if not local or not all(_is_module(path, values) for path in local) or not _only_compares_ids(code):
        return tested
    rest = [path for path in tested if path not in local]
    read = " ".join(f"{text(path)} {values[path]}" for path in rest if path[-1][0] != "distinct")
    numbers = tuple(sorted(set(map(int, _LONG_NUMBER.findall(read)))))
    if any(id(values[path[:-1]]) in numbers for path in local):  # as in a table that was filled earlier
        return tested
    is_read = ("call", f"(id({{}}) in {numbers})")
    return [*rest, *((*path[:-1], test) for path in local for test in (KIND, is_read))]


def _is_module(path: Path, values: Values) -> bool:
    """Dynamo guards all that it reads of a module, and `identity` which modules are the same."""
    subject = path[:-1]
    return path[-1] == VALUE and isinstance(values[subject], nn.Module) and identity.covers(subject, values)


def _only_compares_ids(code: set[types.CodeType]) -> bool:
    """Whether `code` calls `id`, always for a key or a test of equality. It takes the source to tell."""
    uses = {
        (each.co_filename, op.positions.lineno, op.positions.col_offset)
        for each in code
        if not {"id", "hash"}.isdisjoint(each.co_names)
        for op in dis.get_instructions(each)
        if op.opname == "LOAD_GLOBAL" and op.argval in ("id", "hash") and op.positions
    }
    harmless = {(file, *place) for file in {use[0] for use in uses} for place in _compared_ids(file)}
    return bool(uses) and uses <= harmless


def _compared_ids(file: str) -> Iterator[tuple[int, int]]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was imported, or is a notebook's cell
        return
    for node in ast.walk(tree):
        for operand in _compared(node):
            match operand:
                case ast.Call(ast.Name("id") as name):
                    yield name.lineno, name.col_offset


def _compared(node: ast.AST) -> list[ast.expr]:
    """The operands that `node` only compares with others."""
    match node:
        case ast.Subscript(slice=key):
            return [key]
        case ast.Call(ast.Attribute(attr=method), [key, *_]) if method in _KEYED_METHODS:
            return [key]
        case ast.Compare(left, ops, others) if all(isinstance(op, _EQUALITIES) for op in ops):
            return [left, *others]
    return []
