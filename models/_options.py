"""How a feature declares its options: as fields of a frozen dataclass, each with a line of help."""

import dataclasses
from typing import Any


def option(default: Any, help: str) -> Any:
    """A keyword of `Engine.from_pretrained`, which is also a flag of the commands."""
    return dataclasses.field(default=default, metadata={"help": help})
