import pytest

from tests.rdma.guest.fabric import Fabric


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("STEPWIRE_TOKEN", raising=False)


@pytest.fixture
def fabric():
    with Fabric() as made:
        yield made
