"""What release 0.1.0 (commit 0071f55) promised. These tests use public names only."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import checkpoints

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A Llama with a tokenizer, wide enough for every weight scheme."""
    folder = checkpoints.write(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, intermediate_size=128)
    checkpoints.edit_config(folder, max_position_embeddings=4096)
    return checkpoints.write_tokenizer(folder)


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `python -m graphcomp` in this process, and give what it prints."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["graphcomp", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            runpy.run_module("graphcomp", run_name="__main__")
        out, err = capsys.readouterr()
        assert not exited.value.code, err
        return out

    return run


@pytest.fixture(scope="session")
def server(checkpoint):
    """The address of `graphcomp serve`, on a free port."""
    pytest.importorskip("fastapi")
    flags = f"--port 0 --served-model-name {checkpoints.SMOLLM2} --device cpu --compiler none --mode none"
    with subprocess.Popen(
        [sys.executable, "-m", "graphcomp", "serve", checkpoint, *flags.split()],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if name != "GRAPHCOMP_API_KEY"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            ready = process.stdout.readline()
            assert ready.startswith("Ready at http://127.0.0.1:")
            yield ready.split()[-1]
        finally:
            process.terminate()
