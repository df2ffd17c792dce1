"""What the commands share: the consoles, and the options that choose and place a model."""

from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.status import Status
from rich.text import Text
from typer.core import TyperCommand

from graphcomp._cli.other_models import OtherModel
from graphcomp.models import Engine
from graphcomp.models._config import is_known_family
from graphcomp.models._files import locate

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
    Literal["triton", "torch"] | None,
    model_option(help="The attention backend. Default: triton on a GPU, torch on a CPU."),
]


def progress(activity: str) -> Status:
    """A spinner on a terminal, and a plain line in a log."""
    if not messages.is_terminal:
        messages.print(activity, soft_wrap=True)
    return messages.status(Text(activity))


def load(model: str, activity: str, **options: Any) -> Engine | OtherModel:
    """The Engine, if it has the model's architecture. The options are `Engine.from_pretrained`'s."""
    folder = locate(model, weights=False)
    if not is_known_family(folder):
        messages.print(f"{activity} with transformers", soft_wrap=True)
        return OtherModel(model, folder, **options)
    folder = locate(model, weights=not options["dummy_weights"])  # a download draws its own progress bars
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
