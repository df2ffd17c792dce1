"""What a recurrent layer takes, besides its state."""

from typing import NamedTuple

from torch import Tensor

L2_EPS = 1e-6  # in the norm of queries and keys


class Convolution(NamedTuple):
    """Each channel's weighted sum over the latest tokens."""

    x: Tensor  # [tokens, channels]
    weight: Tensor  # [channels, width], with the current token's last
    bias: Tensor | None  # [channels]
    silu: bool


class DeltaRule(NamedTuple):
    """With a `gate`, each head's result goes through an RMS norm, and is multiplied by `silu(gate)`."""

    rates: Tensor  # [tokens, heads, 2]: the logarithm of the decay, g, and the strength of the update, beta
    gate: Tensor | None  # [tokens, heads * value_size]
    gain: Tensor | None  # [value_size]
    eps: float
