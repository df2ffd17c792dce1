"""Find a drafter, tell what kind it is, and refuse one that does not fit the target.

A head's config.json often calls it a plain Llama, so its tensors decide: only a head has `fc.weight`.
"""

import dataclasses
from pathlib import Path

import torch

from graphcomp._errors import GraphcompError
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._engine.speculation.drafters import Drafter, SmallModel
from graphcomp.models._engine.speculation.eagle import Eagle, Eagle3, EagleHead
from graphcomp.models._engine.speculation.options import SpeculationOptions
from graphcomp.models._loading.config import read_config
from graphcomp.models._loading.fields import Fields
from graphcomp.models._loading.files import is_pickled, locate, shards
from graphcomp.models._loading.quantization import WeightOptions
from graphcomp.models._loading.tensors import Pickled, Tensors

# Variants of EAGLE-3 whose tensors look the same, but which compute something else.
_VARIANTS = ("norm_before_residual", "norm_before_fc", "norm_output", "fc_norm", "return_hidden_post_norm")
_FEATURES = "eagle_aux_hidden_state_layer_ids"


def build_drafter(
    options: SpeculationOptions,
    target: ModelConfig,
    target_folder: Path,
    device: torch.device,
    *,
    weights: bool,
) -> Drafter | None:
    """The drafter that `options` name, with shapes but no storage. A lookup has none."""
    if options.draft is None:
        return None
    if target.shard:
        raise GraphcompError("draft cannot be combined with tensor_parallel. Leave out one of them.")
    if options.is_lookup:
        return None
    folder = locate(options.draft, weights=weights, is_draft=True)
    fields = Fields.read(folder / "config.json")
    tensors = (Pickled if is_pickled(folder) else Tensors)(folder) if weights else None
    is_named_a_head = "eagle" in str(fields.get("architectures")).lower() or fields.get("draft_vocab_size")

    drafter: Drafter
    if is_named_a_head or (tensors is not None and "fc.weight" in tensors):
        with torch.device("meta"):
            drafter = _head(options.draft, folder, fields, tensors, target)
        drafter.check()
    else:
        config = read_config(folder)
        _check_tokens(options.draft, folder, config, target_folder, target)
        if source := folder if weights else None:
            shards(source)  # which refuses a pickle: only a head may be one
        drafter = SmallModel(WeightOptions().applied(config, source, device), source, target)

    size = min(fields.count("draft_vocab_size", drafter.config.vocab_size), target.vocab_size)
    if options.draft_width > size:
        raise GraphcompError(
            f"draft_width is {options.draft_width}, but {options.draft} has only {size} tokens."
        )
    return drafter.eval().requires_grad_(False)


def _head(name: str, folder: Path, fields: Fields, tensors: Tensors | None, target: ModelConfig) -> EagleHead:
    fields.choice("speculators_model_type", ())
    extra = fields.section("eagle_config")
    for variant in _VARIANTS:
        if fields.flag(variant) or extra.flag(variant):
            raise GraphcompError(f"{fields.source}: {variant} is not supported. Use a head without it.")
    fields.choice(_FEATURES, ())  # outside eagle_config, it numbers the layers in another way
    if tensors is None:
        is_third = "eagle3" in str(fields.get("architectures")).lower() or fields.get("draft_vocab_size")
        has_biases = fields.flag("qkv_bias")
    else:
        layer = "midlayer" if "midlayer.self_attn.q_proj.weight" in tensors else "layers.0"
        is_third = f"{layer}.hidden_norm.weight" in tensors
        has_biases = f"{layer}.self_attn.q_proj.bias" in tensors
    # A head's layers are Llama's, whatever the family of its target.
    config = read_config(folder, model_type="llama", architectures=None)
    windows = _windows(fields, config.layers)
    config = dataclasses.replace(config, qkv_bias=config.qkv_bias or has_biases, windows=windows)

    hidden = fields.count("target_hidden_size", config.hidden_size) if is_third else config.hidden_size
    sizes = (
        ("hidden_size", hidden, target.hidden_size),
        ("vocab_size", config.vocab_size, target.vocab_size),
    )
    for setting, expected, found in sizes:
        if expected != found:
            raise GraphcompError(
                f"The draft head {name} is for a model whose {setting} is {expected:,}, and this model's is "
                f"{found:,}. Use a head that was trained for this model."
            )
    if not is_third:
        return Eagle(config, tensors, target)

    if config.layers != 1:
        raise fields.wrong("num_hidden_layers", "1 in an EAGLE-3 head")
    # The setting names layers by their outputs.
    feature_layers = sorted(
        [index + 1 for index in extra.ids(_FEATURES)] or (2, target.layers // 2, target.layers - 3)
    )
    if feature_layers[0] < 0 or feature_layers[-1] >= target.layers:
        raise GraphcompError(
            f"The draft head {name} reads the inputs of layers {feature_layers}, and this model has "
            f"{target.layers} layers. Use a head that was trained for this model."
        )
    size = fields.count("draft_vocab_size", config.vocab_size, most=config.vocab_size)
    return Eagle3(config, tensors, target, tuple(feature_layers), size)


def _windows(fields: Fields, layers: int) -> tuple[int | None, ...]:
    """A head may have a window, though Llama has none. Its `layer_types` may be the target's longer list."""
    if fields.get("sliding_window") is None or not fields.flag("use_sliding_window", True):
        return (None,) * layers
    window, kinds = fields.count("sliding_window"), fields.strings("layer_types")
    return tuple(None if kinds[at : at + 1] == ["full_attention"] else window for at in range(layers))


def _check_tokens(
    name: str, folder: Path, config: ModelConfig, target_folder: Path, target: ModelConfig
) -> None:
    """A family may pad one tokenizer to different sizes, so the tokenizers decide if there are any."""
    paths = [each / "tokenizer.json" for each in (folder, target_folder)]
    if all(map(Path.exists, paths)):
        ours, theirs = (Fields.read(path).section("model").get("vocab") for path in paths)
        problem = ours != theirs and "its tokenizer.json gives tokens other ids"
    else:
        sizes = f"its vocab_size is {config.vocab_size:,}, and this model's is {target.vocab_size:,}"
        problem = config.vocab_size != target.vocab_size and sizes
    if problem:
        raise GraphcompError(
            f"The draft model {name} does not share this model's vocabulary: {problem}. "
            "Use a smaller model of the same family."
        )
