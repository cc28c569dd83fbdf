"""A step reuses what its pulls found. Whatever happens in between, the rows come out the same."""

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits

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
