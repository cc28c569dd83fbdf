"""Servers with data directories, and a job whose keys are admitted, evicted and come back."""

import contextlib
import itertools
import json

import numpy as np

import stepwire as sw
from tests.support.sites import PATIENCE, fresh_url

ADAM = sw.Adam(0.05)


class Servers(contextlib.ExitStack):
    def __init__(self, home):
        super().__init__()
        self._directories = (home / f"server{number}" for number in itertools.count())
        self.data_dirs = {}

    def start(self, shards=1, **options):
        """The URLs of that many new servers."""
        urls = []
        for directory in itertools.islice(self._directories, shards):
            server = sw.Server(
                fresh_url("shm"), threads=1, data_dir=directory, fsync=False, **options
            )
            urls.append(self.enter_context(server).urls[0] + "?ring_bytes=65536")
            self.data_dirs[urls[-1]] = directory
        return urls

    def connect(self, urls, timeout=PATIENCE):
        return self.enter_context(sw.connect(urls, timeout))

    def client(self, shards=1, **options):
        return self.connect(self.start(shards, **options))

    def shares(self, client, name):
        return [self.data_dirs[url] / "checkpoints" / name for url in client._cluster.urls]


def items(client, optimizer=ADAM, name="items", **settings):
    settings = {"admission": sw.MinCount(2), "evict_after": 12, **settings}
    return client.table(name, 4, optimizer=optimizer, **settings)


def train(table, until):
    """Each step's batch depends on its number alone."""
    with table.session() as session:
        for step in range(session.step, until):
            rng = np.random.default_rng(step)
            keys = rng.integers(0, 600, 60).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            session.commit(keys, session.pull(keys) + rng.standard_normal((60, 4), np.float32))
    return table


def state(table):
    return table.step, len(table), table.digest()


def manifest(directory):
    return json.loads((directory / "manifest.json").read_text())["checkpoint"]


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def has_no_leftovers(directory):
    own = {".lock", "manifest.json", f"parts-{manifest(directory)['id']}"}
    return {path.name for path in directory.iterdir()} == own
