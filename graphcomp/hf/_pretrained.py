"""`from_pretrained`: load a checkpoint with the Engine's readers, and optimise the model."""

import os
from typing import Any

import torch

from graphcomp._options import Options
from graphcomp.hf._api import optimize
from graphcomp.models._engine.engine import _device, _dtype
from graphcomp.models._loading import pretrained
from graphcomp.models._loading.files import locate
from graphcomp.models._loading.quantization import WeightOptions


def from_pretrained(
    name_or_dir: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    **options: Any,
) -> Any:
    """An optimised transformers model, from a floating or a quantised checkpoint in a folder or on the hub.

    Args:
        device: By default the GPU, if there is one.
        dtype: By default the checkpoint's on a GPU, and float32 on a CPU.
        quantize: A scheme of docs/quantization.md, to quantise a floating checkpoint as it loads.
        group_size: The input channels that share a weight scale in that scheme.
        options: Those of `optimize`.
    """
    Options.parse(options)  # a mistake is refused before anything is downloaded
    weights, device = WeightOptions(quantize=quantize, group_size=group_size), _device(device)
    dtype = _dtype(dtype) or (None if device.type == "cuda" else torch.float32)
    folder = locate(name_or_dir, weights=True)
    # Weights made in inference mode could never be updated outside it.
    with torch.inference_mode(False), torch.no_grad():
        model = pretrained.load(folder, device, dtype, weights)
    return optimize(model, **options)
