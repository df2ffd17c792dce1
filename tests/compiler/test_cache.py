"""The cache on disk: what it spares, what it must notice, and what may go wrong with the folder."""

import errno
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import graphcomp
from graphcomp import GraphcompWarning
from graphcomp._cache import facts
from graphcomp._cli import main
from tests.compiler.kit import Stack, assert_same, graphed, ids, rows, twins
from tests.compiler.test_changes import CHANGES

SCRIPT = """
import json, os, signal, sys, torch, graphcomp
from tests.compiler.kit import Stack, ids, running_sum

if "die" in sys.argv:  # with an entry half written
    def die(source, target, replace=os.replace):
        if str(target).endswith(".entry"):
            os.truncate(source, 100)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)
    os.replace = die

model, x = Stack(running_sum, layers=3), ids(3)
with torch.no_grad():
    want = model(x)
    graphcomp.compile(model, mode="piecewise", compiler=sys.argv[1])
    for _ in range(3):
        assert torch.allclose(model(x), want, rtol=1e-4, atol=1e-4)  # assert_close would import sympy
stats = graphcomp.stats(model)
heavy = [name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules]
print(json.dumps([stats.traces, stats.compiled, heavy]))
"""


def start(folder, *arguments):
    environment = os.environ | {"GRAPHCOMP_CACHE_DIR": str(folder)}
    command = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT, *arguments]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stdout=subprocess.PIPE)


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


@pytest.mark.slow
def test_processes_that_share_a_folder_compile_once_and_a_copy_of_it_needs_no_compiler(empty_cache, tmp_path):
    results = [finish(process) for process in [start(empty_cache, "inductor") for _ in range(3)]]
    assert [sum(column) for column in list(zip(*results, strict=True))[:2]] == [1, 3]
    assert empty_cache.stat().st_mode & 0o077 == 0

    copy = shutil.copytree(empty_cache, tmp_path / "elsewhere")
    shutil.rmtree(empty_cache)
    assert finish(start(copy, "inductor")) == [0, 0, []]


@pytest.mark.slow
def test_a_process_killed_while_writing_leaves_nothing_that_loads_or_blocks(empty_cache):
    assert start(empty_cache, "eager", "die").wait() == -signal.SIGKILL
    assert list(empty_cache.glob("*.partial")) and not list(empty_cache.glob("*.entry"))
    assert finish(start(empty_cache, "eager"))[:2] == [1, 3]


def run(model=None, **options):
    """A new instance goes to the disk as a new process would. Gives its counters."""
    model, eager = twins(model, **options)
    assert_same(model, eager, ids(3))
    return graphcomp.stats(model)


def test_a_second_model_traces_and_compiles_nothing_whatever_its_weights():
    assert (run().traces, (second := run()).traces, second.compiled, second.cache_hits) == (1, 0, 0, 4)


@pytest.fixture(scope="module")
def warm_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm") / "cache"
    with torch.no_grad():
        run(cache_dir=folder)
    return folder


@pytest.mark.parametrize("name", CHANGES)
def test_the_checks_survive_a_warm_start(name, warm_folder, empty_cache):
    shutil.copytree(warm_folder, empty_cache)
    model, eager = twins()
    assert_same(model, eager, ids(3))
    assert graphcomp.stats(model).traces == 0
    for each in (model, eager):
        CHANGES[name](each)
    assert_same(model, eager, ids(3))


def test_a_warm_start_still_knows_what_cannot_be_padded():
    for traces in (1, 0):
        compiled = graphed(nn.Softmax(0))
        with pytest.warns(GraphcompWarning, match="mixes tokens"):
            assert_same(compiled, nn.Softmax(0), rows(3))
        assert graphcomp.stats(compiled).traces == traces


def test_a_union_of_types_is_known_by_its_members():
    def counters(kinds):
        def function(x):
            return x + 1 if isinstance(x, kinds) else x - 1

        compiled = graphed(function)
        assert_same(compiled, function, rows(3))
        return graphcomp.stats(compiled)

    assert [counters(kinds).traces for kinds in (Tensor | None, Tensor | None, str | None)] == [1, 0, 1]


def test_a_constructor_flag_or_an_option_is_a_miss_with_its_reason():
    run()
    scaled = Stack()
    scaled.blocks[1].scale = 2
    assert run(scaled).misses == ("self.blocks.1.scale was 1, and is now 2",)
    assert "weights was" in run(Stack(bias=False)).misses[0]
    assert run(fusion=False).misses == ("fusion was True, and is now False",)


@pytest.mark.parametrize("name", ["graphcomp", "python", "torch", "triton"])
def test_another_version_of_a_library_is_a_miss_with_its_reason(name, warm_folder, empty_cache, monkeypatch):
    shutil.copytree(warm_folder, empty_cache)
    before = facts.software()[name]
    monkeypatch.setitem(facts.software(), name, "next")
    stats = run()
    assert (stats.cache_hits, stats.misses) == (0, (f"{name} was {before}, and is now next",))


def test_another_kind_of_device_compiles_its_own_pieces(monkeypatch):
    run()
    monkeypatch.setattr(facts, "hardware", lambda device: {"device": "another"})
    assert run().compiled == 3


def test_edited_source_is_a_miss_and_moved_source_is_not(tmp_path, monkeypatch):
    def stats_of(folder, text):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "edited.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        function = importlib.reload(importlib.import_module("edited")).function
        assert_same(compiled := graphed(function), function, rows(3))
        return graphcomp.stats(compiled)

    source = "def helper(x):\n    return x + 1\n\ndef function(x):\n    return helper(x) * 2\n"
    assert stats_of("first", source).traces == 1
    assert stats_of("moved", "# A comment.\n" + source).traces == 0
    assert "edited.helper was" in stats_of("edited", source.replace("+ 1", "+ 2")).misses[0]


def test_a_changed_fake_or_schema_is_a_miss_with_its_reason():
    def stats_with(function, dtype):
        op = graphcomp.split_op("cache::cast", fake=lambda x, *rest: torch.empty_like(x, dtype=dtype))(
            function
        )

        def caller(x):
            return op(x) + 1

        assert_same(compiled := graphed(caller), caller, rows(3))
        return graphcomp.stats(compiled)

    def cast_to(dtype):
        def cast(x: Tensor) -> Tensor:
            return x.to(dtype, copy=True)

        return cast

    def with_default(x: Tensor, unused: int = 0) -> Tensor:
        return x.clone()

    assert stats_with(cast_to(torch.float32), torch.float32).traces == 1
    assert stats_with(cast_to(torch.float32), torch.float32).traces == 0
    assert "float64" in stats_with(cast_to(torch.float64), torch.float64).misses[0]
    assert stats_with(with_default, torch.float32).traces == 1


def test_a_pass_joins_the_key_with_the_values_that_it_holds():
    def replacing(op):
        def replace(module):
            for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
                node.target = op

        return replace

    x = rows(3)
    for op, compiled in (
        (torch.ops.aten.sin.default, 1),
        (torch.ops.aten.cos.default, 1),
        (torch.ops.aten.sin.default, 0),
    ):
        model = graphed(nn.Tanh(), passes=[replacing(op)])
        torch.testing.assert_close(model(x), op(x))
        assert graphcomp.stats(model).compiled == compiled


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-20], lambda data: data[:-9] + b"x" + data[-8:]]
)
def test_damaged_entries_are_rebuilt(empty_cache, damage):
    run()
    for entry in empty_cache.glob("*.entry"):
        entry.write_bytes(damage(entry.read_bytes()))
    assert ((repairing := run()).traces, repairing.compiled, run().cache_hits) == (1, 3, 4)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_cannot_be_written_costs_one_warning(code, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(GraphcompWarning, match=os.strerror(code)) as warned:
        assert run().traces == run().traces == 1
    assert len(warned) == 1


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(GraphcompWarning, match="cannot be written") as warned:
        run(cache_dir=tmp_path / "file" / "cache")
    assert len(warned) == 1


@pytest.mark.parametrize("pattern", [None, "*.entry"])
def test_what_others_can_write_is_not_loaded(empty_cache, pattern):
    run()
    for path in empty_cache.glob(pattern) if pattern else [empty_cache]:
        path.chmod(0o777)
    with pytest.warns(GraphcompWarning, match="other users can write") as warned:
        assert run().cache_hits == 0
    assert len(warned) == 1


def test_the_least_recently_used_entries_go_first(empty_cache, monkeypatch):
    def traces(module):
        compiled = graphed(module)
        compiled(rows(3))
        return graphcomp.stats(compiled).traces

    assert (traces(nn.Tanh()), traces(nn.Sigmoid())) == (1, 1)
    for entry in empty_cache.glob("*.entry"):
        os.utime(entry, (0, 0))
    assert traces(nn.Tanh()) == 0
    size = sum(entry.stat().st_size for entry in empty_cache.glob("*.entry"))
    monkeypatch.setenv("GRAPHCOMP_CACHE_LIMIT_MB", str(1.1 * size / 2**20))

    assert (traces(nn.Softsign()), traces(nn.Tanh()), traces(nn.Sigmoid())) == (1, 0, 1)
    assert sum(entry.stat().st_size for entry in empty_cache.glob("*.entry")) <= 1.1 * size


def test_the_commands_list_and_clear_only_the_cache(empty_cache, capsys):
    def command(name):
        with pytest.raises(SystemExit, match="0"):
            main(["cache", name])
        return capsys.readouterr().out

    assert "0 entries" in command("list")
    run()
    (empty_cache / "notes.txt").touch()
    assert "trace of Stack" in (listed := command("list")) and "4 entries" in listed
    assert "Deleted 4 entries" in command("clear")
    assert [path.name for path in empty_cache.iterdir()] == ["notes.txt"]
