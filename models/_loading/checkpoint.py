"""Turn a checkpoint into a decoder on a device.

The decoder is built without storage and each tensor goes from its file to its final place, quantised on the
way if need be, so the weights are never held twice. The files must supply every weight, in the right shape,
and nothing unknown.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from graphcomp.custom_ops._moe.experts import Experts
from graphcomp.custom_ops._quantized.linear import QuantizedLinear
from graphcomp.custom_ops._quantized.weight import QuantizedWeight
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.decoder import Decoder, rotary_table
from graphcomp.models._loading.lossless import as_held, unpack_if_larger
from graphcomp.models._loading.places import Placement, places
from graphcomp.models._loading.quantization import stored_at
from graphcomp.models._loading.tensors import Spec, Tensors, with_progress
from graphcomp.models._loading.unpacking import idle_bias, input_scale, unpack

Weight = Tensor | QuantizedWeight


def build(config: ModelConfig) -> Decoder:
    """A decoder with shapes but no storage."""
    with torch.device("meta"):
        model = Decoder(config)
        for path, storage in config.storage:
            old = model.get_submodule(path)
            if isinstance(old, Experts):
                sizes = old.experts, old.hidden_size, old.intermediate_size
                how = {name: value for name, value in storage._asdict().items() if name != "reordered"}
                model.set_submodule(path, Experts(*sizes, first_expert=old.first_expert, **how))
            elif isinstance(old, nn.Linear):
                how = storage.keywords(old.in_features)
                new = QuantizedLinear(old.in_features, old.out_features, old.bias is not None, **how)
                model.set_submodule(path, new)
    return model.eval().requires_grad_(False)


def weight_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    """What a built module's weights will take, with the floating ones as `dtype`."""
    quantized = (each for each in module.modules() if isinstance(each, QuantizedWeight))
    packed = sum(tensor.nbytes for weight in quantized for tensor in weight.buffers())
    return packed + sum(weight.numel() for weight in module.parameters()) * dtype.itemsize


def materialise(model: Decoder, device: torch.device, dtype: torch.dtype, max_length: int) -> None:
    """Give a built decoder uninitialised weights and its rotary table."""
    made: dict[Tensor, nn.Parameter] = {}  # tied weights stay one tensor
    for module in model.modules():
        if isinstance(module, QuantizedWeight):
            module.to_empty(device=device)
        for name, shape_only in list(module.named_parameters(recurse=False)):
            if shape_only not in made:
                storage = torch.empty(shape_only.shape, device=device, dtype=dtype)
                made[shape_only] = nn.Parameter(storage, requires_grad=False)
            setattr(module, name, made[shape_only])
    model.body.rotary = rotary_table(model.config, max_length, device).to(dtype)


def randomise(model: Decoder) -> None:
    """Seeded weights, scaled so that each projection keeps its input's size.

    Shards are cut from the same numbers, and quantised weights rounded from them.
    """
    like = model.body.rotary
    generator = torch.Generator(like.device).manual_seed(0)
    for name, weight in _weights(model):
        for _, group in itertools.groupby(places(model.config, name), lambda place: place.expert):
            parts = list(group)
            rows = [part.shape[0] for part in parts]
            shape = (sum(rows), *parts[0].shape[1:])
            whole = weight if isinstance(weight, Tensor) and weight.shape == shape else like.new_empty(shape)
            if name.endswith("norm.weight"):
                whole.fill_(1)
            else:
                whole.normal_(std=shape[-1] ** -0.5, generator=generator)
            for part, floats in zip(parts, whole.split(rows), strict=True):
                _fill(weight, part, as_held(floats, weight, torch.bfloat16))


def load(model: Decoder, folder: Path) -> None:
    config, tensors, head, dtype = model.config, Tensors(folder), model.head.output, model.body.rotary.dtype
    if config.tied and "lm_head.weight" in tensors and "model.embed_tokens.weight" not in tensors:
        tensors.rename("lm_head.weight", "model.embed_tokens.weight")  # a saver may keep either name
    if config.tied and any(name.startswith("lm_head.") for name in tensors):
        # As in transformers, a head stored in a tied checkpoint wins over the embedding.
        head.weight = nn.Parameter(torch.empty_like(head.weight), requires_grad=False)

    work, expected = {}, []
    for name, weight in _weights(model):
        for place in places(config, name):
            stored = stored_at(config, tensors, place)
            specs = list(stored.specs(tensors).values()) if stored else [Spec(place.name, place.shape)]
            work[specs[0].name] = weight, place, stored
            expected += specs + (idle_bias(tensors, stored) if stored else [])
            if isinstance(weight, QuantizedWeight) and weight.input_scale is not None:
                expected.append(Spec(f"{place.module}.input_scale", ()))
    tensors.expect(spec.name for spec in expected)
    for spec in sorted(expected, key=lambda spec: tensors.order(spec.name)):
        tensors.check(*spec)

    for name in with_progress(sorted(work, key=tensors.order), "Loading weights"):
        weight, place, stored = work[name]
        if stored is None:
            _fill(weight, place, as_held(tensors.read(name, place.shape), weight, dtype))
        elif place.is_held:
            unpacked = unpack(tensors, stored, model.body.rotary.device)
            if isinstance(weight, QuantizedWeight):
                unpacked.fill(weight, place.start, place.expert, place.cut)
            else:
                _fill(weight, place, unpacked.floats(weight.dtype))

    for name, weight in _weights(model):
        if isinstance(weight, QuantizedWeight) and weight.input_scale is not None:
            weight.input_scale.fill_(input_scale(tensors, [place.module for place in places(config, name)]))
    for path, _ in config.storage:
        unpack_if_larger(model, path, dtype)
    if config.tied and torch.equal(head.weight, model.body.embedding.weight):
        head.weight = model.body.embedding.weight


def _weights(model: Decoder) -> Iterator[tuple[str, Weight]]:
    """Each weight once, so not a tied head, in one order whether they are quantised or not."""
    seen: set[Weight] = set()
    for path, module in model.named_modules():
        for name in ("weight", "bias", "w13", "w2"):
            weight = getattr(module, name, None)
            if isinstance(weight, Weight) and weight not in seen:
                seen.add(weight)
                yield f"{path}.{name}", weight


def _fill(weight: Weight, place: Placement, floats: Tensor) -> None:
    """Put this rank's part of a floating tensor in its place."""
    part = floats[place.cut]
    if not place.is_held:
        if place.expert is None and isinstance(weight, Tensor):  # a bias that another rank adds
            weight.zero_()
    elif isinstance(weight, QuantizedWeight):
        weight.quantize_(part, place.start, place.expert)
    else:
        matrix = weight if place.expert is None else weight[place.expert]
        matrix[place.start : place.start + len(part)] = part
