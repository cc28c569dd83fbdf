import os
import tempfile

import pytest
from hypothesis import settings

import stepwire as sw
from stepwire.testing._settings import URLS_DEFAULT
from tests.support.certificates import issue, tls_url
from tests.support.sites import REMOTE, Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """The shared suite runs on the gRPC plug-in as well as on the built-in transports."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    urls = [*URLS_DEFAULT, "grpc://127.0.0.1:0", tls_url(issue(folder.name, "127.0.0.1"))]
    os.environ.setdefault("STEPWIRE_TEST_URLS", ",".join(urls))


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
