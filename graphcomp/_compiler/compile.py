"""Compile pieces: the user's passes, our fusions, then Inductor. Kernels are built side by side."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from torch import fx

from graphcomp._compiler import effects
from graphcomp._compiler.code import Code
from graphcomp._compiler.program import Piece
from graphcomp._compiler.variants import Fusion, Variant
from graphcomp._errors import GraphcompError
from graphcomp._options import Options
from graphcomp._torch import core, dynamo, symbolic
from graphcomp._tracing.shapes import Sizes, evaluate

# Inductor tiles a kernel for an example size. Tiles for many tokens also do for few, but not the reverse.
TYPICAL_TOKENS = (1024, 8)


def compile_pieces(
    pieces: list[Piece], sizes: Sizes, condition: str, options: Options, fusion: Fusion | None
) -> list[Variant]:
    """Compile for `sizes` and as many others as can be. `condition` is the program's own."""
    typical = [hints for tokens in TYPICAL_TOKENS if evaluate(condition, hints := (tokens, *sizes[1:]))]
    with ThreadPoolExecutor(os.cpu_count(), "graphcomp") as workers:
        with dynamo.lock, torch.inference_mode(False), torch.no_grad(), core.only_autocast(()):
            started = [_start(piece, sizes, typical, options, fusion, workers) for piece in pieces]
        return [finish() for finish in started]


def _start(piece: Piece, sizes: Sizes, typical: list[Sizes], options: Options, fusion: Fusion | None, workers: Executor) -> Callable[[], Variant]:
    code, condition, fusions = piece.code, "True", Counter[str]()
    wanted = options.compiler == "inductor" and piece.compilable
    fusion = fusion if wanted else None
    needs_inductor = wanted
    if options.passes or fusion:
        with _lowered(code, piece, sizes) as (module, examples, symbols):
            for user_pass in options.passes:
                module = _apply(user_pass, module, examples)
            if fusion:
                fusions = fusion.rewrite(module, piece)
                # Between fused kernels there is often nothing left but views.
                rest = [node for node in effects.ops_in(module) if not node.meta.get("fused")]
                needs_inductor = any(map(effects.launches, rest))
            code, condition = Code.of(module), symbols.condition()
    plain = Variant(condition, code, fusions)
    if not needs_inductor:
        return lambda: plain

    def uncompiled(error: Exception) -> Variant:
        first_line = str(error).strip().partition("\n")[0]
        return Variant(condition, code, fusions, failure=f"{type(error).__name__}: {first_line}")

    try:
        assumed, wait = _through_inductor(plain, piece, sizes, typical, workers)
    except Exception as error:  # the piece can still run op by op
        failed = uncompiled(error)
        return lambda: failed

    def finish() -> Variant:
        try:
            aligned = any(spec.device.type != "cpu" for spec in piece.inputs)
            return Variant(f"{condition} and {assumed}", wait(), fusions, aligned)
        except Exception as error:  # such as a missing C++ compiler
            return uncompiled(error)

    return finish


def _through_inductor(plain: Variant, piece: Piece, sizes: Sizes, typical: list[Sizes], workers: Executor) -> tuple[str, Callable[[], Code]]:
    from graphcomp._compiler import wrapper
    from graphcomp._torch import inductor

    def generate(hints: Sizes) -> tuple[str, str, dict[str, Any]]:
        with _lowered(plain.code, piece, hints) as (module, examples, symbols):
            source, constants = inductor.generate(module, examples, symbolic.fake_mode())
            return symbols.condition(), source, constants

    typical = [hints for hints in typical if evaluate(plain.condition, hints)]
    for hints in (*typical[:1], sizes):
        assumed, source, constants = generate(hints)
        if evaluate(assumed, sizes):
            break
    return assumed, wrapper.standalone(source, constants, workers)


@contextlib.contextmanager
def _lowered(code: Code, piece: Piece, hints: Sizes) -> Iterator[tuple[fx.GraphModule, list[Any], symbolic.Symbols]]:
    function = code.load()
    with symbolic.fresh_symbols(hints) as symbols:
        examples = [*symbols.values, *(spec.at(symbols.values).empty() for spec in piece.inputs)]
        yield symbolic.lower(lambda *args: tuple(function(list(args))), examples, symbolic.fake_mode()), examples, symbols


def _apply(user_pass: Callable[..., Any], module: fx.GraphModule, examples: list[Any]) -> fx.GraphModule:
    """Run a pass, then lower its result again, so that the next one finds ATen ops and fresh values."""
    name = getattr(user_pass, "__name__", type(user_pass).__name__)
    before = [(tensor.shape, tensor.dtype) for tensor in effects.tensors_of(module.graph.output_node().args)]
    result = user_pass(module)
    result = getattr(result, "graph_module", result)  # torch's own passes return a PassResult
    module = result if isinstance(result, fx.GraphModule) else module
    module.recompile()
    module = symbolic.lower(module, examples, symbolic.fake_mode())
    after = [(tensor.shape, tensor.dtype) for tensor in effects.tensors_of(module.graph.output_node().args)]
    if after != before:
        raise GraphcompError(f"The pass {name} changed a piece's outputs from {before} to {after}. It must keep them.")
    return module
