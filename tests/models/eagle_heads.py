"""EAGLE heads in the published formats, and what they compute, written with transformers' Llama modules."""

import json

import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama as llama


class Head(nn.Module):
    """Its state dict has the published names. It reads a whole sequence at once, with no cache."""

    def __init__(self, target, version, *, draft_vocab_size=None, has_output=True, **settings):
        super().__init__()
        names = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
        sizes = {name: getattr(target.config, name) for name in names} | {"intermediate_size": 64}
        self.config = config = transformers.LlamaConfig(**sizes | {"num_hidden_layers": 1} | settings)
        config._attn_implementation = "eager"
        self.version, self.target, hidden = version, [target], config.hidden_size
        layers = [llama.LlamaDecoderLayer(config, index) for index in range(config.num_hidden_layers)]
        self.rotary = llama.LlamaRotaryEmbedding(config)
        if version == 1:
            self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
            self.fc, self.layers = nn.Linear(2 * hidden, hidden), nn.ModuleList(layers)
            layers[0].input_layernorm = nn.Identity()
        else:
            config.draft_vocab_size = size = draft_vocab_size or config.vocab_size
            if hidden != target.config.hidden_size:
                config.target_hidden_size = target.config.hidden_size
                self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
            self.fc, self.midlayer = nn.Linear(3 * target.config.hidden_size, hidden, bias=False), layers[0]
            self.midlayer.hidden_norm, self.norm = (llama.LlamaRMSNorm(hidden) for _ in range(2))
            for name in ("q_proj", "k_proj", "v_proj"):
                width = getattr(self.midlayer.self_attn, name).out_features
                setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, width, bias=False))
            if has_output:
                self.lm_head = nn.Linear(hidden, size, bias=False)
            tokens = torch.randperm(config.vocab_size, generator=torch.Generator().manual_seed(0))[
                :size
            ].sort()[0]
            self.register_buffer("d2t", tokens - torch.arange(size))
            self.register_buffer("t2d", torch.isin(torch.arange(config.vocab_size), tokens))
        generator = torch.Generator().manual_seed(1)
        for name, weight in self.requires_grad_(False).named_parameters():
            weight.normal_(mean=float("norm" in name), std=0.15, generator=generator)
        if version == 1:
            self.embed_tokens.weight.copy_(target.model.embed_tokens.weight.detach())

    def save(self, folder, file="model.safetensors"):
        folder.mkdir(exist_ok=True)
        config = self.config.to_diff_dict() | {"architectures": ["LlamaForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(config))
        (torch.save if file.endswith(".bin") else safetensors.torch.save_file)(
            self.state_dict(), folder / file
        )
        return folder

    @torch.no_grad()
    def log_odds(self, ids, path):
        """Of each token after `ids` and then `path`. The target has read all of `ids` but the last."""
        (target,) = self.target
        hidden = target.model(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
        layers = target.config.num_hidden_layers
        feature_layers = (hidden[2], hidden[layers // 2], hidden[layers - 3])
        states = hidden[-1] if self.version == 1 else self.fc(torch.cat(feature_layers, -1))
        for length in range(len(path) + 1):
            output = self(torch.tensor([[*ids[1:], *path[:length]]]), states)[:, -1:]
            states = torch.cat((states, output), 1)
        if self.version == 1:
            return target.lm_head(output[0, 0]).log_softmax(-1)
        odds = torch.full((self.config.vocab_size,), -torch.inf)
        lm_head = getattr(self, "lm_head", target.lm_head)
        return odds.masked_scatter(self.t2d, lm_head(self.norm(output[0, 0])).log_softmax(-1))

    def forward(self, tokens, states):
        embedded = getattr(self, "embed_tokens", self.target[0].model.embed_tokens)(tokens)
        length = tokens.shape[1]
        hidden, window = (
            torch.full((1, 1, length, length), -torch.inf),
            getattr(self.config, "sliding_window", length),
        )
        context = {
            "position_embeddings": self.rotary(states, torch.arange(length)[None]),
            "attention_mask": hidden.triu(1) + hidden.tril(-window),
        }
        if self.version == 1:
            x = self.fc(torch.cat((embedded, states), -1))
            for layer in self.layers:
                x = layer(x, **context)
            return x
        layer = self.midlayer
        both = torch.cat((layer.input_layernorm(embedded), layer.hidden_norm(states)), -1)
        x = states + layer.self_attn(both, **context)[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))
