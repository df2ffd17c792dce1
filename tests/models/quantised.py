"""Quantised checkpoints, and transformers models that compute what they stand for.

compressed-tensors writes its own files. The w4afp8 layout and the rounding of activations are written out
here, so that they share no code with what they test.
"""

import json
import shutil

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from tests.models import checkpoints

FP8 = torch.float8_e4m3fn
PROMPTS = checkpoints.prompts(*[4] * 9)
SIZES = {"num_hidden_layers": 2, "intermediate_size": 256}
FAMILIES = {
    "Llama": {"attention_bias": True, "num_attention_heads": 8, **SIZES},
    "Mixtral": {"num_local_experts": 3, **SIZES},
    "Qwen3Moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "mlp_only_layers": [0],
        **SIZES,
    },
}


def unrounded(x):
    return x


def int8_rows(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return x.sign() * (x.abs() / scale + 0.5).floor() * scale


def fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def fp8_rows(x):
    return fp8(x, x.abs().amax(-1, keepdim=True) / 448)


ROUNDING = {"w8a16": unrounded, "w8a8": int8_rows, "w4a8": fp8_rows}  # of a product's inputs


class SeparateExperts(nn.ModuleList):
    """Each expert as three `nn.Linear`, which is how quantisers see them."""

    def __init__(self, stacked):
        super().__init__(
            nn.ModuleDict(
                {
                    f"{name}_proj": _linear(weight)
                    for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
                }
            )
            for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True)
        )
        self.rounding = unrounded, unrounded

    def forward(self, x, ids, weights):
        def product(name, rows):
            chosen = [self[expert][name].weight for expert in ids.flatten().tolist()]
            return torch.stack([weight @ row for weight, row in zip(chosen, rows, strict=True)])

        rows = self.rounding[0](x).repeat_interleave(ids.shape[1], dim=0)
        inner = self.rounding[1](F.silu(product("gate_proj", rows)) * product("up_proj", rows))
        return (product("down_proj", inner).view(*ids.shape, -1) * weights[..., None]).sum(1)


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.detach().clone()
    return linear


def separated(folder):
    model = checkpoints.reference(folder)
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = SeparateExperts(layer.mlp.experts)
    return model.requires_grad_(False)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def round_activations(model, scheme):
    rounded = ROUNDING[scheme]
    for module in projections(model).values():
        module.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
    for module in model.modules():
        if isinstance(module, SeparateExperts):
            module.rounding = rounded, rounded
    return model


def group(preset, *targets, format=None, **weights):
    """One of the library's presets, with changes to its weights."""
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, list(targets or ["Linear"]))
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump(exclude={"zp_dtype"}) | weights)
    scheme.format = format
    return scheme


def compress(model, folder, *groups, ignore=("lm_head",), shard_size="100KB"):
    """Write `model` with compressed-tensors, and leave it with the weights that the library reads back."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    named = {f"group_{index}": each for index, each in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=named, ignore=list(ignore)))
    quantised = [module for module in model.modules() if hasattr(module, "quantization_scheme")]
    for module in quantised:
        _calibrate(module)

    # The library reads 4-bit floats back as bfloat16, which would round them again.
    exact = {each: _rounded(each) for each in quantised if each.quantization_scheme.weights.type == "float"}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=shard_size)  # so that a weight and its scales can part
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for module, weight in exact.items():
        torch.testing.assert_close(module.weight.float(), weight, atol=0, rtol=2**-7)
        del module.weight  # or the library would copy into it
        module.weight = nn.Parameter(weight, requires_grad=False)
    for module in quantised:
        module.quantization_enabled = False  # the library's activations reach 127.5, and ours 127
    return model


def _rounded(module):
    from compressed_tensors.quantization import fake_quantize

    how, overall = module.quantization_scheme.weights, getattr(module, "weight_global_scale", None)
    return fake_quantize(module.weight, module.weight_scale, None, how, global_scale=overall)


def _calibrate(module):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    how, (rows, columns) = module.quantization_scheme.weights, (*module.weight_scale.shape, 1)[:2]
    blocks = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    low, high = (each.view(module.weight_scale.shape) for each in (blocks.amin((1, 3)), blocks.amax((1, 3))))
    overall = None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = overall = generate_gparam(low.min(), high.max())
    scales, module.weight_zero_point.data = calculate_qparams(low, high, how, overall)
    # A checkpoint has scales of 16 bits, as its model does.
    module.weight_scale.data = scales.half().float() if (how.num_bits, how.type) == (4, "int") else scales


def write_w4afp8(source, folder, *, static=True, beside=False):
    """Write random numbers in the w4afp8 layout, and return the model that they stand for."""
    model, generator = round_activations(separated(source), "w4a8"), torch.Generator().manual_seed(0)
    tensors, largest = dict(model.state_dict()), {}
    for name, module in projections(model).items():
        rows, columns = module.weight.shape
        if ".experts." in name:
            numbers = torch.randint(-8, 8, (rows, columns), generator=generator)
            scales = expanded = 0.03 * torch.randn(rows, columns // 128, generator=generator)
            stored = (numbers[:, 0::2] % 16 + numbers[:, 1::2] * 16).to(torch.int8)
            expert, _, part = name.rpartition(".")
            if static:
                scale = 0.01 + 0.1 * torch.rand((), generator=generator)
                short = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[part]
                tensors[f"{expert}.{short}.input_scale"] = scale
                stage = expert.rpartition(".")[0], part == "down_proj"
                largest[stage] = max(largest.get(stage, 0), scale)
        else:
            numbers = stored = (50 * torch.randn(rows, columns, generator=generator)).to(FP8)
            scales = 0.001 + 0.003 * torch.rand(-(-rows // 128), -(-columns // 128), generator=generator)
            expanded = scales.repeat_interleave(128, dim=0)[:rows]
        tensors |= {f"{name}.weight": stored, f"{name}.weight_scale_inv": scales}
        module.weight.data = numbers.float() * expanded.repeat_interleave(128, dim=1)[:, :columns]
    for name in {name for name, _ in largest}:
        model.get_submodule(name).rounding = [
            lambda x, scale=largest[name, is_down]: fp8(x, scale) for is_down in (False, True)
        ]

    folder.mkdir(exist_ok=True)
    shutil.copy(source / "config.json", folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    if beside:
        declared = {"quantization": {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None}}
        (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    else:
        checkpoints.edit_config(folder, quantization_config={"quant_method": "w4afp8"})
    return model


def floats(weight):
    return weight.dequantize() if isinstance(weight, nn.Module) else weight


def pairs(ours, theirs):
    """Each matrix of our layers in float32, beside the matrices of a separated model that it joins."""
    for layer, other in zip(ours.body.layers, theirs.model.layers, strict=True):
        attention, mlp = other.self_attn, other.mlp
        yield floats(layer.qkv.weight), [attention.q_proj, attention.k_proj, attention.v_proj]
        yield floats(layer.output.weight), [attention.o_proj]
        if layer.mixture is None:
            yield floats(layer.gate_up.weight), [mlp.gate_proj, mlp.up_proj]
            yield floats(layer.down.weight), [mlp.down_proj]
            continue
        for w13, w2, expert in zip(
            floats(layer.experts.w13), floats(layer.experts.w2), mlp.experts, strict=True
        ):
            yield w13, [expert.gate_proj, expert.up_proj]
            yield w2, [expert.down_proj]


def with_weights_of(engine, folder):
    model = separated(folder)
    for ours, theirs in pairs(engine.model, model):
        for each, rows in zip(theirs, ours.cpu().split([len(each.weight) for each in theirs]), strict=True):
            each.weight.data = rows
    return model


def assert_same_weights(engine, model):
    for ours, theirs in pairs(engine.model, model):
        assert torch.equal(ours.cpu(), torch.cat([each.weight for each in theirs]))


@torch.no_grad()
def scores(model, prompt):
    logits = model(torch.tensor([prompt[:-1]]), use_cache=False).logits[0]
    return logits.log_softmax(-1).gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]


def assert_same_scores(score, model):
    assert_mostly_close([score(each) for each in PROMPTS], [scores(model, each).tolist() for each in PROMPTS])


def assert_mostly_close(ours, theirs):
    """Now and then an activation lies so near a tie that the last bit of a sum rounds it the other way,
    and all that follows differs. So the prompts are short, and a few of them may be off."""
    errors = (torch.tensor(ours) - torch.tensor(theirs)).abs().amax(1)
    assert (errors < 1e-3).sum() >= 6, errors
