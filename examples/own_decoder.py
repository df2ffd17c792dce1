"""A decoder and its runner from public names alone. Each decode step is one graph, sampling included."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphcomp
from graphcomp.custom_ops import Attention, Batch, KVCache, default_backend, sample

VOCABULARY, WIDTH, HEADS, DEPTH, LENGTH = 512, 128, 4, 4, 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.attention = Attention(index, heads=HEADS, kv_heads=HEADS, head_size=WIDTH // HEADS)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH, bias=False))
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.output(self.attention(*self.qkv(x).chunk(3, dim=-1)))
        return x + self.down(F.gelu(self.up(x)))


@graphcomp.compile(dynamic={"input_ids": 0, "positions": 0})
class Body(nn.Module):
    """Takes the new tokens of all requests, end to end."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*map(Block, range(DEPTH)))

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.blocks(self.tokens(input_ids) + self.places(positions))


torch.manual_seed(0)
body = Body().to(DEVICE)
head = graphcomp.compile(nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)).to(DEVICE))
cache = KVCache(body, blocks=8, block_size=LENGTH, device=DEVICE)
backend = default_backend(cache)


def choose(hidden: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    temperature = torch.full_like(seeds, 0.8, dtype=torch.float32)
    return sample(head(hidden), temperature, None, None, seeds, positions)


# compiler=None records the function as it runs, with the compiled pieces that it calls.
# padding="assume" vouches that rows do not affect each other, so 3 requests can use the graph for 4.
@graphcomp.compile(compiler=None, mode="full", padding="assume")
def decode(tokens: Tensor, positions: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    return choose(body(tokens, positions), seeds, positions), positions + 1


@torch.no_grad()
def generate(prompts: list[list[int]], seeds: list[int], count: int) -> list[list[int]]:
    tables = [cache.allocate(1) for _ in prompts]
    lengths = [len(prompt) for prompt in prompts]
    input_ids = torch.tensor([token for prompt in prompts for token in prompt], device=DEVICE)
    places = torch.tensor([place for length in lengths for place in range(length)], device=DEVICE)
    positions, streams = torch.tensor(lengths, device=DEVICE), torch.tensor(seeds, device=DEVICE)

    with graphcomp.forward_context(batch=Batch(tables, [0] * len(prompts), lengths), attention=backend):
        new = [choose(body(input_ids, places)[positions.cumsum(0) - 1], streams, positions - 1)]
    for step in range(count - 1):
        batch = Batch(tables, [length + step for length in lengths], [1] * len(prompts))
        with graphcomp.forward_context(batch=batch, attention=backend):
            tokens, positions = decode(new[-1], positions, streams)
        new.append(tokens)

    for table in tables:
        cache.free(table)
    return torch.stack(new, dim=1).tolist()


together = generate([[1, 2, 3], [4], [5, 6, 7, 8, 9]], seeds=[10, 20, 30], count=12)
print("In a batch:", together[1])
print("Alone:     ", generate([[4]], seeds=[20], count=12)[0])
print(f"graphs: {graphcomp.stats(decode).graphs}, replays: {graphcomp.stats(decode).replays}")
