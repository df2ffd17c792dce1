"""What a PyTorch user gets without graphcomp: greedy decoding of one prompt, with random weights."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphcomp._cli.bench.measure import Generate
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._loading import checkpoint
from graphcomp.models._loading.config import read_config


def transformers_compiled(
    shape: Path, device: torch.device, dtype: torch.dtype, prompt: list[int]
) -> Generate:
    """On a GPU, a static cache makes `generate` compile its decode step and replay it as a CUDA graph."""
    import transformers

    with device:
        config = transformers.AutoConfig.from_pretrained(shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    ids = torch.tensor([prompt], device=device)
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "cache_implementation": "static"}
    return lambda tokens: model.generate(ids, max_new_tokens=tokens, **settings).tolist()


class DenseAttention(nn.Module):
    """One sequence in a fixed cache. It is all ordinary torch, so `torch.compile` sees one graph."""

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        self.keys = nn.Buffer(torch.zeros(config.kv_heads, length, config.head_size))
        self.values = nn.Buffer(torch.zeros_like(self.keys))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        self.keys[:, positions] = k.transpose(0, 1)
        self.values[:, positions] = v.transpose(0, 1)
        # The heads that share a key act as its queries, so the cache is never repeated.
        tokens, kv_heads, size = k.shape
        q = q.view(tokens, kv_heads, -1, size).transpose(0, 1).reshape(1, kv_heads, -1, size)
        out = F.scaled_dot_product_attention(q, self.keys[None], self.values[None], mask)
        return out.reshape(kv_heads, tokens, -1).transpose(0, 1).flatten(1)


class DenseDecoder(nn.Module):
    """graphcomp's Llama weights and maths, with dense attention and no part of graphcomp's compiler."""

    def __init__(self, shape: Path, device: torch.device, dtype: torch.dtype, length: int) -> None:
        super().__init__()
        config = read_config(shape)
        model = checkpoint.build(config)
        checkpoint.materialise(model, device, dtype, length)
        checkpoint.randomise(model)
        self.embedding, self.layers = model.body.embedding, model.body.layers
        self.norm, self.output = model.head.norm, model.head.output
        self.rotary = nn.Buffer(model.body.rotary)
        self.caches = nn.ModuleList(DenseAttention(config, length).to(device, dtype) for _ in self.layers)
        self.group = config.heads // config.kv_heads

    def forward(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The next token and its position."""
        x = self.embedding(ids)
        cos, sin = self.rotary[positions].chunk(2, dim=-1)
        hidden = torch.arange(len(self.rotary), device=ids.device) > positions[:, None]
        mask = x.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf).repeat_interleave(self.group, dim=0)
        for layer, attend in zip(self.layers, self.caches, strict=True):
            x = layer.finish(x, attend(*layer.project(x, cos, sin), positions, mask))
        return self.output(self.norm(x[-1:])).argmax(-1), positions[-1:] + 1


def reduce_overhead(
    shape: Path, device: torch.device, dtype: torch.dtype, prompt: list[int], length: int
) -> Generate:
    """The whole step, its argmax included, is one CUDA graph, and the host never waits between steps."""
    model = DenseDecoder(shape, device, dtype, -(-length // 16) * 16)
    step = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    ids, positions = torch.tensor(prompt, device=device), torch.arange(len(prompt), device=device)

    @torch.no_grad()
    def generate(tokens: int) -> list[int]:
        token, position = model(ids, positions)
        new = [token]
        for _ in range(tokens - 1):
            torch.compiler.cudagraph_mark_step_begin()
            token, position = (output.clone() for output in step(token, position))
            new.append(token)
        return torch.cat(new).tolist()

    return generate
