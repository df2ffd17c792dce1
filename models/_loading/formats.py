"""How a checkpoint declares that it is quantised: compressed-tensors, or w4afp8.

A declaration gives each of the checkpoint's modules an encoding. What we cannot run is refused by name.
"""

import fnmatch
import re
from pathlib import Path

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._quantized.formats import FORMATS, schemes_where
from graphcomp.models._architectures.quantized import Declaration, Encoding
from graphcomp.models._loading.fields import Fields

FP8_BLOCK = 128  # the rows and columns that share a scale in w4afp8's FP8 linears

_SCHEMES = {(each.numbers, each.activations): name for name, each in FORMATS.items()}
_LAYOUTS = ("int-quantized", "naive-quantized", "pack-quantized")
_CLASSES = {"Linear": r"(?!model\.embed_tokens$)", "Embedding": r"model\.embed_tokens$"}


def read_declaration(config: Fields, folder: Path) -> Declaration | None:
    fields, beside = config.section("quantization_config"), folder / "hf_quant_config.json"
    # Beside that file, config.json may describe the FP8 linears alone.
    if beside.exists() and fields.get("quant_method") in (None, "fp8", "modelopt"):
        fields = Fields.read(beside).section("quantization")
        fields.one_of("quant_algo", ("MIXED_PRECISION",))
        layers = fields.section("quantized_layers")
        for layer in layers.values:
            if "FP4" in str(algorithm := layers.section(layer).get("quant_algo")).upper():
                raise GraphcompError(
                    f"{beside}: {algorithm} in {layer} is not supported. Use a w4afp8 checkpoint."
                )
        return _read_w4afp8(fields)
    if config.get("quantization_config") is None:
        return None
    if fields.one_of("quant_method", ("compressed-tensors", "w4afp8")) == "w4afp8":
        return _read_w4afp8(fields)
    return _read_compressed_tensors(fields)


def _read_w4afp8(fields: Fields) -> Declaration:
    fields.choice("weight_block_size", ([FP8_BLOCK, FP8_BLOCK],))
    fields.choice("linear_activation_scheme", ("dynamic",))
    experts, others = _SCHEMES["int4", "e4m3"], _SCHEMES["e4m3", "e4m3"]
    group_size = _group_size(fields, experts, 128)
    lists = ("ignored_layers", "modules_to_not_convert", "exclude_modules")
    ignored = [name + inside for key in lists for name in fields.strings(key) for inside in ("", ".*")]
    return Declaration(
        named={},
        patterns=(
            (re.compile(r".*\.experts\."), Encoding(experts, group_size, "nibbles")),
            (re.compile(""), Encoding(others, FP8_BLOCK, "blocks")),
        ),
        ignored=tuple(re.compile(fnmatch.translate(name)) for name in ignored),
        static_experts=fields.choice("moe_activation_scheme", ("static", "dynamic"), "static") == "static",
    )


def _read_compressed_tensors(fields: Fields) -> Declaration:
    for name in ("kv_cache_scheme", "transform_config", "moe_sparsity_config"):
        if fields.get(name):
            fields.choice(name, ())
    fields.section("sparsity_config").choice("format", ("dense",))
    groups = fields.section("config_groups")
    if not groups.values:
        raise fields.wrong("config_groups", "an object with a group of modules")
    encodings: dict[str, Encoding | None] = {}
    for name in groups.values:
        group = groups.section(name)
        encodings |= dict.fromkeys(group.strings("targets"), _read_group(group, fields))

    # As in the library, `ignore` wins over a name, a name over a regular expression, and that over a class.
    ignore = fields.strings("ignore")
    general = sorted(filter(_is_general, encodings), key=lambda target: (target in _CLASSES, target))
    return Declaration(
        ignored=tuple(_pattern(each, fields) for each in filter(_is_general, ignore)),
        named=encodings | dict.fromkeys(ignore),
        patterns=tuple((_pattern(each, groups), encodings[each]) for each in general),
    )


def _read_group(group: Fields, whole: Fields) -> Encoding | None:
    group.choice("output_activations", ())
    if group.get("weights") is None:
        group.choice("input_activations", ())
        return None
    weights, inputs, activations = group.section("weights"), group.section("input_activations"), None
    weights.choice("type", ("int",))
    weights.choice("actorder", (False, "weight", "static"))  # these leave the columns in their order
    weights.choice("dynamic", (False,))
    if inputs.values:
        inputs.choice("num_bits", (8,))
        inputs.choice("dynamic", (True,), False)
        inputs.choice("strategy", ("token",))
        inputs.choice("symmetric", (True,))
        weights.choice("symmetric", (True,))
        activations = inputs.choice("type", ("int", "float"), "int")

    bits = weights.count("num_bits", 8)
    # No kernel multiplies 4-bit weights by int8, so those activations run as FP8.
    runs_as = activations and ("int8" if activations == "int" and bits == 8 else "e4m3")
    if (scheme := _SCHEMES.get((f"int{bits}", runs_as))) is None:
        found = f"W{bits}A{ {None: '16', 'int': '8', 'float': 'FP8'}[activations] }"
        known = schemes_where(lambda each: each.numbers.startswith("int"))
        raise GraphcompError(f"{group.source}: {found} is not supported. graphcomp runs {known}.")
    strategies = tuple(dict.fromkeys("group" if size else "channel" for size in FORMATS[scheme].group_sizes))
    is_grouped = weights.one_of("strategy", strategies) == "group"
    layout = (group if group.get("format") else whole).one_of("format", _LAYOUTS)
    return Encoding(
        scheme,
        _group_size(weights, scheme) if is_grouped else None,
        "words" if layout == "pack-quantized" else "plain",
        zero_points=not weights.flag("symmetric", True),
    )


def _group_size(fields: Fields, scheme: str, default: int | None = None) -> int:
    fields.choice("group_size", tuple(size for size in FORMATS[scheme].group_sizes if size))
    return fields.count("group_size", default)


def _is_general(target: str) -> bool:
    """A regular expression or a class. Any other target is a module's whole name."""
    return target.startswith("re:") or target in _CLASSES


def _pattern(target: str, fields: Fields) -> re.Pattern[str]:
    try:
        return re.compile(_CLASSES.get(target) or target.removeprefix("re:"))
    except re.error as error:
        raise GraphcompError(f"{fields.source}: {target!r:.80} is no regular expression: {error}.") from None
