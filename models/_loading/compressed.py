"""The declaration that compressed-tensors writes: groups of modules, each with its own scheme."""

import re

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._quantized.formats import FORMATS, schemes_where
from graphcomp.models._architectures.quantized import Declaration, Encoding
from graphcomp.models._loading.fields import Fields

FP8_BLOCK = 128  # the rows and columns that share a scale, where FP8 comes in blocks

_SCHEMES = {(each.numbers, each.activations): name for name, each in FORMATS.items()}
_CLASSES = {"Linear": r"(?!.*\bembed_tokens$)", "Embedding": r".*\bembed_tokens$"}


def read_compressed_tensors(fields: Fields) -> Declaration:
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


def group_size_of(fields: Fields, scheme: str, default: int | None = None) -> int | None:
    """Every writer spells a whole row -1."""
    fields.choice("group_size", tuple(size or -1 for size in FORMATS[scheme].group_sizes))
    size = fields.count("group_size", default, least=-1)
    return None if size < 0 else size


def _read_group(group: Fields, whole: Fields) -> Encoding | None:
    group.choice("output_activations", ())
    if group.get("weights") is None:
        group.choice("input_activations", ())
        return None
    weights, inputs = group.section("weights"), group.section("input_activations")
    weights.choice("dynamic", (False,))
    read = _read_floats if weights.choice("type", ("int", "float")) == "float" else _read_integers
    encoding = read(weights, inputs, group if group.get("format") else whole)
    order = weights.choice("actorder", (False, "weight", "static", True, "group", "dynamic"))
    return encoding._replace(reordered=order in (True, "group", "dynamic"))


def _read_integers(weights: Fields, inputs: Fields, formatted: Fields) -> Encoding:
    activations = None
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
        raise GraphcompError(f"{weights.source}: {found} is not supported. graphcomp runs {known}.")
    strategies = tuple(dict.fromkeys("group" if size else "channel" for size in FORMATS[scheme].group_sizes))
    is_grouped = weights.one_of("strategy", strategies) == "group"
    layout = formatted.one_of("format", ("int-quantized", "naive-quantized", "pack-quantized"))
    return Encoding(
        scheme,
        group_size_of(weights, scheme) if is_grouped else None,
        "words" if layout == "pack-quantized" else "plain",
        zero_points=not weights.flag("symmetric", True),
    )


def _read_floats(weights: Fields, inputs: Fields, formatted: Fields) -> Encoding:
    """These run with floating activations, which the rounded ones of the declaration only approximate."""
    weights.choice("symmetric", (True,))
    inputs.choice("symmetric", (True,))
    if weights.choice("num_bits", (4, 8)) == 4:
        scheme = formatted.one_of("format", ("nvfp4-pack-quantized", "mxfp4-pack-quantized"))[:5]
        return Encoding(scheme, group_size_of(weights, scheme), "fp4")
    formatted.one_of("format", ("float-quantized", "naive-quantized"))
    strategy = weights.one_of("strategy", ("tensor", "channel", "block"))
    if strategy == "block":
        weights.one_of("block_structure", ([FP8_BLOCK, FP8_BLOCK],))
        return Encoding("fp8", FP8_BLOCK, "plain", FP8_BLOCK)
    return Encoding("fp8", None, "plain", None if strategy == "tensor" else 1)


def _is_general(target: str) -> bool:
    """A regular expression or a class. Any other target is a module's whole name."""
    return target.startswith("re:") or target in _CLASSES


def _pattern(target: str, fields: Fields) -> re.Pattern[str]:
    return fields.pattern(_CLASSES.get(target) or target.removeprefix("re:"))
