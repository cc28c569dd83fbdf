"""A sharded table, and the commands that move it."""

import signal

import numpy as np
import pytest

import stepwire as sw
from stepwire.cli import main
from tests.support.sites import fresh_url

FORMATS = ["safetensors", "paddle-text", "selected-rows", "tensorflow", "parquet"]
EDGE_KEYS = [0, 1, 2**63 - 1, 2**63, 2**64 - 1]


def sample(count=300, dim=5):
    """Keys from the whole range, and every kind of finite float32."""
    random = np.random.default_rng(count)
    drawn = random.integers(0, 2**64, count, np.uint64)
    keys = np.concatenate([np.array(EDGE_KEYS, np.uint64), drawn])[:count]
    values = random.integers(0, 2**32, (count, dim), np.uint32).view(np.float32)
    values[~np.isfinite(values)] = -0.0
    values[:1, :3] = np.array([-0.0, 1e-45, np.finfo(np.float32).max], np.float32)[:dim]
    return keys, values


def by_key(keys, values):
    """Compares bit for bit, in any order."""
    keys, values = np.asarray(keys).astype(np.uint64), np.asarray(values, np.float32)
    assert len(keys) == len(values) == len(set(keys.tolist()))
    return {key: row.tobytes() for key, row in zip(keys.tolist(), values, strict=True)}


class Commands:
    """Runs them in this process, against the servers of `client`."""

    def __init__(self, client, capsys, tcp_urls):
        self.client, self._capsys, self.tcp_urls = client, capsys, tcp_urls

    def run(self, arguments):
        before = signal.getsignal(signal.SIGTERM)
        try:
            return main([str(argument) for argument in arguments]), *self._capsys.readouterr()
        finally:
            signal.signal(signal.SIGTERM, before)

    def __call__(self, *arguments):
        status, out, err = self.run(arguments)
        assert (status, err) == (0, "")
        return out

    def fails(self, *arguments):
        status, _, err = self.run(arguments)
        assert (status, err.count("\n"), err[:10]) == (1, 1, "stepwire: ")
        return err

    def fill(self, name, keys, values, **settings):
        table = self.client.table(name, np.shape(values)[1], **settings)
        table.assign(keys, values)
        return table

    def rows(self, name):
        return {
            k: v for batch in self.client.table(name).batches() for k, v in by_key(*batch).items()
        }


@pytest.fixture
def stepwire(capsys, monkeypatch, tmp_path):
    urls = [fresh_url("shm"), fresh_url("shm")]
    monkeypatch.setenv("STEPWIRE_SERVERS", ",".join(urls))
    monkeypatch.chdir(tmp_path)
    first, second = (sw.Server([url, "tcp://127.0.0.1:0"]) for url in urls)
    with first, second, sw.connect() as client:
        yield Commands(client, capsys, f"{first.urls[1]},{second.urls[1]}")
