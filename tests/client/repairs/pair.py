"""Two shards with data directories, and a way to leave a step on only one of them."""

import contextlib

import numpy as np

import stepwire as sw
from tests.client.shards import die
from tests.support.sites import PATIENCE, fresh_url, until

KEYS = np.arange(40)
SETTINGS = {
    "a": {"dim": 2, "optimizer": sw.Adam(0.1), "evict_after": 2},
    "b": {"dim": 3, "optimizer": sw.Adagrad(0.1), "admission": sw.MinCount(2)},
}


def tables(client, names="ab"):
    return [client.table(name, **SETTINGS.get(name, {"dim": 1})) for name in names]


def batches(number, names="ab"):
    """Each overlaps the one before, so a step updates, creates, counts and evicts."""
    keys = KEYS + 15 * number
    dims = {name: SETTINGS.get(name, {"dim": 1})["dim"] for name in names}
    return {name: (keys, np.full((len(keys), dim), 1.0 + number)) for name, dim in dims.items()}


def train(client, *numbers, names="ab"):
    with client.session(tables(client, names)) as session:
        return [session.commit(batches(number, names)) for number in numbers]


def state(client, names="ab"):
    return [(table.step, len(table), table.digest()) for table in tables(client, names)]


def clocks(client):
    return [[table["clock"] for table in shard["tables"]] for shard in client.stats()]


def undisturbed(work, names="ab"):
    with sw.connect("local://") as client:
        work(client)
        return state(client, names)


class Pair(contextlib.ExitStack):
    def __init__(self, folder, **options):
        super().__init__()
        self.folders, self._options = [folder / "0", folder / "1"], options
        self.urls = [fresh_url("shm"), fresh_url("shm")]
        self.servers = [None, None]
        self.start(0), self.start(1)

    def start(self, shard, **options):
        server = sw.Server(
            self.urls[shard], data_dir=self.folders[shard], **self._options, **options
        )
        self.servers[shard] = self.enter_context(server)

    def restart(self, shard, **options):
        self.servers[shard].close()
        self.start(shard, **options)

    def connect(self):
        return self.enter_context(sw.connect(self.urls, PATIENCE))

    def die_between_shards(self, number, **options):
        """A rank's batch reaches shard 0 alone, and the rank dies."""
        with sw.connect(self.urls, PATIENCE) as client:
            session, [[before, *_], _] = client.session(tables(client), **options), clocks(client)
            self.servers[1].close()
            session._session._timeout = 0.05
            with contextlib.suppress(sw.StepTimeout):
                session.commit(batches(number))
            with sw.connect(self.urls[0]) as first:
                until(lambda: clocks(first)[0][0] > before)
            die(client)
        self.start(1)
