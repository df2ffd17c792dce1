"""Give requests their pages of the KV cache, and let those that begin alike share them.

The choices for one prompt always share its pages. With the prefix cache all requests do, and pages are kept.

Full blocks form a tree, keyed by their tokens themselves, so two prefixes never collide. A block joins the
tree once a launched step has filled it, and is never written again. Steps run in the order of their launch,
so later ones can read it at once.

So a block is shared before anyone knows whether it holds NaN, and attention can spread a later token's NaN
to earlier ones. A request therefore borrows blocks only before its first token: if one is spoiled, that
token shows it, and the request can still start again by itself.
"""

from dataclasses import dataclass, field
from weakref import WeakSet

from graphcomp._errors import GraphcompError
from graphcomp._guards.snapshot import Snapshot
from graphcomp.models._architectures import shard
from graphcomp.models._architectures.contract import CausalLM
from graphcomp.models._engine.fingerprint import Fingerprint
from graphcomp.models._engine.pool import PagePool
from graphcomp.models._engine.request import Request
from graphcomp.models._options import flag, option


@dataclass(frozen=True, kw_only=True)
class PrefixOptions:
    prefix_cache: bool = option(False, "Let requests that begin alike share their keys and values.")

    def __post_init__(self) -> None:
        flag("prefix_cache", self.prefix_cache)

    def pages(self, pool: PagePool, model: CausalLM, *, decodes_exactly: bool) -> "Pages":
        """An answer's blocks are kept only if decoding gives the keys and values that a prefill would."""
        if self.prefix_cache and model.recurrent_layers:
            raise GraphcompError(
                "prefix_cache cannot serve a model with recurrent layers, whose state is not kept for "
                "earlier tokens. Leave it out."
            )
        if self.prefix_cache:
            return PrefixCache(pool, model, keeps_answers=decodes_exactly)
        return Pages(pool) if model.recurrent_layers else SharedPages(pool)


class Pages:
    """Each request has its own. The other hooks are for a subclass that keeps blocks for reuse."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool

    @property
    def free_pages(self) -> int:
        """How many a new request could have."""
        return self._pool.free_pages

    def take(self, request: Request) -> bool:
        """Give a request all the pages that it can need and any slot, or nothing."""
        needed = -(-(request.capacity + request.spare) // self._pool.cache.block_size) - len(request.pages)
        if needed > self.free_pages or (self._pool.slots and not self._pool.free_slots):
            return False
        if self._pool.slots:
            request.slot = self._pool.take_slot()
        request.pages += tuple(self._allocate(needed))
        return True

    def release(self, request: Request) -> None:
        pages, request.pages = request.pages, ()
        self._pool.give_back(pages)
        if request.slot >= 0:
            self._pool.give_back_slot(request.slot)
            request.slot = -1

    def expose_model(self) -> None:
        """A caller is about to get the model, and can write to its weights at any time from now on."""

    def check_model(self) -> None:
        """The model may have changed. This may be called during a step, and may wait for it."""

    def arrive(self, *requests: Request) -> None:
        """Requests have been submitted. This may be called during a step."""

    def share(self, request: Request) -> None:
        """A running request is about to read more of its prompt, or has just done so."""

    def waits(self, request: Request) -> bool:
        """Whether a running request should read nothing yet, since another will fill its pages."""
        return False

    def forget(self) -> None:
        """What the cache holds can no longer be trusted."""

    def isolate(self, request: Request) -> None:
        """A request that holds no pages is to share none from now on."""

    def _allocate(self, count: int) -> list[int]:
        return self._pool.take(count)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Prefix:
    """A run of full blocks from position 0, the last of which holds `tokens`."""

    parent: "Prefix | None" = None
    tokens: tuple[int, ...] = ()
    page: int = -1
    blocks: int = 0
    users: int = 0
    children: dict[tuple[int, ...], "Prefix"] = field(default_factory=dict)


class SharedPages(Pages):
    """The choices for a prompt have a tree of their own. A request that has no `prefix` shares nothing."""

    def __init__(self, pool: PagePool) -> None:
        super().__init__(pool)
        self._roots: WeakSet[Prefix] = WeakSet()
        self._idle: dict[Prefix, None] = {}  # the least recently used first, and a block before its parent

    @property
    def free_pages(self) -> int:
        return self._pool.free_pages + len(self._idle)

    def arrive(self, *requests: Request) -> None:
        for request in requests:
            if leader := request.leader:
                request.prefix = leader.prefix = leader.prefix or self._new_root()

    def waits(self, request: Request) -> bool:
        leader, size = request.leader, self._pool.cache.block_size
        if leader is None or request.scores_prompt or leader.done or not leader.pages:
            return False
        return leader.cached < (len(request.prompt) - 1) // size * size

    def forget(self) -> None:
        # Earlier requests keep their roots, whose blocks are evicted in their turn.
        for root in list(self._roots):
            root.children.clear()

    def isolate(self, request: Request) -> None:
        request.prefix, request.has_borrowed = Prefix(), False

    def take(self, request: Request) -> bool:
        self.share(request)
        if super().take(request):
            return True
        self._let_go(request)
        request.cached = 0
        return False

    def share(self, request: Request) -> None:
        if request.prefix is not None:
            borrows = not request.scores_prompt and request.cached < len(request.prompt)
            self._follow(request, request.prompt, borrows=borrows)

    def release(self, request: Request) -> None:
        self._let_go(request)

    def _new_root(self) -> Prefix:
        self._roots.add(root := Prefix())
        return root

    def _follow(self, request: Request, tokens: list[int], *, borrows: bool) -> None:
        """Go down the tree: use the blocks that it has, and add those that the request has filled."""
        size, prefix, pages = self._pool.cache.block_size, request.prefix, list(request.pages)
        # The rows whose logits are wanted have to be computed.
        skippable = 0 if request.scores_prompt else len(request.prompt) - 1
        while (end := (prefix.blocks + 1) * size) <= min(len(tokens), max(request.cached, skippable)):
            block, place = tuple(tokens[end - size : end]), slice(prefix.blocks, prefix.blocks + 1)
            if block in prefix.children:
                if not borrows:
                    break
                request.has_borrowed = True
                self._pool.give_back(pages[place])
                pages[place] = [prefix.children[block].page]
                request.cached = max(request.cached, end)
            elif end <= request.cached:
                prefix.children[block] = Prefix(prefix, block, pages[prefix.blocks], prefix.blocks + 1)
            else:
                break
            prefix = prefix.children[block]
            prefix.users += 1
            self._idle.pop(prefix, None)
        request.prefix, request.pages = prefix, tuple(pages)

    def _let_go(self, request: Request) -> None:
        if (prefix := request.prefix) is None:
            super().release(request)
            return
        self._pool.give_back(request.pages[prefix.blocks :])
        while prefix.parent is not None:
            prefix.users -= 1
            if not prefix.users:
                self._idle[prefix] = None
            prefix = prefix.parent
        request.prefix, request.pages = prefix, ()

    def _allocate(self, count: int) -> list[int]:
        while self._pool.free_pages < count:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.parent.children.pop(oldest.tokens, None)  # type: ignore[union-attr]
            self._pool.give_back([oldest.page])
        return self._pool.take(count)


class PrefixCache(SharedPages):
    """All requests have one tree, for as long as the model stays the same."""

    def __init__(self, pool: PagePool, model: CausalLM, *, keeps_answers: bool) -> None:
        super().__init__(pool)
        self._keeps_answers = keeps_answers
        self._model = model
        self._snapshot = Snapshot(model.module)
        self._fingerprint: Fingerprint | None = None  # weights that nobody can reach need none
        self._root = self._new_root()

    def expose_model(self) -> None:
        self._fingerprint = self._fingerprint or Fingerprint(self._snapshot.tensors)

    def check_model(self) -> None:
        before = self._fingerprint
        now = before and Fingerprint(self._snapshot.tensors)  # first, so that a GPU works beside the host
        is_same = self._snapshot.holds()
        if before and now:
            is_same = is_same and now.equals(before)
        if self._model.is_sharded:  # a write may touch one rank's share alone, and all must share alike
            is_same = all(shard.least([is_same], self._pool.cache.device))
        if not is_same:
            self.forget()
            self._snapshot = Snapshot(self._model.module)
            self._fingerprint = before and Fingerprint(self._snapshot.tensors)

    def arrive(self, *requests: Request) -> None:
        for request in requests:
            request.prefix = self._root

    def forget(self) -> None:
        super().forget()
        self._root = self._new_root()

    def release(self, request: Request) -> None:
        if self._keeps_answers and request.error is None and not request.got_nan:
            # The answer is the start of a chat's next prompt. Its last token was never read.
            self._follow(request, request.prompt + request.token_ids[:-1], borrows=True)
        super().release(request)
