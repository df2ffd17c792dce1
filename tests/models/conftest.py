import shutil

import pytest

from graphcomp.models import Engine
from tests.models import checkpoints


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama checkpoint with a tokenizer. Tests that change files take `copy`."""
    return checkpoints.write_tokenizer(checkpoints.write(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture
def load(tiny):
    def load(folder=tiny, **options):
        return Engine.from_pretrained(folder, **{"device": "cpu", **checkpoints.EAGER, **options})

    return load


@pytest.fixture
def engine(load):
    engine = load()
    yield engine
    assert checkpoints.all_pages_are_free(engine)
