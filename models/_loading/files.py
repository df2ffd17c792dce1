"""Find a model's files, in a folder or on the Hugging Face hub. Only files that we read are downloaded."""

import os
from pathlib import Path
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._extras import require
from graphcomp.models._loading.config import lacks, read_config
from graphcomp.models._loading.fields import Fields
from graphcomp.models._loading.formats import SIDE_FILES, read_declaration
from graphcomp.models._loading.hf import auto_class

_SETTINGS = ["config.json", "generation_config.json", *SIDE_FILES]
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
PICKLE = "pytorch_model.bin"


def locate(name_or_dir: str | os.PathLike[str], *, weights: bool, is_draft: bool = False) -> Path:
    """The folder of a model, downloaded if need be. Its weights are fetched only if `weights`.

    A drafter may be a head, whose config.json describes no whole model, and whose weights may be pickled.
    """
    if not isinstance(name_or_dir, str | os.PathLike) or not name_or_dir:
        raise GraphcompError(f"A model is a folder or a name on the Hugging Face hub, got {name_or_dir!r}.")
    name = os.path.expanduser(name_or_dir)
    if os.path.isdir(name):
        return Path(name)
    if os.path.exists(name):
        raise GraphcompError(f"{name} is a file. Pass the folder that holds config.json.")
    if isinstance(name_or_dir, os.PathLike) or name.startswith(".") or os.path.isabs(name):
        raise GraphcompError(f"There is no folder {name}. Pass one that holds config.json, or a hub name.")

    folder = _download(name, _SETTINGS + _TOKENIZER, quiet=True)
    if weights and not _has_weights(folder):
        if not is_draft:  # refuse an unsupported model before its weights are fetched
            (auto_class if lacks(folder) else read_config)(folder)
            read_declaration(Fields.read(folder / "config.json"), folder)
        folder = _download(name, _SETTINGS + _TOKENIZER + _WEIGHTS, quiet=False)
        if is_draft and not _has_safetensors(folder):
            return _download(name, [PICKLE], quiet=False)
        if others := [path.name for path in shards(folder) if not path.exists()]:
            folder = _download(name, others, quiet=False)  # the index may name any file, such as of scales
    return folder


def shards(folder: Path) -> list[Path]:
    single, index = folder / _WEIGHTS[0], folder / _WEIGHTS[1]
    if single.exists():
        return [single]
    if not index.exists():
        raise GraphcompError(
            f"{folder} holds neither {single.name} nor {index.name}. Save the model as safetensors, "
            "or ask for random weights (dummy_weights=True, --dummy-weights)."
        )
    fields = Fields.read(index)
    names = Fields(fields.get("weight_map"), f"{index}: weight_map").values.values()
    if any(not isinstance(name, str) or Path(name).name != name for name in names):
        raise fields.wrong("weight_map", "a map from tensors to files in the same folder")
    return [folder / name for name in sorted(set(names))]


def is_pickled(folder: Path) -> bool:
    return (folder / PICKLE).exists() and not _has_safetensors(folder)


def _has_safetensors(folder: Path) -> bool:
    return any((folder / name).exists() for name in _WEIGHTS[:2])


def _has_weights(folder: Path) -> bool:
    return _has_safetensors(folder) and all(map(Path.exists, shards(folder)))


def _download(name: str, files: list[str], *, quiet: bool) -> Path:
    hub = require("huggingface_hub")

    class Hidden(require("huggingface_hub.utils").tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    try:
        return Path(hub.snapshot_download(name, allow_patterns=files, tqdm_class=Hidden if quiet else None))
    except Exception as error:  # the client's errors share no base class
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise GraphcompError(
            f"{name!r} is not a folder, and the Hugging Face hub did not supply it ({reason}). "
            "Check the name and the connection; for a private or gated model, run `hf auth login`."
        ) from None
