"""One prompt on its way through the Engine: its progress and its results."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._sampling.sample import NO_TOKEN
from graphcomp.models._engine.settings import Settings
from graphcomp.models._text import Tokenizer, Transcript

FinishReason = Literal["stop", "length"]


def nan_error(dtype: torch.dtype) -> GraphcompError:
    if dtype == torch.float16:
        advice = "Most likely float16 has overflowed. Load the model with dtype 'bfloat16' or 'float32'."
    else:
        advice = "Most likely a weight, a quantisation scale or a hook's result is not finite. Check those."
    return GraphcompError(f"The model's logits are NaN or infinite. {advice}")


@dataclass(frozen=True, eq=False)
class Row:
    """What the sampler reads of a request, for a caller that has no `Request`."""

    settings: Settings
    prompt: Sequence[int] = ()  # what the repetition penalty counts, besides the output
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0


class Request:
    """The device runs ahead of the host, so `cached` can count a token that is not yet in `token_ids`."""

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        *,
        max_length: int,
        eos: frozenset[int],
        tokenizer: Tokenizer,
    ) -> None:
        self.prompt = prompt
        self.settings = settings
        self.scoring = settings.max_new_tokens == 0
        self.scores_prompt = self.scoring or settings.prompt_logprobs
        fresh = settings.seed is None and settings.temperature > 0
        self.seed = random.SystemRandom().getrandbits(63) if fresh else settings.seed or 0
        self.limit = min(settings.max_new_tokens, max_length - len(prompt))
        # The last token is never fed back, so it takes no place in the cache.
        self.capacity = len(prompt) + self.limit - 1
        self.spare = 0  # further slots that its pages must have
        self.cached = 0  # tokens that launched steps write to the cache
        self.pages: tuple[int, ...] = ()
        self.slot = -1  # of its recurrent state, while it holds one
        self.prefix: Any = None  # the first of them, which others may share
        self.has_borrowed = False  # whether another request filled any of them
        self.leader: Request | None = None  # an earlier choice for the same prompt, which reads it for both

        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.likeliest: list[tuple[list[float], list[int]]] = []  # for each token, its `top_logprobs`
        self.scores: list[tuple[Tensor, ...]] = []  # `log_probabilities` of each part of the prompt
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.got_nan = False  # a step had no token for it, which the scheduler then acts on
        self.done = False  # finished, cancelled or failed
        self.stop_ids = settings.ends(eos)
        self._tokenizer = tokenizer
        self._transcript = self.transcript()

    def choice(self, index: int) -> "Request":
        """Another request for this prompt, with a seed of its own. Submit them together, this one first."""
        max_length = len(self.prompt) + self.limit
        other = Request(
            self.prompt, self.settings, max_length=max_length, eos=self.stop_ids, tokenizer=self._tokenizer
        )
        other.leader, other.seed = self, (self.seed + index) % 2**63
        return other

    def accept(self, token: int, logprobs: Sequence[Any] = ()) -> None:
        """`logprobs` is this token's row of each result of `log_probabilities`."""
        self.got_nan |= token == NO_TOKEN
        if self.got_nan:
            return
        if self.settings.logprobs and logprobs:
            self.logprobs.append(logprobs[0])
            if top := self.settings.top_logprobs:
                self.likeliest.append((logprobs[1][:top], logprobs[2][:top]))
        self.token_ids.append(token)
        if token in self.stop_ids or (self.settings.stop_strings and self._spells_a_stop()):
            self.finish_reason, self.done = "stop", True
        elif len(self.token_ids) == self.limit:
            self.finish_reason, self.done = "length", True

    def check(self, name: str = "The request") -> None:
        """Raise if its logits were NaN, or if a step that another caller drove has failed it."""
        if self.got_nan and self.error is not None:
            raise GraphcompError(f"{name} failed. {self.error}")
        if self.error is not None:
            raise GraphcompError(
                f"{name} was in a step that ended with {self.error!r:.200}. Submit it again."
            ) from self.error

    def completion(self) -> "Completion":
        return Completion(
            token_ids=list(self.token_ids),
            logprobs=self.logprobs if self.settings.logprobs else None,
            finish_reason=cast(FinishReason, self.finish_reason),
            _request=self,
        )

    def token(self, index: int, place: int, transcript: Transcript) -> "Token":
        """The token at `place`, for a stream whose `transcript` has read those before it."""
        return Token(
            index=index,
            token_id=self.token_ids[place],
            text=self.spell(transcript, place + 1),
            logprob=self.logprobs[place] if self.settings.logprobs else None,
            finish_reason=self.finish_reason if self._ends_at(place + 1) else None,
        )

    def transcript(self) -> Transcript:
        return Transcript(self._tokenizer, self.settings.stop_strings, self.prompt)

    def spell(self, transcript: Transcript, count: int) -> str:
        """Advance `transcript` to the first `count` tokens, and return the text that this adds."""
        before, final = len(transcript.text), self._ends_at(count)
        silent = final and self.token_ids[-1] in self.stop_ids
        transcript.read(self.token_ids, count - silent, final=final)
        return transcript.text[before:]

    def _ends_at(self, count: int) -> bool:
        return self.finish_reason is not None and count == len(self.token_ids)

    def _spells_a_stop(self) -> bool:
        self._transcript.read(self.token_ids, len(self.token_ids), final=len(self.token_ids) == self.limit)
        return self._transcript.stopped


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What `Engine.generate` added to one prompt."""

    token_ids: list[int]
    """The new tokens, with the one that stopped the request."""
    logprobs: list[float] | None
    """With `logprobs=True`, each token's log-probability before any sampling setting."""
    finish_reason: FinishReason
    _request: Request = field(repr=False, compare=False)

    @property
    def text(self) -> str:
        """The new text, without special tokens or the stop. It is empty if the model has no tokenizer."""
        return self._request.spell(self._request.transcript(), len(self._request.token_ids))


@dataclass(frozen=True, kw_only=True)
class Token:
    """One token from `Engine.stream`."""

    index: int
    """Which prompt it continues."""
    token_id: int
    text: str
    """The text that this token completes. It is empty inside a character or a possible stop string."""
    logprob: float | None
    finish_reason: FinishReason | None
    """Set on a prompt's last token."""
