"""Find the class of transformers that loads a checkpoint."""

from pathlib import Path
from typing import Any

from graphcomp._errors import GraphcompError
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
