"""The flags with which the latency commands choose their cases, and name and store their results."""

import itertools
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer


class Case(NamedTuple):
    """The fields are named as in a result line."""

    batch_size: int
    input_len: int
    output_len: int

    def __str__(self) -> str:
        return f"batch {self.batch_size}, {self.input_len} in, {self.output_len} out"


def _sizes(help: str, default: int) -> Any:
    return typer.Option(min=1, help=f"{help} One or more.", show_default=str(default))


BatchSizes = Annotated[list[int] | None, _sizes("Requests at once.", 1)]
InputLens = Annotated[list[int] | None, _sizes("Tokens in each prompt.", 1024)]
OutputLens = Annotated[list[int] | None, _sizes("Tokens to generate.", 16)]
RunName = Annotated[str, typer.Option(help="A label for the result lines.")]
ResultFile = Annotated[Path, typer.Option(help="JSON lines are added to it.")]


def cases(batch_size: BatchSizes, input_len: InputLens, output_len: OutputLens) -> list[Case]:
    sizes = itertools.product(batch_size or [1], input_len or [1024], output_len or [16])
    return [Case(*each) for each in sizes]
