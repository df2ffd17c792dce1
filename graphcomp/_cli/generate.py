"""`graphcomp generate`: the text goes to standard output as it comes, and all else to standard error."""

import contextlib
import itertools
import statistics
import time
from typing import Annotated, Any

import typer

from graphcomp._cli import common, ranks
from graphcomp._errors import GraphcompError
from graphcomp.models import Engine
from graphcomp.models._engine.settings import Settings


@common.engine_flags(without=["max_batch"])
def generate(
    model: common.Model,
    prompt: Annotated[str, typer.Argument(help="A message to a chat model, or text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(help="Stop after this many tokens.")] = 256,
    min_new_tokens: Annotated[int, typer.Option(help="Go on for at least this many tokens.")] = 0,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample from this share of the probability.")] = 1.0,
    min_p: Annotated[float, typer.Option(help="Drop tokens below this share of the top probability.")] = 0.0,
    repetition_penalty: Annotated[float, typer.Option(help="Above 1, avoid the tokens so far.")] = 1.0,
    presence_penalty: Annotated[float, typer.Option(help="Above 0, avoid the answer's tokens.")] = 0.0,
    frequency_penalty: Annotated[float, typer.Option(help="The same, by how often each has come.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Make a sample repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Stop before this text. Can be repeated.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    **options: Any,
) -> None:
    """Stream a model's answer to a prompt."""
    settings: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "min_new_tokens": min_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "stop": stop,
    }
    Settings.parse(**settings)  # refuse a bad option before the model is downloaded
    if not prompt:
        raise GraphcompError("The prompt is empty. Give some text to answer or continue.")

    with ranks.joined(options.get("device")) as parallel:
        _answer(model, prompt, raw, settings, options | parallel)


def _answer(model: str, prompt: str, raw: bool, settings: dict[str, Any], options: dict[str, Any]) -> None:
    start, arrivals = time.perf_counter(), list[float]()
    engine = common.load(model, f"Loading {model}", **options)
    chat = None if raw else engine._tokenizer.encode_chat([{"role": "user", "content": prompt}])
    with contextlib.ExitStack() as waiting:
        waiting.enter_context(
            common.progress("Compiling" if options.get("compiler", True) else "Reading the prompt")
        )

        for token in engine.stream([chat or prompt], **settings):
            waiting.close()
            # A reply is a text of its own, and not the template's next word.
            text = token.text.removeprefix(" ") if chat and not arrivals else token.text
            arrivals.append(time.perf_counter())
            if not common.results.quiet:
                print(text, end="", flush=True)
    common.results.print()
    common.messages.print(_summary(engine, start, arrivals), style="dim", soft_wrap=True)


def _summary(engine: Engine, start: float, arrivals: list[float]) -> str:
    traces, compiled, graphs = (
        sum(getattr(part, name) for part in engine.stats().values())
        for name in ("traces", "compiled", "graphs")
    )
    summary = (
        f"\n{engine.device}, {str(engine.dtype).removeprefix('torch.')}; traces: {traces}, "
        f"compiled pieces: {compiled}, graphs: {graphs}\n"
        f"first token after {arrivals[0] - start:.1f} s; tokens: {len(arrivals)}"
    )
    if gain := engine.tokens_per_round:
        summary += f"; {gain:.2f} a round"
        # A round's tokens arrive together, and the first rounds compile, so the speed is of the later half.
        later = arrivals[len(arrivals) // 2 :]
        return (
            f"{summary}; {(len(later) - 1) / (later[-1] - later[0]):.1f} tokens/s"
            if len(later) > 8 * gain
            else summary
        )
    # The Engine works a step ahead, so the last token follows the one before at once.
    gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals[:-1])]
    return f"{summary}; {1 / statistics.median(gaps):.1f} tokens/s" if gaps else summary
