"""Checkpoints in the layouts whose writers do not run on a CPU, packed as those writers' sources say.

Each function fills a model's projections with random numbers, writes them, and leaves the model with the
weights that they stand for. None shares code with the readers.
"""

import json
from types import SimpleNamespace

import safetensors.torch
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.models import checkpoints
from tests.models.quantised import projections


def words(fields, bits):
    """Consecutive numbers of a row share an int32, the first in its lowest bits."""
    shifts = torch.arange(0, 32, bits)
    return (fields.unflatten(1, (-1, len(shifts))) << shifts).sum(2).to(torch.int32)


def _random(name, rows, columns, group_size, bits):
    generator, groups = torch.Generator().manual_seed(sum(name.encode())), -(-columns // group_size)
    numbers, zeros = (torch.randint(2**bits, (rows, n), generator=generator) for n in (columns, groups))
    return numbers, zeros, ((1 + torch.rand(rows, groups, generator=generator)) / 2 ** (bits + 2)).half()


def awq(name, rows, columns, *, group_size=128):
    group_size = columns if group_size < 0 else group_size
    numbers, zeros, scales = _random(name, rows, columns, group_size, 4)
    order = torch.arange(rows).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": words(numbers[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}
    index = torch.arange(columns) // group_size
    return tensors, (numbers - zeros[:, index]) * scales[:, index].float()


def gptq(name, rows, columns, *, bits=4, group_size=128, sym=False, checkpoint_format="gptq", desc_act=False):
    """Layers with one input get one order, unless `desc_act` is "each"."""
    group_size = columns if group_size < 0 else group_size
    numbers, zeros, scales = _random(name, rows, columns, group_size, bits)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
    generator = torch.Generator().manual_seed(sum(name.encode()) if desc_act == "each" else 0)
    index = (
        torch.randperm(columns, generator=generator) if desc_act else torch.arange(columns)
    ) // group_size
    packed = words(zeros.T, bits)
    if checkpoint_format == "gptq":
        packed -= words(torch.ones_like(zeros.T), bits)
    tensors = {"qweight": words(numbers, bits).T, "qzeros": packed, "scales": scales.T, "g_idx": index.int()}
    return tensors, (numbers - zeros[:, index]) * scales[:, index].float()


def fp8(name, rows, columns, *, weight_block_size=None, activation_scheme="dynamic", scale_fmt="float"):
    """By transformers' own quantiser and dequantiser. Both need whole blocks, so ragged ones get zeros."""
    config = FineGrainedFP8Config(weight_block_size=weight_block_size, scale_fmt=scale_fmt)
    quantizer, generator = SimpleNamespace(quantization_config=config), torch.Generator()
    weight = 0.1 * torch.randn(rows, columns, generator=generator.manual_seed(sum(name.encode())))
    weight *= torch.linspace(0.5, 2, rows)[:, None] * torch.linspace(1, 0.3, columns)  # for unequal scales
    if weight_block_size:
        weight = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
    numbers, scales = Fp8Quantize(quantizer).convert({"layer.weight": weight}).values()
    weight = Fp8Dequantize(quantizer)._dequantize_one(numbers, scales, torch.float32)[:rows, :columns]
    if weight_block_size:
        return {"weight": numbers[:rows, :columns], "weight_scale_inv": scales}, weight.contiguous()
    return {"weight": numbers, "weight_scale": scales[0, 0], "input_scale": torch.tensor(0.5)}, weight


def write(model, folder, packer, *, skip="none", declared=(), **settings):
    """`declared` goes into the quantization_config without reaching the packer."""
    tensors = dict(model.state_dict())
    for name, module in projections(model).items():
        if skip not in name:
            packed, module.weight.data = packer(name, *module.weight.shape, **settings)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{end}": tensor for end, tensor in packed.items()}
    model.config.save_pretrained(folder)
    save(tensors, folder)
    config = {"quant_method": packer.__name__, "bits": 4, "group_size": 128} | settings | dict(declared)
    checkpoints.edit_config(folder, quantization_config=config)
    return model


def write_mxfp4(model, folder):
    """gpt-oss's experts. transformers' own dequantiser says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, generator = dict(model.state_dict()), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), generator=generator).byte()
            scales = torch.randint(120, 124, blocks.shape[:-1], generator=generator).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    model.config.save_pretrained(folder)
    save(tensors, folder)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    declared = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    checkpoints.edit_config(folder, quantization_config=declared)
    return model


def save(tensors, folder):
    copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    safetensors.torch.save_file(copies, folder / "model.safetensors")


def edit_tensors(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(tensors)
    save(tensors, folder)


def declaration(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]
