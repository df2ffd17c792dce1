"""The decode step: the body, the head and the sampler as one CUDA graph.

The graph advances the positions itself, and its tokens stay on the device for the next step. So while the
same rows keep decoding, the host uploads nothing and can launch a step before it has seen the last one's.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import graphcomp
from graphcomp._options import Options
from graphcomp.models._architectures.contract import CausalLM
from graphcomp.models._engine.sampler import Logprobs, Method, Sampler


def decode_step(model: CausalLM, sampler: Sampler, options: Options) -> Any:
    body, head = model.body, model.head
    # Not the sampler itself: the compiler would take the growth of its slots for a change to the model.
    choose, position, stride = sampler.choose, sampler.position, sampler.stride

    def step(
        tokens: Tensor, method: Method | None, logprobs: Logprobs, offsets: Tensor | None = None, *others: Any
    ) -> tuple[Tensor, ...]:
        """What the sampler chose or, with no `method`, the logits.

        `offsets` `[rows, axes]` are for a model whose positions have several axes, as after an image. Any
        `others` go on to the body.
        """
        count = tokens.shape[0]  # with padding
        positions = position[:count]
        logits = head(body(tokens, positions if offsets is None else positions[:, None] + offsets, *others))
        results = choose(logits, method, logprobs) if method else (logits,)
        positions += stride[:count]
        return results

    return recorded(step, options)


def recorded(step: Callable[..., Any], options: Options) -> Any:
    """`step` as one graph for each size, which spans the compiled modules that it calls."""
    return graphcomp.compile(
        step,
        compiler=None,
        mode=options.mode,
        capture_sizes=options.capture_sizes,
        padding="never" if options.padding == "never" else "assume",
        copy_outputs=False,
        frozen=options.frozen,
        strict=options.strict,
    )
