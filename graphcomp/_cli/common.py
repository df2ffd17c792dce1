"""What the commands share: the consoles, and the options that choose and place a model."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from rich import box
from rich.console import Console
from rich.status import Status
from rich.table import Column, Table
from rich.text import Text
from typer.core import TyperCommand

from graphcomp._cli import gpu
from graphcomp.models import Engine
from graphcomp.models._engine.features import AttentionName, Features
from graphcomp.models._loading.files import locate

# Names and generated text pass through these, so they interpret nothing.
results = Console(markup=False, emoji=False, highlight=False)
messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def option(panel: str, help: str, *names: str, **limits: Any) -> Any:
    """A flag that `--help` lists under the heading `panel`."""
    return typer.Option(*names, help=help, rich_help_panel=panel, **limits)


_model, _compiler = functools.partial(option, "Model"), functools.partial(option, "Compiler")


Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")]
Device = Annotated[str | None, _model("cpu, cuda or cuda:N. Default: the GPU if there is one.")]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None,
    _model("Default: the checkpoint's on a GPU, float32 on a CPU."),
]
DummyWeights = Annotated[bool, _model("Random weights; config.json is enough.", "--dummy-weights")]
CacheTokens = Annotated[int | None, _model("The size of the KV cache, in tokens.")]
Attention = Annotated[
    AttentionName | None, _model("The attention backend. Default: triton on a GPU, torch on a CPU.")
]


def _flags(
    *,
    device: Device = None,
    dtype: Dtype = None,
    dummy_weights: DummyWeights = False,
    max_length: Annotated[int | None, _model("The most tokens in one request, its prompt included.")] = None,
    cache_tokens: CacheTokens = None,
    max_batch: Annotated[int | None, _model("The most requests that run at once.")] = None,
    prefill_chunk: Annotated[int | None, _model("The most tokens that one step reads.")] = None,
    attention: Attention = None,
    compiler: Annotated[
        Literal["inductor", "eager", "none"],
        _compiler("eager only traces and splits; none skips both."),
    ] = "inductor",
    mode: Annotated[
        Literal["auto", "full", "piecewise", "none"], _compiler("Which CUDA graphs to record.")
    ] = "auto",
    fusion: Annotated[bool, _compiler("Use graphcomp's fused kernels.")] = True,
) -> None:
    """The Engine's own keywords, as flags."""


def engine_flags(*, without: Collection[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the Engine's keywords as flags. Those that differ from their defaults reach it as
    `**options`, for `load` or `Engine.from_pretrained`."""
    flags = dict(inspect.signature(_flags).parameters)
    for field, kind in Features.keywords():
        flag = option("Features", field.metadata["help"])
        flags[field.name] = inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[_as_flag(kind), flag],
        )
    flags = {name: flag for name, flag in flags.items() if name not in without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def with_flags(**given: Any) -> None:
            given = {
                name: value
                for name, value in given.items()
                if name not in flags or value != flags[name].default
            }
            if given.get("compiler") == "none":
                given["compiler"] = None
            command(**given)

        own = [
            each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD
        ]
        with_flags.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
        with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
        return with_flags

    return decorate


def _as_flag(kind: Any) -> Any:
    """A keyword that takes text among other things, such as a path, takes only text as a flag."""
    return str | None if str in get_args(kind) else kind


def progress(activity: str) -> Status:
    """A spinner on a terminal, and a plain line in a log."""
    if not messages.is_terminal:
        messages.print(activity, soft_wrap=True)
    return messages.status(Text(activity))


@functools.cache  # a command may load several times
def check_gpu(device: str | None) -> None:
    """Call it before a model is loaded on `device`."""
    if device != "cpu" and (why := gpu.why_unusable()):
        outcome = "" if device else ", so the model runs on the CPU"
        warning = f"This machine has an NVIDIA GPU that torch cannot use{outcome}. {why}"
        messages.print(Text.assemble(("Warning: ", "bold yellow"), warning), soft_wrap=True)


def fetch(model: str, **options: Any) -> Path:
    """The folder of a model that is about to be loaded with these options of `Engine.from_pretrained`."""
    check_gpu(options.get("device"))
    return locate(model, weights=not options.get("dummy_weights"))


def load(model: str, activity: str, **options: Any) -> Engine:
    folder = fetch(model, **options)  # a download draws its own progress bars
    with progress(activity):
        return Engine.from_pretrained(folder, **options)


def table(labels: Collection[str], figures: Collection[str], **settings: Any) -> Table:
    """An empty table with these headings: columns of text, then columns of numbers."""
    columns = (Column(heading, justify="right") for heading in figures)
    return Table(*labels, *columns, box=box.SIMPLE_HEAD, **settings)


class ListCommand(TyperCommand):
    """Reads `--batch-size 1 8` as `--batch-size 1 --batch-size 8`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for option in self.params if option.multiple for name in option.opts}
        spelled: list[str] = []
        for argument in args:
            if len(spelled) > 1 and spelled[-2] in lists and not argument.startswith("-"):
                spelled.append(spelled[-2])
            spelled.append(argument)
        return super().parse_args(ctx, spelled)
