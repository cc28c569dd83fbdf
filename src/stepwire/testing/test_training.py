"""Training without faults, on every transport."""

from typing import Literal

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import (
    LR,
    Array,
    assert_rows,
    assert_same_bits,
    batch,
    expected_rows,
    make_table,
    train,
)
from stepwire.testing._settings import BRIEF, PATIENCE, sized
from stepwire.testing._sites import Site
from stepwire.testing._waits import in_thread, raises

HUGE_ROWS = sized(100_000, 20_000)


@pytest.mark.parametrize("steps", [(20, 20, 20), (10, 10, 7), (3, 0, 5)])
def test_three_ranks_equal_the_numpy_reference(site: Site, steps: tuple[int, ...]) -> None:
    table = make_table(site.client)
    want = expected_rows(table, steps)
    for rank in [site.spawn(train, rank, 3, count) for rank, count in enumerate(steps)]:
        rank.result()
    assert_rows(table, want)
    assert table.step == max(steps)


def train_pipelined(client: sw.Client, rank: int, world: int, steps: int) -> None:
    table = client.table("items")
    with table.session(rank, world) as session:
        coming = session.prefetch(batch(rank, 0, table.dim)[0])
        for step in range(steps):
            keys, noise = batch(rank, step, table.dim)
            pending = session.submit(keys, coming.wait() + noise)
            coming = session.prefetch(batch(rank, step + 1, table.dim)[0])
        assert pending.wait() == steps - 1


def test_submit_and_prefetch_give_the_same_bits(site: Site) -> None:
    table = make_table(site.client)
    want = expected_rows(table, (30, 30))
    for rank in [site.spawn(train_pipelined, rank, 2, 30) for rank in range(2)]:
        rank.result()
    assert_rows(table, want)


def train_ahead(client: sw.Client, rank: int, wire: Literal["float32", "bfloat16"]) -> None:
    table = client.table("items")
    with table.session(rank, 2, wire=wire) as session:
        coming = session.prefetch(batch(rank, 0, table.dim)[0])
        for step in range(10):
            keys, noise = batch(rank, step, table.dim)
            rows = coming.wait()
            coming = session.prefetch(batch(rank, step + 1, table.dim)[0], ahead=1)
            session.commit(keys, rows + noise)


@pytest.mark.parametrize("wire", ["float32", "bfloat16"])
def test_prefetching_ahead_gives_the_reference_bits(site: Site, wire: str) -> None:
    table = make_table(site.client)
    want = expected_rows(table, (10, 10), wire)
    for rank in [site.spawn(train_ahead, rank, wire) for rank in range(2)]:
        rank.result()
    assert_rows(table, want)


def huge_batch(rank: int) -> tuple[Array, Array]:
    grads = np.random.default_rng(rank).standard_normal((HUGE_ROWS, 64), dtype=np.float32)
    return np.arange(HUGE_ROWS), grads


def commit_huge(client: sw.Client, rank: int) -> Array:
    keys, grads = huge_batch(rank)
    with client.table("items").session(rank, 2, "sum") as session:
        session.submit(keys, grads)
        return session.pull(keys)


def test_a_step_and_a_pull_many_times_the_ring(site: Site) -> None:
    make_table(site.client, dim=64, initializer=sw.Zeros())
    ranks = [site.spawn(commit_huge, rank) for rank in range(2)]
    want = 0 - np.float32(LR) * (huge_batch(0)[1] + huge_batch(1)[1])
    for rank in ranks:
        assert_same_bits(rank.result(), want)


def test_the_widest_row(site: Site) -> None:
    table = make_table(site.client, dim=65_536, initializer=sw.Zeros())
    keys, grads = np.arange(3), batch(0, 0, 65_536, rows=3)[1]
    with table.session() as session:
        session.commit(keys, grads, lr=1)
        assert_same_bits(session.pull(keys), -grads)


def test_empty_steps_count_and_change_nothing(site: Site) -> None:
    table = make_table(site.client)
    empty = table.digest()
    with table.session() as session:
        assert session.commit([], []) == 0
        assert session.commit(np.empty(0, int), np.empty((0, 5))) == 1
        assert session.pull([]).shape == (0, 5)
    assert (table.step, len(table), table.digest()) == (2, 0, empty)


def test_no_key_is_reserved(site: Site) -> None:
    table = make_table(site.client, dim=1, initializer=sw.Zeros())
    keys = np.array([0, -1, -2, -(2**63), 2**63 - 1])
    grads = np.arange(1, 6, dtype=np.float32)[:, None]
    with table.session() as session:
        session.commit(keys, grads, lr=1)
    assert len(table) == 5
    assert_same_bits(table.pull(keys), -grads)
    assert_same_bits(table.pull([0, 2**64 - 1, -2, 2**63, 2**63 - 1]), -grads)


def test_a_pull_sees_a_step_whole_or_not_at_all(site: Site) -> None:
    table = make_table(site.client, dim=64, initializer=sw.Zeros())
    rows, steps = sized(50_000, 10_000), sized(25, 5)
    keys, grads = np.arange(rows), -np.ones((rows, 64), np.float32)
    reader = site.spawn(read_until, keys, steps)
    with table.session() as session:
        for _ in range(steps):
            session.commit(keys, grads, lr=1)
    assert reader.result() > 0


def read_until(client: sw.Client, keys: Array, last: int) -> int:
    table, pulls, rows = client.table("items"), 0, None
    while rows is None or rows[0, 0] < last:
        rows, pulls = table.pull(keys, out=rows), pulls + 1
        assert rows.min() == rows.max()
    return pulls


def test_a_prefetch_does_not_see_a_later_step(site: Site) -> None:
    table = make_table(site.client, dim=64, initializer=sw.Zeros())
    keys = np.arange(HUGE_ROWS)
    with table.session() as session:
        before = session.prefetch(keys)
        session.submit([HUGE_ROWS - 1], np.ones((1, 64)), lr=1)
        keys[:] = HUGE_ROWS - 1
        after = session.prefetch(keys[:1])
        assert (after.wait() == -1).all()
        assert not before.wait().any()


def test_a_table_that_waits_holds_up_no_other(site: Site) -> None:
    waiting, busy = make_table(site.client, name="waiting"), make_table(site.client)
    want = expected_rows(busy, (5,))
    session = waiting.session(0, 2)
    pending = session.submit(*batch(0, 0, 5))
    parked = in_thread(session.pull, [1])
    train(site.client, 0, 1, 5)
    assert_rows(busy, want)
    waiting.session(1, 2).close()
    assert pending.wait() == 0
    assert_same_bits(parked.result(), waiting.pull([1]))


def abort_after_one_step(client: sw.Client) -> None:
    with client.table("items").session(1, 2) as session:
        session.commit(*batch(1, 0, 5))
        raise KeyError("the shard file is missing")


def test_an_abort_tells_the_others_who_and_why(site: Site) -> None:
    table = make_table(site.client)
    quitter = site.spawn(abort_after_one_step)
    with table.session(0, 2) as session:
        session.commit(*batch(0, 0, 5))
        digest = table.digest()
        with raises("session_failed", "rank 1 aborted it: KeyError: 'the shard file is missing'"):
            session.commit(*batch(0, 1, 5))
    with pytest.raises(KeyError):
        quitter.result()
    assert (table.step, table.digest()) == (1, digest)
    train(site.client, 0, 1, 2)
    assert table.step == 2


def test_a_timeout_names_the_missing_rank_and_loses_no_batch(site: Site) -> None:
    table = make_table(site.client)
    want = expected_rows(table, (1, 1, 1))
    punctual = site.spawn(train, 2, 3, 1)
    keys, noise = batch(0, 0, 5)
    with table.session(0, 3, timeout=BRIEF) as session:
        with pytest.raises(sw.StepTimeout) as caught:
            session.commit(keys, session.pull(keys) + noise)
        while caught.value.missing != [1]:  # Rank 2 may still be starting.
            pending = caught.value.pending
            with pytest.raises(sw.StepTimeout) as caught:
                pending.wait()
        assert isinstance(caught.value, TimeoutError)
        caught.match(rf"step 0 did not finish within {BRIEF} s: shard 0 .+ is waiting for rank 1 ")
        with raises("step_pending"):
            session.commit(keys, noise)
        late = site.spawn(train, 1, 3, 1)
        assert caught.value.pending.wait(timeout=PATIENCE) == 0
    punctual.result()
    late.result()
    assert_rows(table, want)
