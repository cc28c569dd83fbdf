import contextlib
from unittest import mock

import numpy as np
import pytest

import stepwire as sw
from stepwire.store._settings import TableSettings
from stepwire.testing._reference import assert_same_bits, batch
from stepwire.wire._codes import Op
from stepwire.wire._messages import TableRequest
from tests.store.test_same_bits import OPTIMIZERS
from tests.support.sites import fresh_url, raises


@pytest.fixture
def servers():
    """Starts servers, on shm and TCP in turn, and gives their URLs."""
    with contextlib.ExitStack() as stack:
        yield lambda count: [
            stack.enter_context(sw.Server(fresh_url(["shm", "tcp"][n % 2]))).urls[0]
            for n in range(count)
        ]


def train(table):
    sessions = [table.session(rank, 2) for rank in range(2)]
    for step in range(20):
        for rank, session in enumerate(sessions):
            keys, noise = batch(rank, step, table.dim, rows=[300, 0, 2][step % 3], universe=900)
            session.submit(keys, session.pull(keys) + noise)
    for session in sessions:
        session.close()
    return table.digest(), len(table), table.pull(np.arange(900)).tobytes()


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("admission", [sw.MinCount(2), sw.Probability(0.5)], ids=repr)
def test_one_digest_for_any_shards(servers, optimizer, admission):
    results = set()
    for count, partition in [(1, "hash"), (2, "hash"), (5, "hash"), (5, "mod")]:
        with sw.connect(servers(count)) as client:
            rules = {"admission": admission, "evict_after": 5, "partition": partition}
            results.add(train(client.table("items", 6, optimizer=optimizer, **rules)))
    assert len(results) == 1
    with sw.connect("local://") as client:  # Both rules are at work.
        _, admitted, _ = train(client.table("items", 6, admission=admission))
        _, carried, _ = train(client.table("all", 6))
    assert 0 < results.pop()[1] < admitted < carried


def test_a_step_larger_than_every_ring(servers):
    keys, grads = batch(0, 0, 64, rows=150_000, universe=100_000)
    pulled = []
    for count in (1, 3):
        with sw.connect(servers(count)) as client, client.table("t", 64).session() as session:
            session.submit(keys, grads)
            pulled.append(session.pull(keys.reshape(300, 500)))
    assert_same_bits(*pulled)


@pytest.mark.parametrize("count", [2, 5, 8])
def test_patterned_keys_spread_within_five_percent(servers, count):
    with sw.connect(servers(count)) as client:
        for stride in (1, 2**32, count):
            table = client.table(f"{stride}", 1)
            table.assign(np.arange(100_000) * stride, np.ones((100_000, 1)))
            shares = [status.rows for status in table._remote.status()]
            np.testing.assert_allclose(shares, 100_000 / count, rtol=0.05)


def test_mod_is_the_unsigned_key_modulo_the_shards(servers):
    with sw.connect(servers(3)) as client:
        table = client.table("items", 1, partition="mod")
        table.assign([0, 3, -1, 4], np.ones((4, 1)))
        assert [status.rows for status in table._remote.status()] == [3, 1, 0]


def test_other_urls_are_an_error_and_create_nothing(servers):
    a, b, fresh = servers(3)
    with sw.connect([a, b]) as client:
        client.table("items", 1)
    for urls in ([b, a], [a], [a, b, fresh], [fresh, a]):
        with sw.connect(urls) as client:
            for name in ("items", "new"):
                with raises("shard_mismatch", r"holds shard \d of 2, .* same order"):
                    client.table(name, 1)
    for urls in ([a, fresh], [fresh, b]):
        with sw.connect(urls) as client, raises("state_lost", "rows are missing"):
            client.table("items", 1)
    with raises("shard_mismatch", "same server"):
        sw.connect([a, a])
    with sw.connect(fresh) as client, raises("unknown_table"):
        client.table("items")


def test_a_table_that_some_shards_lack_is_made_whole_and_then_found_with_one_request(servers):
    with sw.connect(servers(3)) as client:
        cluster, fields = client._cluster, TableSettings(1).to_json()
        request = TableRequest("items", 0, 3, cluster.group, fields)
        cluster.finish(cluster.call(Op.TABLE, [request, None, None]), "a test")
        with raises("unknown_table"):
            client.table("items")
        with raises("config_mismatch", "dim=1, not 2"):
            client.table("items", 2)
        client.table("items", 1)
        with mock.patch.object(cluster, "call", wraps=cluster.call) as asked:
            table = client.table("items", 1, optimizer=sw.SGD(0.5))
        assert (asked.call_count, table.optimizer.lr, len(table)) == (3, 0.5, 0)
