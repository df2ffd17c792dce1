"""How a checkpoint declares that it is quantised: in config.json, or in a file beside it.

A declaration gives each of the checkpoint's modules an encoding. What we cannot run is refused by name.
"""

import re
from collections.abc import Callable
from pathlib import Path

from graphcomp._errors import GraphcompError
from graphcomp.models._architectures.quantized import Declaration, Encoding
from graphcomp.models._loading.compressed import FP8_BLOCK, group_size_of, read_compressed_tensors
from graphcomp.models._loading.fields import Fields

SIDE_FILES = _MODELOPT, _GPTQ, _AWQ = "hf_quant_config.json", "quantize_config.json", "quant_config.json"

_EVERY_MODULE = re.compile("")
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size", "method": "quant_method"}


def read_declaration(config: Fields, folder: Path) -> Declaration | None:
    if config.get("quantization_config") is None:
        config = config.section("text_config")
    fields, is_declared = config.section("quantization_config"), config.get("quantization_config") is not None
    method = fields.get("quant_method")
    # Beside that file, config.json may describe the FP8 linears alone.
    if (folder / _MODELOPT).exists() and method in (None, "fp8", "modelopt"):
        return _read_modelopt(Fields.read(folder / _MODELOPT).section("quantization"))
    # These writers keep a file of their own, and config.json may repeat all of it, a part, or none.
    for name, writer in ((_GPTQ, "gptq"), (_AWQ, "awq")):
        if (folder / name).exists() and method in (None, writer):
            beside = Fields.read(folder / name)
            values = {_SYNONYMS.get(key, key): value for key, value in beside.values.items()}
            source = fields.source if is_declared else beside.source
            fields, is_declared = Fields({"quant_method": writer} | values | fields.values, source), True
            break
    return _READERS[fields.one_of("quant_method", tuple(_READERS))](fields) if is_declared else None


def _read_awq(fields: Fields) -> Declaration:
    for name in ("version", "format", "checkpoint_format"):
        Fields({name: str(fields.get(name, "gemm")).lower()}, fields.source).choice(name, ("gemm",))
    if fields.get("backend") == "llm-awq":  # it packs otherwise, whatever the version says
        fields.choice("backend", ("autoawq",))
    fields.choice("bits", (4,))
    fields.choice("zero_point", (True,))
    encoding = Encoding("w4a16", group_size_of(fields, "w4a16", 128), "awq", zero_points=True)
    return Declaration(_skipped(fields), {}, ((_EVERY_MODULE, encoding),))


def _read_gptq(fields: Fields) -> Declaration:
    patterns: list[tuple[re.Pattern[str], Encoding | None]] = []
    dynamic = fields.section("dynamic")
    for key in dynamic.values:  # an expression after "-:" skips its modules, and any other changes settings
        if key.startswith("-:"):
            patterns.append((dynamic.pattern(key.removeprefix("-:")), None))
        else:
            changed = Fields(fields.values | (rule := dynamic.section(key)).values, rule.source)
            patterns.append((dynamic.pattern(key.removeprefix("+:")), _gptq_encoding(changed)))
    return Declaration(_skipped(fields), {}, (*patterns, (_EVERY_MODULE, _gptq_encoding(fields))))


def _gptq_encoding(fields: Fields) -> Encoding:
    fields.choice("is_marlin_format", (False,))
    fields.choice("pack_dtype", ("int32",))
    for name in ("adapter", "rotation"):
        if fields.get(name):
            fields.choice(name, ())
    layout = fields.choice("checkpoint_format", ("gptq", "gptq_v2"), fields.get("format", "gptq"))
    scheme = "w4a16" if fields.one_of("bits", (4, 8)) == 4 else "w8a16"
    return Encoding(scheme, group_size_of(fields, scheme, -1), layout, zero_points=not fields.flag("sym"))


def _read_fp8(fields: Fields) -> Declaration:
    fields.choice("fmt", ("e4m3",))
    fields.choice("expert_dtype", ("fp8",))
    fields.choice("kv_cache_scheme", ())
    block = FP8_BLOCK if fields.choice("weight_block_size", ([FP8_BLOCK, FP8_BLOCK],)) else None
    return Declaration(_skipped(fields), {}, ((_EVERY_MODULE, Encoding("fp8", block, "plain", block)),))


def _read_mxfp4(fields: Fields) -> Declaration:
    experts = re.compile(r".*\.experts\."), Encoding("mxfp4", 32, "stacked_fp4")
    return Declaration(_skipped(fields), {}, (experts,))


def _read_modelopt(fields: Fields) -> Declaration:
    fields.one_of("quant_algo", ("MIXED_PRECISION",))
    layers = fields.section("quantized_layers")
    for layer in layers.values:
        if "FP4" in str(algorithm := layers.section(layer).get("quant_algo")).upper():
            raise GraphcompError(
                f"{fields.source}: {algorithm} in {layer} is not supported. Use a w4afp8 checkpoint, or "
                "NVFP4 as compressed-tensors writes it."
            )
    return _read_w4afp8(fields)


def _read_w4afp8(fields: Fields) -> Declaration:
    fields.choice("weight_block_size", ([FP8_BLOCK, FP8_BLOCK],))
    fields.choice("linear_activation_scheme", ("dynamic",))
    return Declaration(
        named={},
        patterns=(
            (re.compile(r".*\.experts\."), Encoding("w4a8", group_size_of(fields, "w4a8", 128), "nibbles")),
            (_EVERY_MODULE, Encoding("fp8a8", FP8_BLOCK, "plain", FP8_BLOCK)),
        ),
        ignored=_skipped(fields),
        static_experts=fields.choice("moe_activation_scheme", ("static", "dynamic"), "static") == "static",
    )


def _skipped(fields: Fields) -> tuple[re.Pattern[str], ...]:
    """An entry is a run of a name's dotted parts, in which `*` stands for anything."""
    lists = ("modules_to_not_convert", "ignored_layers", "exclude_modules")
    names = [re.escape(name).replace(r"\*", ".*") for key in lists for name in fields.strings(key)]
    return (re.compile(rf"(.*\.)?({'|'.join(names)})(\.|$)"),) if names else ()


_READERS: dict[str, Callable[[Fields], Declaration]] = {
    "awq": _read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": _read_fp8,
    "gptq": _read_gptq,
    "mxfp4": _read_mxfp4,
    "w4afp8": _read_w4afp8,
}
