"""What the commands share: the consoles, and the options that choose and place a model."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, get_args

import typer
from rich.console import Console
from rich.status import Status
from rich.text import Text
from typer.core import TyperCommand

from graphcomp._cli import gpu
from graphcomp.models import Engine
from graphcomp.models._engine.features import AttentionName, Features
from graphcomp.models._loading.files import locate

# Names and generated text pass through these, so they interpret nothing.
results = Console(markup=False, emoji=False, highlight=False)
messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def model_option(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Model")


Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")]
Device = Annotated[str | None, model_option(help="cpu, cuda or cuda:N. Default: the GPU if there is one.")]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None,
    model_option(help="Default: the checkpoint's on a GPU, float32 on a CPU."),
]
DummyWeights = Annotated[bool, model_option("--dummy-weights", help="Random weights; config.json is enough.")]
MaxLength = Annotated[int | None, model_option(help="The most tokens in one request, its prompt included.")]
CacheTokens = Annotated[int | None, model_option(help="The size of the KV cache, in tokens.")]
Attention = Annotated[
    AttentionName | None,
    model_option(help="The attention backend. Default: triton on a GPU, torch on a CPU."),
]


def _compiler_option(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Compiler")


def _flags(
    *,
    device: Device = None,
    dtype: Dtype = None,
    dummy_weights: DummyWeights = False,
    max_length: MaxLength = None,
    cache_tokens: CacheTokens = None,
    max_batch: Annotated[int | None, model_option(help="The most requests that run at once.")] = None,
    prefill_chunk: Annotated[int | None, model_option(help="The most tokens that one step reads.")] = None,
    attention: Attention = None,
    compiler: Annotated[
        Literal["inductor", "eager", "none"],
        _compiler_option("eager only traces and splits; none skips both."),
    ] = "inductor",
    mode: Annotated[
        Literal["auto", "full", "piecewise", "none"], _compiler_option("Which CUDA graphs to record.")
    ] = "auto",
    fusion: Annotated[bool, _compiler_option("Use graphcomp's fused kernels.")] = True,
) -> None:
    """The Engine's own keywords, as flags."""


def engine_flags(*, without: Collection[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the Engine's keywords as flags. Those that differ from their defaults reach it as
    `**options`, for `load` or `Engine.from_pretrained`."""
    flags = dict(inspect.signature(_flags).parameters)
    for field, kind in Features.keywords():
        flag = typer.Option(help=field.metadata["help"], rich_help_panel="Features")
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


def load(model: str, activity: str, **options: Any) -> Engine:
    """The options are `Engine.from_pretrained`'s."""
    check_gpu(options.get("device"))
    folder = locate(model, weights=not options.get("dummy_weights"))  # a download draws its own progress bars
    with progress(activity):
        return Engine.from_pretrained(folder, **options)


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
