"""assign, delete and batches."""

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits
from tests.support.sites import fresh_url, in_thread, raises


@pytest.fixture(params=[1, 3])
def table(request):
    """Requests are limited to 64 KiB, so that assign and delete need many."""
    limits = sw.Limits(frame_bytes=1 << 16, chunk_bytes=1 << 16)
    servers = [sw.Server(fresh_url("shm"), limits=limits) for _ in range(request.param)]
    with sw.connect([server.urls[0] for server in servers]) as client:
        yield client.table("items", 3)
    for server in servers:
        server.close()


def test_what_is_assigned_is_listed_once(table):
    rng = np.random.default_rng(0)
    keys = rng.permutation(200_000).astype(np.uint64)
    rows = rng.standard_normal((200_000, 3), dtype=np.float32)
    table.assign(keys, rows)
    table.delete(np.arange(150_000, 250_000))
    batches = list(table.batches(size=8000))
    assert max(len(batch) for batch, _ in batches) == 8000
    listed_keys, listed_rows = map(np.concatenate, zip(*batches, strict=True))
    assert sorted(listed_keys.tolist()) == list(range(150_000))
    assert_same_bits(listed_rows[listed_keys.argsort()], rows[keys.argsort()][:150_000])
    assert (len(table), table.step) == (150_000, 0)


def test_the_last_row_of_a_repeated_key_counts(table):
    table.assign(np.arange(20_000) % 2, np.arange(60_000.0).reshape(-1, 3))
    assert table.pull([0, 1])[:, 0].tolist() == [59_994, 59_997]


def test_nothing_to_do(table):
    table.assign([], [])
    table.delete([])
    table.delete([5])
    assert list(table.batches()) == []


def test_bad_rows_assign_nothing(table):
    rows = np.ones((20_000, 3))
    rows[-1, 1] = 1e300
    with raises("not_finite", "key 19999"):
        table.assign(np.arange(20_000), rows)
    with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        table.assign([1, 2], np.ones((3, 2)))
    assert len(table) == 0


@pytest.mark.parametrize("change", ["step", "assign", "delete"])
def test_batches_gives_the_table_as_it_was_at_the_start(table, change):
    table.assign(np.arange(100), np.ones((100, 3)))
    batches = table.batches(size=10)
    listed = [next(batches)]
    if change == "step":
        table.session().commit([1], np.ones((1, 3)))
    elif change == "assign":
        table.assign([1], np.zeros((1, 3)))
    else:
        table.delete([1])
    keys, rows = map(np.concatenate, zip(*listed, *batches, strict=True))
    assert (sorted(keys), rows.tolist()) == (list(range(100)), [[1] * 3] * 100)


def test_a_digest_or_pull_beside_changes_sees_each_whole(client):
    table = client.table("items", 32, optimizer=sw.SGD(1))
    keys, ones = np.arange(60_000), np.ones((60_000, 32), np.float32)
    allowed = set()
    for value in (1, 0):
        table.assign(keys, ones * value)
        allowed.add(table.digest())

    def change():
        with table.session() as session:
            for _ in range(15):
                table.assign(keys, ones)
                session.commit(keys, ones)

    def watch(look):
        seen = {look()}
        while not changing.done():
            seen.add(look())
        return seen

    changing = in_thread(change)
    digests = [in_thread(watch, table.digest) for _ in range(3)]
    assert watch(lambda: np.ptp(table.pull(keys))) == {0}
    changing.result()
    for seen in digests:
        assert seen.result() <= allowed
