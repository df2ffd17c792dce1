"""`graphcomp bench latency`: time prefill and decode in this process, for several modes side by side."""

import enum
import gc
import statistics
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.table import Table

from graphcomp._cli import common
from graphcomp._cli.bench import measure, plot, sweep
from graphcomp._cli.bench.sweep import Case
from graphcomp._errors import GraphcompError
from graphcomp.custom_ops import DoubleSparsityBackend
from graphcomp.models import Engine
from graphcomp.models._architectures.decoder import Decoder
from graphcomp.models._engine.prefixes import Pages
from graphcomp.models._engine.settings import Settings

MODES: dict[str, dict[str, Any]] = {
    "eager": {"compiler": None, "mode": "none"},
    "compiled": {"mode": "none"},
    "piecewise": {"mode": "piecewise"},
    "full": {"mode": "full"},
    "unfused": {"fusion": False},
    "auto": {},
}
Mode = enum.StrEnum("Mode", list(MODES))  # type: ignore[misc]
_DEFAULT_MODES = ("eager", "piecewise", "unfused", "auto")
_TEST_PROMPTS = ["The first four planets from the Sun are", "To make a cup of tea, start by"]


@common.engine_flags(without=["max_batch", "compiler", "mode", "fusion"])
def latency(
    model: common.Model,
    batch_size: sweep.BatchSizes = None,
    input_len: sweep.InputLens = None,
    output_len: sweep.OutputLens = None,
    mode: Annotated[
        list[Mode] | None, typer.Option(help="What to compare.", show_default=" ".join(_DEFAULT_MODES))
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed calls of generate, per figure.")] = 3,
    run_name: sweep.RunName = "default",
    result_filename: sweep.ResultFile = Path("result.jsonl"),
    plot_file: Annotated[Path | None, typer.Option("--plot", help="Draw the decode steps here.")] = None,
    correctness_test: Annotated[
        bool, typer.Option("--correctness-test", help="Print logits and text in place of timing.")
    ] = False,
    cut_len: Annotated[int, typer.Option(min=1, help="Where that test cuts its prompts.")] = 4,
    **options: Any,
) -> None:
    """Time prefill and decode steps, and compare them with the memory-bandwidth floor."""
    cases = sweep.cases(batch_size, input_len, output_len)
    if options.get("prefix_cache"):
        raise GraphcompError("This repeats its prompts, so --prefix-cache would leave no prefill to time.")
    if plot_file:
        plot.check(plot_file)
        if options.get("draft") or options.get("attention") == "double-sparsity":
            raise GraphcompError(
                "--plot draws the floor, which holds for neither --draft nor sparse attention."
            )
        if correctness_test or all(case.output_len == 1 for case in cases):
            raise GraphcompError(
                "--plot draws decode steps, so it needs a timed run with --output-len above 1."
            )
    if not correctness_test:
        measure.append(result_filename)

    rows: list[dict[str, Any]] = []
    bandwidth = 0.0
    for name in dict.fromkeys(map(str, mode or _DEFAULT_MODES)):
        largest = max(2, *(case.batch_size for case in cases))
        engine = common.load(model, f"{name}: loading {model}", max_batch=largest, **options, **MODES[name])
        if plot_file and not isinstance(engine.model, Decoder):
            raise GraphcompError("--plot draws the floor, which is known only for graphcomp's own decoder.")
        if correctness_test:
            _show_outputs(name, engine, cut_len, cases[0].output_len)
        else:
            bandwidth = bandwidth or measure.read_bandwidth(engine.device)
            for case in _fitting(engine, cases):
                with common.progress(f"{name}: compiling and timing {case}"):
                    row = {"run_name": run_name, "model": model, "mode": name}
                    rows.append(row | _measure(engine, case, runs, bandwidth))
                measure.append(result_filename, rows[-1])
        del engine
        gc.collect()  # the next mode needs the memory

    if rows:
        title = f"{model}, {rows[0]['dtype']}, {rows[0]['device']}"
        common.results.print(_table(title, rows, bandwidth))
        if plot_file and (panels := _panels(rows)):
            plot.draw(plot_file, f"Decode step in ms\n{title}", panels, highlight=["auto", "full"])


def _fitting(engine: Engine, cases: list[Case]) -> list[Case]:
    cache, fitting = engine._scheduler.runner.cache, []
    for case in cases:
        length = case.input_len + case.output_len
        if length > engine.max_length:
            common.messages.print(f"Skipping {case}: --max-length is {engine.max_length}.")
        elif case.batch_size * -(-length // cache.block_size) > cache.blocks:
            size = cache.blocks * cache.block_size
            common.messages.print(f"Skipping {case}: --cache-tokens is {size}.")
        else:
            fitting.append(case)
    if not fitting:
        raise GraphcompError("No case fits. Choose smaller ones, or raise --max-length and --cache-tokens.")
    return fitting


def _measure(engine: Engine, case: Case, runs: int, bandwidth: float) -> dict[str, Any]:
    batch_size, input_len, output_len = case
    generate = measure.generator(engine, batch_size, input_len)
    measure.warm(generate, output_len)
    row: dict[str, Any] = {
        **measure.machine(engine.device),
        "dtype": str(engine.dtype).removeprefix("torch."),
        **case._asdict(),
        **measure.time_generate(generate, output_len, runs),
    }
    if engine.tokens_per_round:  # with a drafter, a step is no fixed number of tokens
        return row
    prefill, decodes = _time_steps(engine, case)
    row["prefill_latency"], row["total_latency"] = prefill, prefill + sum(decodes)
    row["prefill_throughput"] = batch_size * input_len / prefill
    row["overall_throughput"] = batch_size * (input_len + output_len) / row["total_latency"]
    if decodes:
        row["median_decode_latency"] = statistics.median(decodes)
        row["median_decode_throughput"] = batch_size / row["median_decode_latency"]
    runner, cached = engine._scheduler.runner, input_len + output_len // 2
    is_sparse = isinstance(runner.pool.backend, DoubleSparsityBackend)  # which reads less than the floor
    if decodes and isinstance(model := engine.model, Decoder) and not is_sparse:
        read = measure.step_bytes(model.config, engine.dtype, batch_size, cached, runner.cache.kv_dtype)
        row["read_bandwidth"] = bandwidth
        row["floor_latency"] = read / bandwidth
        row["floor_share"] = row["floor_latency"] / row["generate_step_latency"]
    return row


def _time_steps(engine: Engine, case: Case) -> tuple[float, list[float]]:
    """The prefill and each decode step, with the device idle before and after."""
    batch_size, input_len, output_len = case
    prompts = measure.random_prompts(engine._model.vocab_size, batch_size, input_len)
    requests = engine._requests(prompts, Settings(max_new_tokens=output_len, ignore_eos=True))
    scheduler = engine._scheduler

    def advance(cached: int) -> None:
        while requests[-1].cached < cached:
            scheduler.step(mix=False)
        measure.synchronize(engine.device)

    scheduler.submit(*requests)
    measure.synchronize(engine.device)
    prefill, *decodes = (measure.seconds(advance, input_len + step) for step in range(output_len))
    scheduler.step()  # collects the last tokens
    return prefill, decodes


def _show_outputs(name: str, engine: Engine, cut_len: int, output_len: int) -> None:
    """Print the logits after the start of each prompt and after its rest, then the continuation."""
    prompts = (
        _TEST_PROMPTS
        if engine._tokenizer.exists
        else measure.random_prompts(engine._model.vocab_size, 2, 2 * cut_len)
    )
    with common.progress(f"{name}: compiling"):
        completions = engine.generate(prompts, max_new_tokens=output_len)
    requests = engine._requests(prompts, Settings(max_new_tokens=1))
    pages = Pages(engine._scheduler.runner.pool)
    for request, prompt, completion in zip(requests, prompts, completions, strict=True):
        if cut_len >= len(request.prompt):
            raise GraphcompError(f"--cut-len must be below the prompt's {len(request.prompt)} tokens.")
        common.results.print(f"{name}: {prompt}", style="bold")
        with engine._scheduler.paused() as runner:
            pages.take(request)
            for stage, count in (("prefill", cut_len), ("extend", len(request.prompt) - cut_len)):
                logits = runner.model.head(runner.hidden([request], [count], None)[-1:])
                common.results.print(f"  {stage}, top logits: {_largest(logits[0])}")
            pages.release(request)
        common.results.print(f"  decode: {completion.text or completion.token_ids!r}")


def _largest(logits: torch.Tensor) -> str:
    values, tokens = logits.topk(min(4, len(logits)))
    return ", ".join(
        f"{token}: {value:.4f}" for token, value in zip(tokens.tolist(), values.tolist(), strict=True)
    )


def _by_case(rows: list[dict[str, Any]]) -> dict[Case, list[dict[str, Any]]]:
    cases: dict[Case, list[dict[str, Any]]] = {}
    for row in rows:
        cases.setdefault(Case(*(row[size] for size in Case._fields)), []).append(row)
    return cases


def _table(title: str, rows: list[dict[str, Any]], bandwidth: float) -> Table:
    times = {
        "prefill\nsynced": "prefill_latency",
        "decode\nsynced": "median_decode_latency",
        "first\ntoken": "first_token_latency",
        "decode\nstep": "generate_step_latency",
    }
    caption = f"Times in ms. The floor reads the weights and KV cache at {bandwidth / 1e9:,.0f} GB/s."
    labels, figures = ["batch, in, out", "mode"], [*times, "share of\nfloor"]
    table = common.table(labels, figures, title=title, caption=caption, collapse_padding=True)
    for case, results in _by_case(rows).items():
        for row in results:
            table.add_row(
                ", ".join(map(str, case)) if row is results[0] else "",
                row["mode"],
                *(f"{1e3 * row[field]:.2f}" if field in row else "" for field in times.values()),
                f"{row['floor_share']:.0%}" if "floor_share" in row else "",
            )
    return table


def _panels(rows: list[dict[str, Any]]) -> list[plot.Panel]:
    panels = []
    for case, results in _by_case([row for row in rows if "floor_latency" in row]).items():
        seconds = {row["mode"]: row["generate_step_latency"] for row in results}
        panels.append(plot.Panel(str(case), seconds, results[0]["floor_latency"]))
    return panels
