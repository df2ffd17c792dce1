"""A cold start where the libraries were installed without bytecode."""

import importlib.util
import os
import sys
import threading
from pathlib import Path

import pytest

from graphcomp import _bytecode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers run on Linux")


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Stands for each of the compilers' folders."""
    folder = tmp_path / "a library"
    folder.mkdir()
    files = [folder / f"module{index}.py" for index in range(6)]
    for file in files:
        file.write_text("answer = 42\n")
    monkeypatch.setattr(_bytecode, "_FOLDERS", ("any",))
    monkeypatch.setattr(_bytecode, "_sources", lambda folder, pattern: map(str, files))
    monkeypatch.setattr(_bytecode, "_INDUCTOR", "not yet imported")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1, 2, 3})
    monkeypatch.setattr(sys, "pycache_prefix", None)
    _bytecode._start.cache_clear()
    yield files
    _bytecode._start.cache_clear()


@pytest.mark.parametrize("may_write", [True, False])
def test_bytecode_is_made_where_python_may_write_it_and_else_in_a_scratch_folder(
    library, monkeypatch, may_write
):
    monkeypatch.setattr(sys, "dont_write_bytecode", not may_write)
    before = set(threading.enumerate())
    with _bytecode.ahead(), _bytecode.ahead():
        for worker in set(threading.enumerate()) - before:
            worker.join()
        assert all(Path(importlib.util.cache_from_source(file)).exists() for file in library)
    assert sys.pycache_prefix is None
    assert (library[0].parent / "__pycache__").exists() == may_write


def test_nothing_is_started_where_there_is_bytecode(library):
    cached = Path(importlib.util.cache_from_source(library[0]))
    cached.parent.mkdir()
    cached.touch()
    before = set(threading.enumerate())
    with _bytecode.ahead():
        assert sys.pycache_prefix is None and set(threading.enumerate()) <= before
    assert list(cached.parent.iterdir()) == [cached]


@pytest.mark.parametrize(
    "change",
    [
        (sys, "executable", "/usr/bin/uwsgi"),
        (sys, "frozen", True),
        (os, "sched_getaffinity", lambda process: {0, 1}),
        (_bytecode, "_INDUCTOR", "sys"),
    ],
    ids=["embedded", "frozen", "few cores", "imported already"],
)
def test_nothing_is_started_where_it_could_not_help(library, monkeypatch, change):
    monkeypatch.setattr(*change, raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(threading.enumerate())
    with _bytecode.ahead():
        assert sys.pycache_prefix is None and set(threading.enumerate()) <= before
