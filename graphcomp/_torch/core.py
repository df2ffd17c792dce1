"""Private parts of eager torch. Importing this loads neither Dynamo nor Inductor."""

import torch


def unregister(library: torch.library.Library) -> None:
    library._destroy()
