"""Servers for the tests of sessions, and steps whose sum shows which were applied."""

import contextlib
import threading

import numpy as np

import stepwire as sw
from stepwire.wire._codes import Op
from stepwire.wire._messages import Status, StatusRequest, decode
from tests.support.sites import PATIENCE, fresh_url, in_thread, raises, until

KEYS = np.arange(30)  # Enough for each shard to have some.


def grads(amount):
    return np.full((len(KEYS), 2), -amount, np.float32)


def totals(rows):
    """The distinct sums of the amounts applied, which is one sum if the shards agree."""
    return set((rows.pull(KEYS) if hasattr(rows, "pull") else rows).ravel().tolist())


def seat(table, rank, world=2, **options):
    return table.session(rank, world, "sum", **options)


@contextlib.contextmanager
def times_out(session, match=None, code="timeout", seconds=0.02):
    """Shortens the timeout for this block alone, so that a slow machine fails no other call."""
    session._timeout = seconds
    with raises(code, match) as caught:
        try:
            yield caught
        finally:
            session._timeout = PATIENCE


def die(client):
    """Hangs up as a killed process would, without sending what its sessions hold."""
    client._cluster.dialler.close(PATIENCE)
    with contextlib.suppress(sw.StepwireError):
        client.close()


class Shards(contextlib.ExitStack):
    def __init__(self, count, **limits):
        super().__init__()
        self.servers = [
            self.enter_context(sw.Server(fresh_url("shm"), threads=1, limits=sw.Limits(**limits)))
            for _ in range(count)
        ]
        self.urls = [server.urls[0] + "?ring_bytes=65536" for server in self.servers]

    def connect(self, urls=None):
        return self.enter_context(sw.connect(urls or self.urls, PATIENCE))

    def table(self, client=None, name="items"):
        """The table, by default through a new client, as another process would have it."""
        client = client or self.connect()
        return client.table(name, 2, optimizer=sw.SGD(1.0), initializer=sw.Zeros())


def status(table, shard):
    """What one shard says, for tests that have to wait until a request has arrived."""
    cluster, ids = table._remote.cluster, table._remote.ids
    requests = [StatusRequest(ranks=True) if each == shard else None for each in range(len(ids))]
    call = cluster.finish(cluster.call(Op.STATUS, requests, ids), "a test")
    return decode(call.reply(shard), Status)


def statuses(table):
    return [status(table, shard) for shard in range(len(table._remote.ids))]


def until_awaited(table, ranks):
    until(lambda: all(each.awaited == ranks for each in statuses(table)))


def until_unclosed(table, ranks):
    until(lambda: all(each.unclosed == ranks for each in statuses(table)))


def pull_half_way(session):
    """Starts a pull in a thread, and returns its future once it waits for some frozen shard."""
    real, waiting = session._await, threading.Event()
    session._await = lambda *arguments: waiting.set() or real(*arguments)
    pull = in_thread(session.pull, KEYS)
    assert waiting.wait(PATIENCE)
    del session._await
    return pull
