import contextlib
import os
import subprocess
import tempfile

import pytest
from hypothesis import settings

import stepwire as sw
from stepwire.testing._inherited import forget_inherited
from stepwire.testing._settings import URLS_DEFAULT
from tests.client.shards import Shards
from tests.support.certificates import issue, tls_url
from tests.support.exports import stepwire  # noqa: F401
from tests.support.sites import PATIENCE, REMOTE, Site, fresh_url, unavailable

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    forget_inherited()
    # The shared suite runs on the gRPC plug-in as well as on the built-in transports.
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    urls = [*URLS_DEFAULT, tls_url(issue(folder.name, "127.0.0.1"))]
    # Without TLS it runs the same code of ours, so that is left to the runs with heavy tests.
    if "not heavy" not in config.option.markexpr:
        urls.append("grpc://127.0.0.1:0")
    os.environ.setdefault("STEPWIRE_TEST_URLS", ",".join(urls))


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


@pytest.fixture(params=[1, 3], ids=["1 shard", "3 shards"])
def shards(request):
    with Shards(request.param) as made:
        yield made


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data dir é"


@pytest.fixture
def running(data):
    """`with running() as client` serves from `data`, on the same URL each time."""
    url = fresh_url("shm")

    @contextlib.contextmanager
    def run(log_bytes=1 << 30, **options):
        with (
            sw.Server(url, data_dir=data, limits=sw.Limits(log_bytes=log_bytes), **options),
            sw.connect(url, PATIENCE) as client,
        ):
            yield client

    run.url = url
    return run


@pytest.fixture
def private():
    """The start of a command line that runs `script`, and then the rest, in new namespaces."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "--net"]
    if subprocess.run([*unshare, "true"]).returncode:
        unavailable("this machine allows no user namespaces")
    return lambda script="": [*unshare, "sh", "-ec", f'{script}\nexec "$@"', "sh"]
