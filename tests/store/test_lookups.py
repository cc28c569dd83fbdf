"""A step reuses what its pulls or early chunks found. No change in between spoils its rows."""

import time

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits
from tests.support.sites import raises, until

DIM, ROWS = 3, 30_000  # Two chunks.


def same(keys):
    return keys


BETWEEN = {
    "nothing": lambda table, keys: None,
    "delete": lambda table, keys: table.delete(keys[::3]),
    "assign": lambda table, keys: table.assign(keys[::2] + 1, np.ones((len(keys[::2]), DIM))),
    "delete, then assign others": lambda table, keys: (
        table.delete(keys[::2]),
        table.assign(-1 - keys[::2], np.ones((len(keys[::2]), DIM))),
    ),
}
COMMITTED = {
    "the same keys": same,
    "reversed": lambda keys: keys[::-1],
    "a prefix": lambda keys: keys[:20_000],
    "one changed": lambda keys: np.where(np.arange(len(keys)) == 17_000, 10**9, keys),
    "more": lambda keys: np.concatenate([keys, keys + 1]),
}


def digest(table, pulls, between, committed):
    first, second = table.session(0, 2), table.session(1, 2)
    for step in range(6):
        rng = np.random.default_rng(step)
        batches = rng.integers(3 * ROWS, size=(2, ROWS))
        if pulls:
            second.pull(batches[1]), first.pull(batches[0])
        between(table, batches[0])
        for session, keys in zip((first, second), map(committed, batches), strict=True):
            pending = session.submit(keys, rng.standard_normal((len(keys), DIM), np.float32))
        pending.wait()
    return table.digest()


@pytest.mark.parametrize(
    "settings", [{}, {"admission": sw.MinCount(2), "evict_after": 2}], ids=["plain", "lifetimes"]
)
@pytest.mark.parametrize(
    ("between", "committed"),
    [(name, "the same keys") for name in BETWEEN] + [("nothing", name) for name in COMMITTED][1:],
)
def test_pulls_leave_no_trace(settings, between, committed):
    digests = set()
    for pulls in (False, True):
        with sw.connect("local://") as client:
            table = client.table("items", DIM, **settings)
            digests.add(digest(table, pulls, BETWEEN[between], COMMITTED[committed]))
    assert len(digests) == 1


def seconds_finding(client):
    return client.stats()[0]["seconds"]["finding"]


def submit_early(client, session, batches):
    """Returns once the server holds all of rank 0's step, and has begun to look its keys up."""
    before = seconds_finding(client)
    session.submit(batches)
    until(lambda: client.stats()[0]["tables"][0]["session"]["awaited"] == [1])
    until(lambda: seconds_finding(client) > before)


def test_keys_that_were_pulled_are_not_looked_up_again_while_their_step_waits(client):
    table, keys = client.table("items", DIM), np.arange(ROWS)
    first, second = table.session(0, 2), table.session(1, 2)
    first.submit(keys, first.pull(keys))
    time.sleep(0.1)
    assert seconds_finding(client) == 0
    second.close()


@pytest.mark.parametrize("between", [*BETWEEN, "another holder"])
def test_a_change_after_an_early_chunk_is_seen_by_its_step(client, between):
    tables = [client.table(name, DIM, optimizer=sw.SGD(1), initializer=sw.Zeros()) for name in "ab"]
    first, second = (client.session(tables, rank, 2, "sum") for rank in range(2))
    rng, every = np.random.default_rng(0), np.arange(-ROWS, ROWS + 1)

    def draw():
        grads = rng.integers(9, size=(2, ROWS, DIM)).astype(np.float32)
        return {"a": (rng.integers(ROWS, size=ROWS), grads[0]), "b": (every[::-2][1:], grads[1])}

    for _ in range(3):
        submit_early(client, first, early := draw())
        if between == "another holder":
            fenced, first = first, client.session(tables, 0, 2, "sum")
            with raises("fenced"):
                fenced.flush()
            submit_early(client, first, early := draw())
        else:
            BETWEEN[between](tables[0], early["a"][0])
        want = {table.name: table.pull(every) for table in tables}
        second.commit(late := draw())
        for table in tables:
            for keys, grads in (early[table.name], late[table.name]):
                np.subtract.at(want[table.name], keys + ROWS, grads)
            assert_same_bits(table.pull(every), want[table.name])


def test_an_early_chunk_of_many_small_tables_gives_each_its_own_rows(client):
    settings = {"optimizer": sw.SGD(1), "initializer": sw.Zeros()}
    tables = [client.table(f"{n:03}", 1, **settings) for n in range(600)]
    keys = {table.name: np.random.default_rng(n).permutation(20) for n, table in enumerate(tables)}
    first, second = (client.session(tables, rank, 2, "sum") for rank in range(2))
    for _ in range(2):
        submit_early(client, first, {name: (k, -1.0 * k[:, None]) for name, k in keys.items()})
        second.commit({})
    for name, rows in client.pull(keys).items():
        assert (rows[:, 0] == 2 * keys[name]).all()


def test_a_pull_longer_than_one_lookup_gives_each_row(client):
    keys = np.random.default_rng(0).permutation(400_000)
    table = client.table("items", 1, optimizer=sw.SGD(1))
    table.assign(keys, keys[:, None].astype(np.float32))
    with table.session() as session:
        session.commit(keys, -session.pull(keys))
    assert_same_bits(table.pull(keys), 2 * keys[:, None].astype(np.float32))


@pytest.mark.parametrize("dim", [1, 2, 8, 9, 16, 32, 64, 128, 300])
def test_every_width_sums_in_order_and_notices_an_overflow(client, dim):
    rng = np.random.default_rng(dim)
    keys, grads = rng.integers(200, size=1000), rng.standard_normal((1000, dim), np.float32)
    table = client.table("items", dim, optimizer=sw.SGD(1), initializer=sw.Zeros())
    want = np.zeros((200, dim), np.float32)
    np.add.at(want, keys, grads)
    session = table.session()
    session.commit(keys, grads)
    assert_same_bits(table.pull(np.arange(200)), 0 - want)

    grads[:, -1] = np.where(keys == keys[-1], 3e38, 0)
    with pytest.raises(sw.StepwireError, match=f"key {keys[-1]} add up to more"):
        session.commit(keys, grads)
    assert_same_bits(table.pull(np.arange(200)), 0 - want)
