import contextlib

import pytest

import stepwire as sw
from tests.support.sites import PATIENCE, fresh_url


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
