"""Geo: local training, and the changes that reach the server."""

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import batch
from tests.client.shards import KEYS, grads, seat, totals
from tests.support.sites import raises

OPTIMIZERS = [
    sw.SGD(0.1),
    sw.Adagrad(0.1, 0.1),
    sw.RowwiseAdagrad(0.1),
    sw.Adam(0.1),
    sw.GroupAdagrad(0.1),
    sw.GroupAdam(0.1),
]


def train(table, mode, steps):
    with table.session(mode=mode) as session:
        for step in steps:
            keys, noise = batch(0, step, 5, rows=10)
            session.commit(keys, session.pull(keys) + noise)
    return table.pull(np.arange(50))


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: type(each).__name__)
def test_one_rank_follows_sync_since_its_slots_outlive_a_refresh(shards, optimizer):
    client = shards.connect()
    sync, geo = (client.table(n, 5, optimizer=optimizer, initializer=sw.Constant(1)) for n in "ab")
    want = train(sync, sw.Sync(), range(30))
    np.testing.assert_allclose(train(geo, sw.Geo(4), range(30)), want, atol=1e-4)
    assert geo.step == 8


@pytest.mark.parametrize("optimizer", OPTIMIZERS[-2:], ids=lambda each: type(each).__name__)
def test_a_later_step_of_a_group_optimizer_keeps_the_changes(client, optimizer):
    table = client.table("items", 5, optimizer=optimizer)
    train(table, sw.Sync(), range(10))
    before = train(table, sw.Geo(4), range(10, 20))
    with table.session() as session:
        session.commit(np.arange(50), np.zeros((50, 5)), lr=0)
    trained = before.any(axis=1)
    np.testing.assert_allclose(table.pull(np.arange(50))[trained], before[trained], atol=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS[-2:], ids=lambda each: type(each).__name__)
def test_a_group_optimizers_copies_go_on_from_the_rows_that_were_fetched(client, optimizer):
    table, keys = client.table("items", 5, optimizer=optimizer), np.arange(50)
    with table.session(mode=sw.Geo(1)) as session:
        session.submit(keys, np.ones((50, 5))).wait()
        table.assign(keys, np.full((50, 5), 3.0))
        session.commit(keys, np.zeros((50, 5)), lr=1e-9)
    np.testing.assert_allclose(table.pull(keys), 3, atol=1e-5)


def test_changes_are_divided_and_the_other_ranks_are_seen_after_a_refresh(shards):
    table = shards.table()
    first, second = (seat(shards.table(), rank, mode=sw.Geo(2)) for rank in range(2))
    first.commit(KEYS, grads(2))
    second.commit(KEYS, grads(16))
    assert (totals(first), totals(second), totals(table)) == ({2}, {16}, {0})
    first.commit(KEYS, grads(4))
    assert (totals(first), totals(second), totals(table)) == ({3}, {16}, {3})
    second.commit(KEYS, grads(32))
    assert (totals(second), totals(first), totals(table)) == ({27}, {3}, {27})


def test_rows_that_are_only_read_are_not_created_and_go_stale(shards):
    table = shards.table()
    with seat(table, 0, 1, mode=sw.Geo(1)) as session:
        session.pull(KEYS)
        table.assign([1], [[5.0, 5.0]])
        assert totals(session) == {0}
        session.commit([0], [[-1.0, -1.0]])
        assert totals(session) == {0, 1, 5}
    assert len(table) == 2


def test_the_copies_have_a_limit(shards):
    table = shards.table()
    with seat(table, 0, 1, mode=sw.Geo(1000, max_rows=12)) as session:
        for _ in range(3):
            for keys in np.split(KEYS, 6):
                session.commit(np.repeat(keys, 3), np.full((15, 2), -1.0))
                assert session._copies["items"].rows.store.rows <= 12
        with raises("limit_exceeded", "30 distinct keys.* max_rows"):
            session.commit(KEYS, grads(1))
        assert session.step == 18
    assert totals(table) == {9}


def test_a_copy_that_overflows_fails_the_session_and_changes_no_row(shards):
    table = shards.table()
    session = seat(table, 0, 1, mode=sw.Geo(5))
    for _ in range(2):
        session.commit(KEYS, grads(3e38))
    with raises("not_finite"):
        session.close()
    assert len(table) == 0
