"""Rewrite the source that Inductor generates so that it runs without importing Inductor.

Its kernels are built in parallel, and the binaries replace their sources. Then unused statements are
dropped, as a rule every import of Inductor among them. What cannot be replaced stays, and still works.
"""

import ast
import re
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from graphcomp._codegen import openmp
from graphcomp._codegen.driver import Binary
from graphcomp._codegen.inductor_kernels import CpuKernel, GpuKernel, cpu_mm
from graphcomp._splitting.code import Code
from graphcomp._torch import inductor

WAIT, LAUNCH_NEXT = "tl.extra.cuda.gdc_wait()", "tl.extra.cuda.gdc_launch_dependents()"


def standalone(
    source: str, constants: dict[str, Any], workers: Executor, on_cpu: bool, opening: tuple[str, ...] = ()
) -> Callable[[], Code]:
    """Start building the kernels. The function returned waits for them.

    `opening` is `WAIT` and `LAUNCH_NEXT`, in either order, to make the GPU kernels dependent launches.
    Inductor's own `enable_pdl` would not do: it waits only before it touches what the very last kernel did,
    and in our chains the ones before that may still be running too.
    """
    kernels: dict[str, Future[Any]] = {}
    body = []
    for statement in ast.parse(source).body:
        name = _assigned(statement)
        if name and (kernel := _start(statement.value, workers, opening)):  # type: ignore[attr-defined]
            kernels[name] = kernel
        elif name not in constants:
            body.append(statement)
    body = [_PublicNames(on_cpu).visit(statement) for statement in _needed(body)]
    text = "\n".join(map(ast.unparse, _needed(body)))
    names = constants | {"cpu_mm": cpu_mm} if on_cpu else constants
    return lambda: Code(text, names | {name: kernel.result() for name, kernel in kernels.items()})


def _start(value: ast.expr, workers: Executor, opening: tuple[str, ...]) -> Future[Any] | None:
    match value:
        case ast.Call(ast.Attribute(ast.Name("async_compile"), "cpp_pybinding"), arguments):
            types, source = map(ast.literal_eval, arguments)
            return workers.submit(lambda: CpuKernel(inductor.cpu_kernel(types, openmp.raising(source))))
        case ast.Call(
            ast.Attribute(ast.Name("async_compile"), "triton"),
            [ast.Constant(str(name)), ast.Constant(str(source))],
        ):
            lines = "".join(f"    {line}\n" for line in opening)
            source, count = re.subn(rf"^def {name}\(.*\):\n", rf"\g<0>{lines}", source, flags=re.MULTILINE)
            kernel = inductor.triton_kernel(name, source)
            return workers.submit(_gpu_kernel, kernel, bool(opening and count)) if kernel else None
    return None


def _gpu_kernel(kernel: inductor.TritonKernel, is_dependent: bool) -> GpuKernel:
    binary = Binary.compile(
        kernel.function,
        kernel.signature,
        kernel.constants,
        kernel.attributes,
        kernel.options,
        kernel.capability,
    )
    passed = {
        name: kind
        for name, kind in kernel.signature.items()
        if kind != "constexpr" and name not in kernel.constants
    }
    values = ", ".join(
        f"{name}.data_ptr()" if kind.startswith("*") else name for name, kind in passed.items()
    )
    *prefix, grid = kernel.grid
    lines = [*prefix, f"return ({grid}), [{values}]"]
    source = f"def bind({', '.join(kernel.parameters)}):" + "".join(f"\n    {line}" for line in lines)
    return GpuKernel(binary, kernel.device, source, is_dependent)


class _PublicNames(ast.NodeTransformer):
    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        match node:
            case ast.Attribute(ast.Name("extern_kernels"), "mm") if self._on_cpu:
                return ast.Name("cpu_mm")
            case ast.Attribute(ast.Name("extern_kernels"), name) if public := inductor.public_name(name):
                return ast.Attribute(ast.Name("torch"), public)
        return self.generic_visit(node)


def _assigned(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]):
            return name
    return None


def _needed(body: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that `call` depends on."""
    names, kept = {"call"}, set()
    while True:
        fresh = [s for s in body if s not in kept and _defined(s) & names]
        if not fresh:
            return [_only(statement, names) for statement in body if statement in kept]
        kept.update(fresh)
        names.update(node.id for s in fresh for node in ast.walk(s) if isinstance(node, ast.Name))


def _defined(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            return {(alias.asname or alias.name).partition(".")[0] for alias in aliases}
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))):  # `async_compile.wait(globals())`
            return {name}
    return {name} if (name := _assigned(statement)) else set()  # type: ignore[assignment]


def _only(statement: ast.stmt, names: set[str]) -> ast.stmt:
    if isinstance(statement, ast.ImportFrom):
        statement.names = [alias for alias in statement.names if (alias.asname or alias.name) in names]
    return statement
