import pytest

from graphcomp.models import Engine
from tests.cli.conftest import run  # noqa: F401
from tests.models import checkpoints
from tests.models.conftest import copy, tiny  # noqa: F401
from tests.server import servers


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("GRAPHCOMP_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def engine(tiny):  # noqa: F811
    return Engine.from_pretrained(tiny, device="cpu", **checkpoints.EAGER)


@pytest.fixture(scope="module")
def solo(tiny):  # noqa: F811
    """An Engine that no server drives, for the expected results."""
    return Engine.from_pretrained(tiny, device="cpu", **checkpoints.EAGER)


@pytest.fixture(scope="module")
def server(engine, tiny):  # noqa: F811
    with servers.around(engine, tiny, max_requests=16) as address:
        yield address
        servers.until(address.is_idle)
