"""Load a checkpoint that our own decoder cannot run, with transformers."""

from pathlib import Path
from typing import Any

import torch

from graphcomp._errors import GraphcompError
from graphcomp.models._architectures.contract import CausalLM
from graphcomp.models._extras import require
from graphcomp.models._loading.fields import Fields


def auto_class(folder: Path) -> Any:
    """The class that loads this checkpoint. It reads only config.json, so a model is refused undownloaded."""
    transformers, family = require("transformers"), Fields.read(folder / "config.json").get("model_type")
    from graphcomp.models._architectures.hf.checks import uses_attention_interface  # it needs transformers

    if family in (configs := transformers.CONFIG_MAPPING):
        for auto, models in (
            (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
            (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        ):
            if configs[family] in models and uses_attention_interface(models[configs[family]]):
                return auto
    raise GraphcompError(
        f"model_type {family!r:.80} is not supported. graphcomp runs the causal LMs of transformers that use "
        "its attention interface."
    )


def load(folder: Path, device: torch.device, dtype: torch.dtype | None, *, dummy_weights: bool) -> CausalLM:
    """By default the dtype is the checkpoint's."""
    auto = auto_class(folder)
    from graphcomp.models._architectures.hf.adapter import TransformersLM  # these import transformers
    from graphcomp.models._architectures.hf.parts import Unserved

    try:
        config = require("transformers").AutoConfig.from_pretrained(folder)
        dtype, missing = dtype or config.dtype or torch.float32, ()
        if dummy_weights:
            with device, torch.random.fork_rng([device] * (device.type == "cuda")):
                torch.manual_seed(0)
                model = auto.from_config(config, dtype=dtype)
        else:
            model, report = auto.from_pretrained(
                folder, dtype=dtype, use_safetensors=True, output_loading_info=True
            )
            missing = report["missing_keys"]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # its errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise GraphcompError(f"transformers could not load {folder}: {reason}") from None
    if missing:
        raise GraphcompError(
            f"{folder} lacks the tensor {min(missing)}. Check that config.json belongs to it."
        )
    try:
        served = TransformersLM(model.to(device).eval().requires_grad_(False))
    except Unserved as reason:
        raise GraphcompError(f"The Engine cannot run {type(model).__name__}, because {reason}.") from None
    served.switch_for_good()
    return served
