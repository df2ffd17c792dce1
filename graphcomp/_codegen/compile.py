"""Compile pieces: the user's passes, our fusions, then Inductor. Kernels are built side by side."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from torch import fx

from graphcomp import _clock, _observers
from graphcomp._codegen.fused_calls import FusedCall, fused_calls
from graphcomp._codegen.indices import refusing_negative_indices
from graphcomp._codegen.launch import dependent_launch
from graphcomp._codegen.variant import FusionPass, Variant
from graphcomp._errors import GraphcompError, brief
from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._splitting import effects
from graphcomp._splitting.code import Code
from graphcomp._splitting.program import Piece
from graphcomp._torch import core, dynamo, symbolic
from graphcomp._tracing.shapes import Sizes, evaluate

# Inductor tiles a kernel for an example size. Tiles for many tokens also do for few, but not the reverse.
TYPICAL_TOKENS = (1024, 8)


@dataclasses.dataclass(frozen=True)
class Compilation:
    """Compiles for `sizes`, and for as many others as it can."""

    sizes: Sizes
    condition: str  # the program's own
    options: Options
    fusion: FusionPass | None

    def run(self, pieces: list[Piece]) -> list[Variant]:
        with ThreadPoolExecutor(os.cpu_count(), "graphcomp") as workers:
            with dynamo.lock, torch.inference_mode(False), torch.no_grad(), core.only_autocast(()):
                # Our own kernels start compiling as they are fused, so all fusing comes first.
                rewritten = [self._try_rewrite(piece) for piece in pieces]
                started = [
                    self._generate(variant, piece, workers) if has_rest else None
                    for piece, (variant, has_rest) in zip(pieces, rewritten, strict=True)
                ]
            return [
                finish() if finish else variant
                for finish, (variant, _) in zip(started, rewritten, strict=True)
            ]

    def _examples(self, condition: str = "True") -> list[Sizes]:
        """Sizes to compile for, the best first. Code made for a single token tends to assume just that."""
        typical = [(tokens, *self.sizes[1:]) for tokens in TYPICAL_TOKENS]
        allowed = [sizes for sizes in typical if evaluate(f"{self.condition} and {condition}", sizes)]
        return [*allowed[:1], self.sizes]

    def _try_rewrite(self, piece: Piece) -> tuple[Variant, bool]:
        try:
            return self.rewrite(piece)
        except Exception as error:
            if self.options.passes:  # without them the piece would compute something else
                raise
            return _failed(Variant("True", piece.code), error), False

    def rewrite(self, piece: Piece) -> tuple[Variant, bool]:
        """The piece after all graph passes, and whether anything is left in it for Inductor."""
        has_rest = self.options.compiler == "inductor" and piece.compilable
        fusion = self.fusion if has_rest else None
        unfused = fusion.rules_out(piece, self.sizes) if fusion else "True"
        if unfused and not self.options.passes:
            return Variant(unfused, piece.code), has_rest
        call = piece.code.load()
        for hints in self._examples(f"s[0] <= {TYPICAL_TOKENS[-1]}"):  # patterns are tried on numbers
            with symbolic.fresh_symbols(hints) as symbols:
                examples = _inputs(piece, symbols)
                module = symbolic.lower(lambda *args: tuple(call(list(args))), examples, symbolic.fake_mode())
                for user_pass in self.options.passes:
                    module = _apply(user_pass, module, examples)
                code, fusions, is_all_fused = Code.of(module), Counter[str](), False
                calls: tuple[FusedCall, ...] = ()
                if fusion:
                    fusion.prepare(module, piece, symbols, self.sizes)
                pure = _pure(module, examples) if fusion else None
                if fusion and pure and (fusions := fusion.rewrite(pure, piece, symbols, self.sizes)):
                    code, is_all_fused = Code.of(pure), _is_all_fused(pure, piece)
                    calls = fused_calls(pure, symbols.expr)
                if evaluate(condition := symbols.condition(), self.sizes):
                    break
        return Variant(condition, code, fusions, calls=calls), has_rest and not is_all_fused

    def _generate(self, plain: Variant, piece: Piece, workers: Executor) -> Callable[[], Variant]:
        """Start Inductor on a piece. If it fails, the piece can still run op by op."""
        with _clock.phase("import Inductor"):
            from graphcomp._codegen import wrapper
            from graphcomp._torch import inductor

        on_cpu = all(spec.device.type == "cpu" for spec in piece.inputs)
        try:
            for hints in self._examples(plain.condition):
                with symbolic.fresh_symbols(hints) as symbols:
                    # Inductor fails on a reduction over tokens if it learns only later that there is one.
                    if hints[0] == 1:
                        int(symbols.values[0])  # which fixes the symbol at 1
                    call = refusing_negative_indices(plain.code.load())
                    source, constants = inductor.generate(
                        call, _inputs(piece, symbols), len(piece.results), symbolic.fake_mode()
                    )
                    if evaluate(assumed := symbols.condition(), self.sizes):
                        break
            for observer in _observers.watching():
                observer.generated(piece, source)
            # A program's first kernel waits before it lets another start, which would read weights at once.
            steps = (wrapper.WAIT, wrapper.LAUNCH_NEXT)[:: 1 if piece.is_first else -1]
            opening = steps if plain.fusions and _joins_chain(piece) else ()
            wait = wrapper.standalone(source, constants, workers, on_cpu, opening)
        except Exception as error:
            variant = _failed(plain, error)
            return lambda: variant

        def finish() -> Variant:
            try:
                condition = f"{plain.condition} and {assumed}"
                return dataclasses.replace(plain, condition=condition, code=wait(), aligned=not on_cpu)
            except Exception as error:  # such as a missing C++ compiler
                return _failed(plain, error)

        return finish


def _joins_chain(piece: Piece) -> bool:
    """Whether Inductor's kernels for a piece may be dependent launches, as the fused ones around them are.

    Attention reads its cache and its integer tables before its wait, so they must write neither.
    """
    devices = {spec.device for spec in piece.inputs}
    makes_floats = all(spec.dtype.is_floating_point for spec in piece.results)
    return all(map(dependent_launch, devices)) and makes_floats and not piece.written


def _is_all_fused(module: fx.GraphModule, piece: Piece) -> bool:
    """Whether Inductor could do no better: what is left between fused kernels is at most one op in a row.

    Even one op would break a chain of dependent launches, which has not begun in the first piece.
    """
    is_chained = _joins_chain(piece) and not piece.is_first
    left: set[fx.Node] = set()  # those ops, and views of their results
    for node in module.graph.nodes:
        follows = not left.isdisjoint(node.all_input_nodes)
        if isinstance(node.target, core.Op | core.HigherOrderOp) and effects.launches(node):
            if node.meta.get("fused"):
                continue
            if follows or is_chained or effects.written_by(node):
                return False
        elif not follows:
            continue
        left.add(node)
    return True


def _failed(variant: Variant, error: Exception) -> Variant:
    failure = Reason(Kind.PARTLY_EAGER, f"compiling a piece failed with {brief(error)}")
    return dataclasses.replace(variant, failure=failure)


def _inputs(piece: Piece, symbols: symbolic.Symbols) -> list[Any]:
    return [*symbols.values, *(spec.at(symbols.values).empty() for spec in piece.inputs)]


def _pure(module: fx.GraphModule, examples: list[Any]) -> fx.GraphModule | None:
    """The graph in a form where nodes may be moved, if it has one."""
    writers = [
        node for node in effects.ops_in(module) if effects.written_by(node) or not effects.tensors_of(node)
    ]
    writers = [node for node in writers if effects.launches(node)]
    if any("::" in effects.name_of(node) or isinstance(node.target, core.HigherOrderOp) for node in writers):
        return None
    return symbolic.without_mutation(module, examples) if any(map(effects.written_by, writers)) else module


def _apply(user_pass: Callable[..., Any], module: fx.GraphModule, examples: list[Any]) -> fx.GraphModule:
    """Run a pass, then lower its result again, so that the next one finds ATen ops and fresh values."""

    def outputs() -> list[Any]:
        return [
            (tensor.shape, tensor.dtype) for tensor in effects.tensors_of(module.graph.output_node().args)
        ]

    before, result = outputs(), user_pass(module)
    result = getattr(result, "graph_module", result)  # torch's own passes return a PassResult
    module = result if isinstance(result, fx.GraphModule) else module
    module.recompile()
    module = symbolic.lower(module, examples, symbolic.fake_mode())
    if outputs() != before:
        name = getattr(user_pass, "__name__", type(user_pass).__name__)
        raise GraphcompError(
            f"The pass {name} changed a piece's outputs from {before} to {outputs()}. It must keep them."
        )
    return module
