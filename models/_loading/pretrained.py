"""Load a checkpoint into one of transformers' models, floating or quantised."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops

from graphcomp._errors import GraphcompError
from graphcomp.models._architectures.contract import CausalLM
from graphcomp.models._architectures.hf.adapter import TransformersLM
from graphcomp.models._architectures.hf.parts import Unserved
from graphcomp.models._loading.fields import Fields
from graphcomp.models._loading.formats import read_declaration
from graphcomp.models._loading.hf import auto_class
from graphcomp.models._loading.plan import Plan
from graphcomp.models._loading.quantization import WeightOptions
from graphcomp.models._loading.tensors import Tensors


def load(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype | None,
    options: WeightOptions,
    *,
    dummy_weights: bool = False,
) -> Any:
    """By default the dtype is the checkpoint's."""
    auto, declaration = auto_class(folder), read_declaration(Fields.read(folder / "config.json"), folder)
    with _explaining(folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        for each in (config, config.get_text_config()):  # or transformers would look for the writer's package
            vars(each).pop("quantization_config", None)
        dtype, plan = dtype or config.dtype or torch.float32, None
        options.check_dtype(dtype)
        if declaration or options.quantize:
            with torch.device("meta"), meta_device_safe_creation_ops():
                shell = auto.from_config(config, dtype=dtype)
            tensors = None if dummy_weights else Tensors(folder, as_stored=True)
            plan = Plan(shell, tensors, declaration, options, device)

        how = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        if dummy_weights:
            with device, torch.random.fork_rng([device] * (device.type == "cuda")):
                torch.manual_seed(0)
                model, report = plan.random_model() if plan else auto.from_config(config, dtype=dtype), {}
        elif plan:
            how |= {"config": shell.config, "generation_config": _generation_config(folder)}
            model, report = type(shell).from_pretrained(None, state_dict=plan.state_dict(), **how)
            model.name_or_path = model.config.name_or_path = str(folder)
        else:
            model, report = auto.from_pretrained(folder, use_safetensors=True, **how)

    if missing := report.get("missing_keys"):
        raise GraphcompError(
            f"{folder} lacks the tensor {min(missing)}. Check that config.json belongs to it."
        )
    if misshapen := report.get("mismatched_keys"):
        name, found, wanted = min(misshapen)
        raise GraphcompError(
            f"{folder}: {name} has shape {list(found)}, but config.json implies {list(wanted)}. "
            "Check that the two belong to the same model."
        )
    # Whatever lies beside a weight in a file that does not declare it may be the weight's scale.
    if scales := [name for name in report.get("unexpected_keys", ()) if "weight_scale" in name and not plan]:
        raise GraphcompError(
            f"{folder} holds {min(scales)}, but its config.json has no quantization_config. "
            "Check that the two belong to the same model."
        )
    if plan:
        plan.quantize(model.requires_grad_(False))
    return model.to(device).eval()


def serve(model: Any) -> CausalLM:
    """For the Engine, which never calls the model as stock."""
    try:
        served = TransformersLM(model.requires_grad_(False))
    except Unserved as reason:
        raise GraphcompError(f"The Engine cannot run {type(model).__name__}, because {reason}.") from None
    served.switch_for_good()
    return served


def _generation_config(folder: Path) -> Any:
    if (folder / "generation_config.json").exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    return None


@contextlib.contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, GraphcompError, Warning):
        raise
    except Exception as error:  # its errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise GraphcompError(f"transformers could not load {folder}: {reason}") from error
