"""A folder of checksummed entries that many processes can share.

An entry's key is a label and its facts: named strings that decide its content. Nothing that goes wrong here
fails a call: a damaged entry is a miss, and an unusable folder costs one warning.
"""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import stat
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphcomp._errors import GraphcompError, GraphcompWarning

DEFAULT_LIMIT_MB = 2048
MAX_CANDIDATES = 32  # entries tried for one set of facts, the most recently used first
LOCK_SECONDS = 600  # a process that holds a lock for longer is taken to hang
LITTER_SECONDS = 3600  # older locks and half-written files belong to processes that died

_ENTRIES, _LITTER = "*-*-*.entry", ("tmp*.partial", f"{'[0-9a-f]' * 24}.lock")

Facts = Mapping[str, str]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Listing:
    label: str
    size: int
    used: float


def store_at(folder: str | os.PathLike[str] | None = None) -> "Store":
    """The store in `folder`, or else in `GRAPHCOMP_CACHE_DIR`, or else under the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = folder or os.environ.get("GRAPHCOMP_CACHE_DIR") or os.path.join(home, "graphcomp")
    return _store(Path(os.path.abspath(os.path.expanduser(folder))))


class _InUse(threading.local):
    store: "Store | None" = None  # of the compiled callable that is running, for the kernels that it launches


in_use = _InUse()


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._warned = False

    def find(self, label: str, facts: Facts, fits: Callable[[Any], object] = bool) -> Any:
        """The most recently used entry for these facts that `fits`, or None."""
        for path in self._newest(f"{_stem(label, facts)}-*.entry")[:MAX_CANDIDATES]:
            if (body := self._read(path)) is not None:
                try:
                    value = pickle.loads(body.partition(b"\n")[2])
                except (ImportError, AttributeError, pickle.UnpicklingError):
                    continue  # it names a class that this program does not have
                if fits(value):
                    with contextlib.suppress(OSError):
                        os.utime(path)
                    return value
        return None

    def save(self, label: str, facts: Facts, variant: object, value: Any) -> bool:
        """File `value`. `variant` tells entries with equal facts apart. False if it cannot be pickled."""
        try:
            body = json.dumps({"label": label, "facts": dict(facts)}).encode() + b"\n" + pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return False
        limit = _limit()
        try:
            if self._open():
                descriptor, temporary = tempfile.mkstemp(".partial", dir=self.folder)
                try:
                    with os.fdopen(descriptor, "wb") as file:
                        file.write(hashlib.sha256(body).hexdigest().encode() + body)
                    os.replace(temporary, self.folder / f"{_stem(label, facts)}-{digest(variant)}.entry")
                finally:
                    Path(temporary).unlink(missing_ok=True)
                self._trim(limit)
        except OSError as error:
            self._warn(
                f"{self.folder} cannot be written ({error.strerror}). Free it, or set GRAPHCOMP_CACHE_DIR"
            )
        return True

    def may_have(self, label: str, some_facts: Facts) -> bool:
        return any(some_facts.items() <= old.items() for old in self._facts_under(label))

    def why_absent(self, label: str, facts: Facts) -> str:
        """How these facts differ from those of the nearest entry with this label."""
        differences = [
            [
                f"{key} was {old.get(key)}, and is now {new}"
                for key, new in facts.items()
                if old.get(key) != new
            ]
            for old in self._facts_under(label)
        ]
        nearest = sorted(filter(None, differences), key=len)
        return "; ".join(nearest[0]) if nearest else "there is no usable entry"

    @contextlib.contextmanager
    def building(self, *key: object) -> Iterator[None]:
        """Keep other processes from building the same thing. They wait, and then find it stored."""
        import filelock

        with contextlib.ExitStack() as stack:
            # A folder that cannot be written may still hold all that is needed, so `save` does the warning.
            with contextlib.suppress(OSError):
                if self._open():
                    path = self.folder / f"{digest(*key)}.lock"
                    stack.enter_context(filelock.FileLock(path, timeout=LOCK_SECONDS, mode=0o600))
            yield

    def listing(self) -> list[Listing]:
        """The entries, the most recently used first."""
        return [
            Listing(str(_header(path).get("label", "(damaged)")), status.st_size, status.st_mtime)
            for path, status in self._files("*.entry")
        ]

    def clear(self) -> None:
        """Delete what the cache wrote, and nothing else that the folder holds."""
        for pattern in (_ENTRIES, *_LITTER):
            for path, _ in self._files(pattern):
                path.unlink(missing_ok=True)

    def _facts_under(self, label: str) -> Iterator[Facts]:
        headers = map(_header, self._newest(f"{digest(label)[:12]}-*.entry")[:MAX_CANDIDATES])
        return (header.get("facts", {}) for header in headers if header)

    def _files(self, pattern: str) -> list[tuple[Path, os.stat_result]]:
        files = []
        for path in self.folder.glob(pattern):
            with contextlib.suppress(OSError):  # another process has just dropped it
                files.append((path, path.stat()))
        return sorted(files, key=lambda file: -file[1].st_mtime)

    def _newest(self, pattern: str) -> list[Path]:
        with contextlib.suppress(OSError):
            if self._is_private(self.folder, self.folder.stat()):
                return [path for path, _ in self._files(pattern)]
        return []

    def _read(self, path: Path) -> bytes | None:
        with contextlib.suppress(OSError), path.open("rb") as file:
            if self._is_private(path, os.fstat(file.fileno())):
                checksum, body = file.read(64), file.read()
                if hashlib.sha256(body).hexdigest().encode() == checksum:
                    return body
                path.unlink()
        return None

    def _open(self) -> bool:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._is_private(self.folder, self.folder.stat())

    def _is_private(self, path: Path, status: os.stat_result) -> bool:
        """Entries hold code, so whoever can write them can run anything as this user."""
        if not hasattr(os, "geteuid"):  # Windows, where the profile's permissions do this job
            return True
        if status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return True
        self._warn(f"other users can write to {path}. Make it yours and run `chmod -R go-w` on it")
        return False

    def _trim(self, limit: int) -> None:
        total = 0
        for path, status in self._files(_ENTRIES):
            total += status.st_size
            if total > limit:
                path.unlink(missing_ok=True)
        for pattern in _LITTER:
            for path, status in self._files(pattern):
                if status.st_mtime < time.time() - LITTER_SECONDS:
                    path.unlink(missing_ok=True)

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"Starting without the compile cache: {problem}.", GraphcompWarning, stacklevel=2)


_store = functools.cache(Store)  # one for each folder, so that it warns once


def _stem(label: str, facts: Facts) -> str:
    return f"{digest(label)[:12]}-{digest(sorted(facts.items()))}"


def _header(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        header = json.loads(file.readline(1 << 20)[64:])
        return header if isinstance(header, dict) else {}
    return {}


def _limit() -> int:
    text = os.environ.get("GRAPHCOMP_CACHE_LIMIT_MB") or str(DEFAULT_LIMIT_MB)
    try:
        return int(float(text) * 2**20)
    except (ValueError, OverflowError):
        raise GraphcompError(f"GRAPHCOMP_CACHE_LIMIT_MB must be a number, got {text!r}.") from None
