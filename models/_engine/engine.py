"""The Engine: load a model, check what callers ask of it, and drive the scheduler until they have it.

A call checks all its prompts before it submits any, and cancels its requests however it ends.
"""

import os
import random
import zlib
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Self

import torch

import graphcomp
from graphcomp._errors import GraphcompError
from graphcomp._options import Options
from graphcomp.models._architectures import shard
from graphcomp.models._engine.features import Backend, Features
from graphcomp.models._engine.loader import Loader
from graphcomp.models._engine.prompts import Prompt, PromptReader
from graphcomp.models._engine.request import Completion, Request, Token, nan_error
from graphcomp.models._engine.scheduler import Scheduler
from graphcomp.models._engine.settings import Settings, Stop
from graphcomp.models._loading.config import DTYPES
from graphcomp.models._loading.files import locate
from graphcomp.models._options import flag, whole
from graphcomp.models._text import Tokenizer


class Engine:
    """Generates text with continuous batching. Make one with `from_pretrained`; threads may share it."""

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer, max_length: int) -> None:
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._model = scheduler.runner.model
        self._reader = PromptReader(tokenizer, max_length, self._model.vocab_size, self._model.max_positions)

    @classmethod
    def from_pretrained(
        cls,
        name_or_dir: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        dummy_weights: bool = False,
        max_length: int | None = None,
        cache_tokens: int | None = None,
        max_batch: int = 256,
        prefill_chunk: int = 1024,
        attention: Backend = None,
        tensor_parallel: bool = False,
        **options: Any,
    ) -> Self:
        """Load a causal language model from a folder or the hub.

        Args:
            device: By default the GPU, if there is one.
            dtype: By default the checkpoint's on a GPU, and float32 on a CPU.
            dummy_weights: Use seeded random weights. config.json is then the only file needed.
            max_length: The most tokens in one request, its prompt included. By default the least of
                32,768, the model's limit and the cache's size.
            cache_tokens: The size of the KV cache. By default up to 65,536, within half the free memory.
            max_batch: The most requests that run at once.
            prefill_chunk: The most tokens that one step reads.
            attention: The backend, by its name or as a class of your own. By default the fastest.
            tensor_parallel: Divide the model among the ranks of the default process group. Every rank must
                then make the same calls in the same order, and gets the same results.
            options: Those of the features in docs/engine.md, such as `prefix_cache`, and those of
                `graphcomp.compile`, except `dynamic`.
        """
        features = Features.take(attention, options)
        if Options.parse(options, [field.name for field, _ in Features.keywords()]).dynamic is not None:
            raise GraphcompError("The Engine's model declares its own dynamic sizes. Leave out dynamic.")
        prefill_chunk = whole("prefill_chunk", prefill_chunk, 1, 2**20)
        loader = Loader(
            features=features,
            device=_device(device),
            dtype=_dtype(dtype),
            dummy_weights=flag("dummy_weights", dummy_weights),
            max_length=max_length,
            cache_tokens=cache_tokens,
            max_batch=whole("max_batch", max_batch, 1, 2**14),
            tensor_parallel=flag("tensor_parallel", tensor_parallel),
            options=options,
        )
        loader.check(folder := locate(name_or_dir, weights=False))
        if not dummy_weights:
            folder = locate(name_or_dir, weights=True)
        runner, max_length = loader.load(folder)
        pages = features.prefixes.pages(runner.pool, runner.model, decodes_exactly=features.decodes_exactly)
        scheduler = Scheduler(runner, pages, max_batch=loader.max_batch, prefill_chunk=prefill_chunk)
        return cls(scheduler, Tokenizer(folder), max_length)

    @property
    def model(self) -> torch.nn.Module:
        """Our decoder, or transformers' model. Changes take effect with the next request."""
        self._scheduler.pages.expose_model()
        return self._model.module

    @property
    def device(self) -> torch.device:
        return self._scheduler.runner.device

    @property
    def dtype(self) -> torch.dtype:
        return self._scheduler.runner.cache.dtype

    @property
    def max_length(self) -> int:
        return self._max_length

    @property
    def tokens_per_round(self) -> float | None:
        """With a `draft`, the tokens that a request has gained from a round or a plain step, on average."""
        return self._scheduler.runner.tokens_per_round

    def generate(
        self,
        prompts: str | Iterable[Prompt],
        *,
        max_new_tokens: int = 128,
        min_new_tokens: int = 0,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        allowed_token_ids: Iterable[int] | None = None,
        seed: int | None = None,
        stop: Stop = None,
        logprobs: bool = False,
        ignore_eos: bool = False,
    ) -> list[Completion]:
        """Continue each prompt. A prompt is text, used as it is, or a list of token ids.

        Args:
            max_new_tokens: A request also ends when it reaches `max_length`.
            min_new_tokens: Choose no end-of-sequence or stop token among this many.
            temperature: 0 takes the likeliest token.
            top_k: Sample from this many of the likeliest tokens.
            top_p: Sample from the likeliest tokens that hold this share of the probability.
            min_p: Sample from the tokens with at least this share of the likeliest one's probability.
            repetition_penalty: Above 1, makes the tokens of the prompt and the output less likely.
            presence_penalty: Subtracted from the logit of each token that is in the output.
            frequency_penalty: The same, once for each time that it is there.
            logit_bias: Added to these tokens' logits. -inf suppresses a token.
            allowed_token_ids: Suppress all other tokens.
            seed: With a seed, a prompt draws the same random numbers in any batch and at any place in it.
            stop: Strings and token ids that end a request.
            logprobs: Report each new token's log-probability.
            ignore_eos: Go on past the model's end-of-sequence tokens.
        """
        settings = Settings.parse(
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            allowed_token_ids=allowed_token_ids,
            seed=seed,
            stop=stop,
            logprobs=logprobs,
            ignore_eos=ignore_eos,
        )
        requests = self._requests(prompts, settings)
        self._complete(requests)
        return [request.completion() for request in requests]

    def stream(
        self, prompts: str | Iterable[Prompt], *, max_new_tokens: int = 128, **settings: Any
    ) -> Generator[Token, None, None]:
        """Like `generate`, but yield each token as it comes. Closing the generator cancels what is left."""
        return self._stream(
            self._requests(prompts, Settings.parse(max_new_tokens=max_new_tokens, **settings))
        )

    def score(self, text: Prompt) -> list[float]:
        """The log-probability of each token of a text or a list of ids, from the second on."""
        request = self._request(text, Settings(max_new_tokens=0), "The text")
        if self._model.is_sharded:
            self._agree([request])
        if request.capacity == 0:
            return []
        self._complete([request])
        scores = torch.cat([part[0] for part in request.scores]).cpu()
        if scores.isnan().any():
            self.clear_prefix_cache()
            raise nan_error(self.dtype)
        return scores.tolist()

    def warmup(self) -> None:
        """Compile and capture now what would otherwise be done on first use."""
        with self._scheduler.paused() as runner:
            runner.warmup()

    def clear_prefix_cache(self) -> None:
        """Forget every prefix. A change to the model does this by itself."""
        with self._scheduler.lock:
            self._scheduler.pages.forget()

    def stats(self) -> dict[str, Any]:
        """`graphcomp.stats` of the model's `"body"` and `"head"`, and of the `"decode"` step around them."""
        return {name: graphcomp.stats(part) for name, part in self._scheduler.runner.parts.items()}

    def _complete(self, requests: list[Request]) -> None:
        scheduler = self._scheduler
        try:
            scheduler.submit(*requests)
            for index, request in enumerate(requests):
                while not request.done:
                    scheduler.step(mix=False)
                request.check(f"Prompt {index}")
        finally:
            scheduler.cancel(*requests)

    def _stream(self, requests: list[Request]) -> Generator[Token, None, None]:
        scheduler = self._scheduler
        transcripts = [request.transcript() for request in requests]
        sent: dict[int, int] = {}  # for each prompt that has started and not finished, the tokens yielded
        started = 0
        try:
            scheduler.submit(*requests)
            while sent or started < len(requests):
                scheduler.step()
                with scheduler.lock:
                    # Prompts start in order, so those that still wait need no look.
                    while started < len(requests) and (requests[started].cached or requests[started].done):
                        sent[started] = 0
                        started += 1
                    progress = [
                        (index, len(requests[index].token_ids), requests[index].done) for index in sent
                    ]
                for index, count, done in progress:
                    for place in range(sent[index], count):
                        yield requests[index].token(index, place, transcripts[index])
                    sent[index] = count
                    if done:
                        requests[index].check(f"Prompt {index}")
                        del sent[index]
        finally:
            scheduler.cancel(*requests)

    def _requests(self, prompts: str | Iterable[Prompt], settings: Settings) -> list[Request]:
        if not isinstance(prompts, Iterable):
            raise GraphcompError(f"prompts must be a list of strings or of id lists, got {prompts!r:.60}.")
        settings.check_tokens(self._model.vocab_size, self._model.eos_token_ids)
        if settings.stop_strings:
            self._tokenizer.load()
        listed = [prompts] if isinstance(prompts, str) else prompts
        requests = [self._request(prompt, settings, f"Prompt {index}") for index, prompt in enumerate(listed)]
        if self._model.is_sharded:
            self._agree(requests)
        return requests

    def _agree(self, requests: list[Request]) -> None:
        """Give all ranks the same fresh seeds. Ranks that were asked different things would mix them up."""
        digest = zlib.crc32(repr([(each.prompt, each.settings) for each in requests]).encode())
        seed = random.SystemRandom().getrandbits(62)
        lowest, highest, seed = shard.least([digest, -digest, seed], self.device)
        if lowest != -highest:
            raise GraphcompError("The ranks got different prompts or settings. Make the same call on each.")
        for index, request in enumerate(requests):
            if request.settings.seed is None:
                request.seed = seed + index

    def _request(self, prompt: Prompt, settings: Settings, name: str) -> Request:
        ids = self._reader.read(prompt, name, room=settings.max_new_tokens > 0)
        eos = self._model.eos_token_ids
        return Request(ids, settings, max_length=self._max_length, eos=eos, tokenizer=self._tokenizer)


def _device(given: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if given is None else given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise GraphcompError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {given!r}.")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise GraphcompError(f"There is no device {device}: torch sees {count} GPUs. Use device 'cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _dtype(given: str | torch.dtype | None) -> torch.dtype | None:
    dtype = DTYPES.get(given) if isinstance(given, str) else given
    if given is not None and dtype not in DTYPES.values():
        raise GraphcompError(f"dtype must be one of {', '.join(DTYPES)}, got {given!r}.")
    return dtype
