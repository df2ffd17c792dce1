"""Symbolic sizes, fake tensors, and lowering to ATen. Importing this loads sympy."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
import torch.fx.experimental._config
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.utils._sympy.functions import Max
from torch.utils._sympy.printers import PythonPrinter

from graphcomp._torch import core, patches

SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
real_tensors = unset_fake_temporarily


class Symbols:
    """Names a trace's symbolic sizes `s[0]`, `s[1]`..., and writes expressions over them as Python text.

    Text outlives the trace: it can be stored, and evaluated without sympy.
    """

    def __init__(self, shape_env: Any) -> None:
        self.values: list[Any] = []  # by index
        self._env = shape_env
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._guesses: set[sympy.Symbol] = set()
        self._equalities: list[tuple[int, Any]] = []
        self._decisions: list[str] = []

    @property
    def hints(self) -> tuple[int, ...]:
        """The sizes of the call that was traced."""
        return tuple(size.node.hint if hasattr(size, "node") else size for size in self.values)

    def is_unnamed(self, size: Any) -> bool:
        return (
            isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in self._names
        )

    def name(self, size: Any, index: int | None = None, is_guess: bool = False) -> None:
        """Call `size` by `index`, by default the next. If the trace has fixed it, that is a condition."""
        if index is None:
            index = len(self.values)
            self.values.append(size)
        if self.is_unnamed(size):
            self._names[size.node.expr] = sympy.Symbol(f"s[{index}]", integer=True, positive=True)
            self._guesses.update([size.node.expr] if is_guess else [])
        else:
            self._equalities.append((index, size))

    def is_guessed(self, size: Any) -> bool:
        """Whether `size` has its name by a guess, which nothing in the trace has borne out."""
        return isinstance(size, torch.SymInt) and not self._guesses.isdisjoint(size.node.expr.free_symbols)

    def expr(self, value: Any) -> Any:
        """A symbolic scalar as text, or as a number if it is constant. Anything else comes back as it is."""
        if not isinstance(value, SCALARS):
            return value
        expression = value.node.expr
        if not expression.free_symbols <= self._names.keys():
            raise LookupError(f"{value} does not follow from the shapes of the inputs")
        expression = self._rename(expression)
        return int(expression) if expression.is_Integer else PythonPrinter().doprint(expression)

    def decide(self, claim: Any, sizes: Sequence[int]) -> bool:
        """Whether `claim` holds at `sizes`, which need not be the hints. The answer becomes a condition."""
        if not isinstance(claim, torch.SymBool):
            return bool(claim)
        expression = self._rename(claim.node.expr)
        values = {symbol: sizes[int(symbol.name[2:-1])] for symbol in expression.free_symbols}
        holds = bool(expression.subs(values))
        self._decisions.append(PythonPrinter().doprint(expression if holds else ~expression))
        return holds

    def condition(self) -> str:
        """All that was assumed about the sizes so far."""
        pairs = [(f"s[{index}]", self.expr(size)) for index, size in self._equalities]
        terms = [*self._decisions, *(f"{name} == {text}" for name, text in pairs if name != text)]
        for guard in self._env.guards:
            for expression in (guard.expr, self._env.replace(guard.expr)):
                # The rest concern the bases of views, which no traced op can see.
                if expression.free_symbols <= self._names.keys():
                    terms.append(PythonPrinter().doprint(self._rename(expression)))
                    break
        return " and ".join(f"({term})" for term in dict.fromkeys(terms) if term != "True") or "True"

    def _rename(self, expression: Any) -> Any:
        def without_one(*args: Any) -> Any:
            # Strides allow for empty tensors, but those never reach compiled code.
            rest = [arg for arg in args if arg != 1]
            return rest[0] if len(rest) == 1 and rest[0].is_positive else Max(*args)

        return expression.xreplace(self._names).replace(Max, without_one)


def depends_on_data(value: Any) -> bool:
    """Whether a traced value is, or has as a size, a number that only running the graph can give."""
    return isinstance(value, (torch.Tensor, *SCALARS)) and symbolic_shapes.has_free_unbacked_symbols(value)


@contextlib.contextmanager
def size_one_stays_symbolic() -> Iterator[None]:
    """Let symbolic sizes stand for one too. Torch then no longer looks at their example values to choose."""
    oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with patches.checked(patches.When.SYMBOLIC).applied(), oblivious:
        yield


@contextlib.contextmanager
def fresh_symbols(hints: Sequence[int]) -> Iterator[Symbols]:
    """New symbolic sizes with these example values. Tensors made inside are fake."""
    env = symbolic_shapes.ShapeEnv()
    symbols = Symbols(env)
    with size_one_stays_symbolic():
        for index, hint in enumerate(hints):
            source = ConstantSource(f"s{index}")
            symbol = env.create_symbol(
                hint, source, symbolic_shapes.DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
            )
            env.constrain_symbol_range(symbol, 1, 2**62)
            symbols.name(env.create_symintnode(symbol, hint=hint, source=source))
        with FakeTensorMode(shape_env=env, allow_non_fake_inputs=True):
            yield symbols


def fake_mode() -> Any:
    """The mode that makes tensors fake here."""
    return torch._guards.detect_fake_mode()


def lower(function: Callable[..., Any], examples: Sequence[Any], fake_mode: Any) -> fx.GraphModule:
    """The ATen ops that `function` runs on fake `examples`. Each node has its result in `meta["val"]`."""
    with fake_mode, enable_python_dispatcher(), fx.traceback.preserve_node_meta():
        module = proxy_tensor.make_fx(lambda *args: function(*args), _allow_non_fake_inputs=True)(*examples)
    # Later passes take an assertion with no message for dead code.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.default):
        node.target, node.args = torch.ops.aten._assert_async.msg, (*node.args, "An assertion failed.")
        module.recompile()
    return module


def literal_on(device: torch.device, literal: torch.Tensor) -> torch.Tensor:
    """A real copy of a graph's constant, which the graph that is being lowered takes for a constant too."""
    with core.without_dispatch_modes():
        return literal.to(device)


def without_mutation(module: fx.GraphModule, examples: Sequence[Any]) -> fx.GraphModule:
    """The same graph with no op in place, but for copies into its inputs at the very end."""
    return lower(torch.func.functionalize(module), examples, fake_mode())


def fake_mode_of(tensors: Sequence[Any]) -> Any:
    """The mode of these fake tensors. A backend is called under another."""
    return tensors[0].fake_mode if tensors else fake_mode()
