import pytest

from stepwire.checkpoint import _part
from tests.checkpoint.support import Servers


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that small tables have many, on the servers that run in this process."""
    monkeypatch.setattr(_part, "PART_BYTES", 4096)


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path) as made:
        yield made
