"""What the Engine and `generate` need of a causal language model.

A model comes in two halves, because a prompt needs the body for every token but the head only for its last.
Both take *packed* tokens: those of all requests end to end, with no padding. Only the layers that keep state
know where one request ends, from the forward context.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import nn

from graphcomp._reason import Reason
from graphcomp.custom_ops import Attention
from graphcomp.custom_ops._recurrent.slots import Recurrent


class CausalLM(Protocol):
    @property
    def body(self) -> nn.Module:
        """`(input_ids [tokens], positions [tokens]) -> hidden [tokens, hidden_size]`"""

    @property
    def head(self) -> nn.Module:
        """`hidden [rows, hidden_size] -> logits [rows, vocab_size]`"""

    @property
    def layers(self) -> Sequence[Attention]:
        """The layers that keep keys and values between steps. The pool's pages are built from them."""

    @property
    def recurrent_layers(self) -> Sequence[Recurrent]:
        """The layers that keep a fixed amount of state. The pool's slots are built from them."""

    @property
    def slow_paths(self) -> Sequence[Reason]:
        """Parts of the body that run right, but slowly. Its runner reports them."""

    @property
    def module(self) -> nn.Module:
        """The model as its users know it, with the weights under their own names."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int:
        """The longest sequence that it can take."""

    @property
    def eos_token_ids(self) -> frozenset[int]: ...

    @property
    def is_sharded(self) -> bool:
        """Whether this process holds only its rank's part of the model."""
