"""`graphcomp calibrate`: measure a model on a text, for the int8 cache and for Double Sparsity.

All that can be refused is refused before the weights are loaded.
"""

import os
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from graphcomp._cli import common
from graphcomp._errors import GraphcompError, file_errors
from graphcomp.models._architectures.decoder import Decoder
from graphcomp.models._loading.calibration import LEAST_TOKENS, blocks_of, measure
from graphcomp.models._loading.calibration_files import digest, encode_channels, encode_scales
from graphcomp.models._loading.config import lacks, read_config
from graphcomp.models._loading.files import locate
from graphcomp.models._options import whole
from graphcomp.models._text import Tokenizer

_SCALES, _CHANNELS = Path("kv-scales.safetensors"), Path("channels.json")
_MAX_TOKENS = 2**20
_CHARACTERS_PER_TOKEN = 16  # several times what text has, and it spares reading all of a large file
_WEIGHTS_ONLY: dict[str, Any] = {"cache_tokens": 2, "attention": "torch", "compiler": None, "mode": "none"}


def calibrate(
    model: common.Model,
    textfile: Annotated[Path, typer.Argument(help="UTF-8 text like what the model will read.")],
    scales: Annotated[Path, typer.Option(help="Where to write the int8 scales.")] = _SCALES,
    channels: Annotated[Path, typer.Option(help="Where to write the channel rankings.")] = _CHANNELS,
    tokens: Annotated[int, typer.Option(help="Read at most this many tokens of the text.")] = 32_768,
    zero_points: Annotated[
        bool, typer.Option("--zero-points", help="Give each channel a zero point.")
    ] = False,
    device: common.Device = None,
    dtype: common.Dtype = None,
    dummy_weights: common.DummyWeights = False,
) -> None:
    """Write the scales of an int8 KV cache, and the channel rankings of Double Sparsity."""
    text = _read(textfile, whole("--tokens", tokens, LEAST_TOKENS, _MAX_TOKENS) * _CHARACTERS_PER_TOKEN)
    if len({path.resolve() for path in (textfile, scales, channels)}) < 3:
        raise GraphcompError(
            f"The text, --scales and --channels must be three files, got {textfile}, {scales} and {channels}."
        )
    for path in (scales, channels):
        if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
            raise GraphcompError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
    folder = locate(model, weights=False)
    if lacking := lacks(folder):
        raise GraphcompError(f"Calibration is for the models of graphcomp's own decoder. {lacking}")
    config = read_config(folder)
    blocks = blocks_of(text, Tokenizer(folder), config, tokens)

    loading: dict[str, Any] = {"device": device, "dtype": dtype, "dummy_weights": dummy_weights}
    engine = common.load(model, f"Loading {model}", **loading, **_WEIGHTS_ONLY)
    with common.progress(f"Reading {sum(map(len, blocks)):,} tokens"):
        statistics = measure(cast(Decoder, engine.model), blocks)

    model_digest = digest(config, folder, dummy_weights)
    for path, content, use in (
        (scales, encode_scales(statistics, zero_points, model, model_digest), "--kv-dtype int8 --kv-scales"),
        (channels, encode_channels(statistics, model, model_digest), "--attention double-sparsity"),
    ):
        with file_errors(f"write {path}"):
            path.write_bytes(content)
        common.results.print(f"Wrote {path}, for {use}", soft_wrap=True)


def _read(path: Path, characters: int) -> str:
    try:
        with file_errors(f"read {path}"), path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except UnicodeDecodeError as error:
        raise GraphcompError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
