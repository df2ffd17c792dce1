"""Small random checkpoints that transformers writes, and what transformers computes from them."""

import json
import random

import tokenizers
import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EAGER = {"compiler": None, "mode": "none"}
EOS = 256
VOCABULARY = 264
CHAT_TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}<reply>"


def write(folder, family="Llama", *, shard_size="1GB", dtype=torch.float32, stacked=False, **settings):
    """With `stacked`, a layer's experts are saved as transformers 5 holds them, not one by one."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers starts biases at 0 and norms at 1, which would hide one that is loaded wrongly.
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(mean=float("norm" in name), std=0.15, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not stacked)
    return folder


def write_tokenizer(folder):
    """One token for each byte, so most characters beyond ASCII span several tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def edit_config(folder, *, without=(), **changes):
    path = folder / "config.json"
    config = {name: value for name, value in json.loads(path.read_text()).items() if name not in without}
    path.write_text(json.dumps(config | changes))


def prompts(*lengths):
    draw = random.Random(0)
    return [draw.choices(range(EOS), k=length) for length in lengths]


def reference(name_or_dir):
    return transformers.AutoModelForCausalLM.from_pretrained(name_or_dir, dtype=torch.float32)


@torch.no_grad()
def greedy(model, prompt, count):
    """The next tokens and their log-probabilities, each from a full pass with no cache."""
    ids, logprobs = list(prompt), []
    for _ in range(count):
        best = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1).max(-1)
        ids.append(best.indices.item())
        logprobs.append(best.values.item())
    return ids[len(prompt) :], logprobs


def token_ids(completions):
    return [completion.token_ids for completion in completions]


def all_pages_are_free(engine):
    cache = engine._scheduler.runner.cache
    return cache.free_blocks == cache.blocks
