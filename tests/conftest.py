import pytest
from hypothesis import settings

import stepwire as sw
from tests.support.sites import REMOTE, Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("STEPWIRE_TOKEN", "STEPWIRE_SERVERS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=["local", *REMOTE])
def site(request):
    """A server on each transport. Its ranks are processes, or for local:// threads."""
    with Site(request.param) as made:
        yield made


@pytest.fixture(params=REMOTE)
def remote(request):
    """As `site`, for what needs the server in a process of its own."""
    with Site(request.param) as made:
        yield made


@pytest.fixture
def client():
    with sw.connect("local://", timeout=30) as connected:
        yield connected
