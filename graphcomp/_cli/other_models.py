"""For the commands: a model that the Engine lacks, loaded by transformers and run by `graphcomp.hf`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import graphcomp
from graphcomp._errors import GraphcompError
from graphcomp.models._engine.engine import _device
from graphcomp.models._engine.features import Features
from graphcomp.models._engine.request import Settings
from graphcomp.models._extras import require
from graphcomp.models._loading.config import DTYPES, MIXTURES, read_config
from graphcomp.models._loading.fields import Fields
from graphcomp.models._options import whole
from graphcomp.models._text import Tokenizer, Transcript

_ENGINE_ONLY = (
    "cache_tokens",
    "attention",
    "prefill_chunk",
    "tensor_parallel",
    *(f.name for f, _ in Features.keywords()),
)


class _Stopped(Exception):
    """The text has reached a stop string."""


class OtherModel:
    def __init__(
        self,
        name: str,
        folder: Path,
        *,
        device: str | None = None,
        dtype: str | None = None,
        dummy_weights: bool = False,
        max_length: int | None = None,
        max_batch: int | None = None,  # its cache grows to fit any batch
        **options: Any,
    ) -> None:
        """`folder` holds the config and the tokenizer. The weights are fetched by `name`."""
        family = Fields.read(folder / "config.json").get("model_type")
        for option in _ENGINE_ONLY:
            if option in options:
                if family in MIXTURES:
                    read_config(folder)  # names the setting for which the Engine refuses this one
                raise GraphcompError(f"{option} needs the Engine, which lacks {family!r}. Run without it.")
        self.device = _device(device)
        self.model = _load(name, family, self.device, dtype, dummy_weights)
        self.dtype, self._tokenizer = self.model.dtype, Tokenizer(folder)
        self.vocab_size = self.model.get_input_embeddings().weight.shape[0]
        most = getattr(self.model.config.get_text_config(), "max_position_embeddings", 2**31)
        self.max_length = (
            most if max_length is None else whole("For this model, max_length", max_length, 2, most)
        )
        # The commands' options mean what they do for the Engine, so the model's own defaults are dropped.
        ends = self.model.generation_config.eos_token_id
        self.model.generation_config = type(self.model.generation_config)(eos_token_id=ends, pad_token_id=0)
        self._is_stock = options.get("mode") == "none" and not options.get("compiler", True)
        if not self._is_stock:
            graphcomp.hf.optimize(self.model, **options)  # type: ignore[attr-defined]

    def stats(self) -> dict[str, Any]:
        return {} if self._is_stock else {"model": graphcomp.stats(self.model)}

    def generate(self, prompts: Sequence[Sequence[int]], **settings: Any) -> list[list[int]]:
        """The new tokens of equally long prompts. The settings are transformers'."""
        ids = torch.tensor(prompts, device=self.device)
        tokens = self.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        return tokens[:, ids.shape[1] :].tolist()

    def stream(self, prompt: str | list[int], settings: Settings, show: Callable[[str], None]) -> None:
        """Call `show` with the text of each new token."""
        ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if len(ids) >= self.max_length:
            raise GraphcompError(
                f"The prompt is too long: it has {len(ids):,} tokens. The limit is {self.max_length - 1:,}."
            )
        most = min(settings.max_new_tokens, self.max_length - len(ids))
        given: dict[str, Any] = {"max_new_tokens": most, "do_sample": settings.temperature > 0}
        if given["do_sample"]:
            given |= {"temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p}
        streamer = _Streamer(Transcript(self._tokenizer, settings.stop_strings, ids), show)
        with (
            torch.random.fork_rng([self.device] * (self.device.type == "cuda")),
            contextlib.suppress(_Stopped),
        ):
            torch.manual_seed(torch.seed() if settings.seed is None else settings.seed)
            self.generate([ids], streamer=streamer, **given)


class _Streamer:
    def __init__(self, transcript: Transcript, show: Callable[[str], None]) -> None:
        self._transcript, self._show = transcript, show
        self._tokens: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1:  # the prompt comes first, with a dimension more
            self._tokens += tokens.tolist()
            self._show(self._read(final=False))
            if self._transcript.stopped:
                raise _Stopped

    def end(self) -> None:
        if held_back := self._read(final=True):
            self._show(held_back)

    def _read(self, *, final: bool) -> str:
        shown = len(self._transcript.text)
        self._transcript.read(self._tokens, len(self._tokens), final=final)
        return self._transcript.text[shown:]


def _load(name: str, family: str, device: torch.device, dtype: str | None, dummy_weights: bool) -> Any:
    transformers = require("transformers")
    configs, models = transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal = family in configs and configs[family] in models
    if not is_causal or not models[configs[family]].is_backend_compatible():
        raise GraphcompError(
            f"model_type {family!r} is not supported. graphcomp runs the causal LMs of transformers that use "
            "its attention interface."
        )
    loader, path = transformers.AutoModelForCausalLM, Path(name).expanduser()
    source = path if path.is_dir() else name
    try:
        config = transformers.AutoConfig.from_pretrained(source)
        chosen = DTYPES[dtype] if dtype else (device.type == "cuda" and config.dtype) or torch.float32
        if dummy_weights:
            with device:
                return loader.from_config(config, dtype=chosen).eval()
        model, report = loader.from_pretrained(
            source, dtype=chosen, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # its errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise GraphcompError(f"transformers could not load {name}: {reason}") from None
    if missing := report["missing_keys"]:
        raise GraphcompError(
            f"The checkpoint {name} lacks {min(missing)}. Check that config.json belongs to it."
        )
    return model.to(device)
