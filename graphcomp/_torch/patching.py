"""Temporarily replace private functions of torch's, after checking that each replacement still fits.

A patch applies only to the thread that asked for it. The last `with` block to exit restores the original.
The patches themselves are listed in `patches.py`. Importing this module does not load Dynamo.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from graphcomp._errors import GraphcompError
from graphcomp._reason import Kind, Reason

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))

Target = tuple[Any, str]  # a class or a module, and the name of a function in it
Replacement = Callable[..., Any]  # takes the original function, then the original's arguments

_lock = threading.Lock()
_thread = threading.local()
_users: Counter[Target] = Counter()
_originals: dict[Target, Any] = {}  # None where a class inherits the function


class UnsupportedTorch(GraphcompError):
    """This release of torch lacks something private that we rely on, or has changed it."""

    def __init__(self, cause: str) -> None:
        self.reason = Reason(
            Kind.EAGER,
            f"graphcomp does not support torch {torch.__version__}: {cause}",
            "Upgrade graphcomp, or go back to an earlier torch.",
        )
        super().__init__(f"{self.reason.cause}. {self.reason.fix}")


@dataclass(frozen=True)
class Patch:
    owner: str  # a module, or "module:Class"
    names: str  # of one function, with a space between the names that it has had in different releases
    replacement: Replacement
    since: tuple[int, int] = (0, 0)  # the first release that has the function

    def find(self) -> Target:
        """The function in this release of torch. Raises if it is gone, or takes other arguments."""
        try:
            owner = pkgutil.resolve_name(self.owner)
        except (ImportError, AttributeError):
            raise UnsupportedTorch(f"it has no {self.owner}") from None
        for name in self.names.split():
            if inspect.isfunction(original := inspect.unwrap(getattr(owner, name, None))):  # type: ignore[arg-type]
                if not _takes_arguments_of(self.replacement, original):
                    raise UnsupportedTorch(f"{self.owner}.{name} takes other arguments than it did")
                return owner, name
        raise UnsupportedTorch(f"it has no {self.owner}.{' or '.join(self.names.split())}")


class CheckedPatches:
    """Patches that have all been found to fit. Of two on one function, the later wraps the earlier."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self.replacements: dict[Target, Replacement] = {}
        for patch in patches:
            if patch.since <= RELEASE:
                inner = self.replacements.get(target := patch.find())
                self.replacements[target] = _around(inner, patch.replacement) if inner else patch.replacement

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        outer, installed = getattr(_thread, "replacements", {}), []
        try:
            with _lock:
                for target in self.replacements:
                    _install(target)
                    installed.append(target)
            _thread.replacements = outer | self.replacements
            yield
        finally:
            _thread.replacements = outer
            with _lock:
                for target in installed:
                    _uninstall(target)


def why_unsupported() -> Reason | None:
    """Why nothing can be traced with this release of torch, if that is so. It imports Dynamo."""
    try:
        importlib.import_module("graphcomp._torch.dynamo").patches.check_all()
    except (ImportError, AttributeError) as error:  # a class or a module that our own code names
        return UnsupportedTorch(str(error)).reason
    except UnsupportedTorch as error:
        return error.reason
    return None


def _takes_arguments_of(replacement: Replacement, original: Callable[..., Any]) -> bool:
    parameters = inspect.signature(original).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    signature = inspect.signature(replacement)
    bind = signature.bind_partial if any(p.kind is p.VAR_POSITIONAL for p in parameters) else signature.bind
    try:
        bind(original, *positional, **keywords)
    except TypeError:
        return False
    return True


def _around(inner: Replacement, outer: Replacement) -> Replacement:
    return lambda original, /, *args, **kwargs: outer(functools.partial(inner, original), *args, **kwargs)


def _install(target: Target) -> None:
    if not _users[target]:
        own, original = vars(target[0]).get(target[1]), getattr(*target)

        @functools.wraps(original)
        def switch(*args: Any, **kwargs: Any) -> Any:
            replacement = getattr(_thread, "replacements", {}).get(target)
            return replacement(original, *args, **kwargs) if replacement else original(*args, **kwargs)

        setattr(*target, switch)
        _originals[target] = own
    _users[target] += 1


def _uninstall(target: Target) -> None:
    _users[target] -= 1
    if not _users[target]:
        if original := _originals.pop(target):
            setattr(*target, original)
        else:
            delattr(*target)
