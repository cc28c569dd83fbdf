import resource

import numpy as np
import pytest

import stepwire as sw
from tests.support.sites import Site, raises


@pytest.fixture
def site():
    with Site("shm") as made:
        yield made


def fill(table, start, count):
    with table.session() as session:
        session.commit(np.arange(start, start + count), np.ones((count, table.dim), np.float32))


def snapshot(table):
    return len(table), table.step, table.digest(), table.pull(np.arange(100)).tobytes()


def test_at_max_memory_a_step_is_refused_whole(site):
    site.serve("--max-memory=2MB")
    table = site.client.table("items", 16)
    fill(table, 0, 10_000)
    before = snapshot(table)
    held = site.client.stats()[0]["bytes"]  # The index's salt decides how many segments it has.
    assert 800_000 < held < 1_000_000
    numbers = rf"at least 5,\d{{3}},\d{{3}} more bytes .* hold {held:,} bytes, .* is 2,000,000"
    with raises("out_of_memory", numbers):
        fill(table, 0, 75_000)
    with raises("out_of_memory", "cannot assign"):
        table.assign(np.arange(75_000), np.ones((75_000, 16)))
    assert snapshot(table) == before
    fill(site.client.table("other", 16), 0, 4000)  # The refused steps have used up nothing.
    fill(table, 0, 10_000)


@pytest.mark.parametrize("admission", [None, sw.MinCount(2)], ids=repr)
def test_a_step_that_the_index_has_no_room_for_is_taken_back(site, admission):
    """The rows fit, and so would a perfectly full index, so the step is refused half-way."""
    site.serve("--max-memory=1MB")
    table = site.client.table("items", 1, admission=admission)
    for _ in range(2):
        fill(table, 0, 1000)
    fill(table, 1000, 1000)
    before = snapshot(table)
    with raises("out_of_memory", "max_memory is 1,000,000"):
        fill(table, 0, 40_000 if admission else 48_000)
    assert snapshot(table) == before
    assert table.client.stats()[0]["bytes"] > 900_000
    fill(table, 0, 3000)
    assert len(table) == (2000 if admission else 3000)


def test_expired_and_deleted_rows_make_room(site):
    site.serve("--max-memory=3MB")
    table = site.client.table("items", 64, evict_after=1)
    for step in range(6):
        fill(table, step * 9000, 9000)
        if step % 2:
            table.delete(np.arange(step * 9000, step * 9000 + 9000))
        else:
            fill(table, 0, 0)
    assert (table.step, len(table)) == (9, 0)


def test_when_the_machine_has_no_memory_a_step_is_refused_whole(site):
    table = site.client.table("items", 1024, optimizer=sw.Adam())
    fill(table, 0, 1000)
    with open(f"/proc/{site.server.pid}/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + (200 << 20)
    before = snapshot(table)
    resource.prlimit(site.server.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    with raises("out_of_memory", "machine has no memory"):
        fill(table, 0, 20_000)
    resource.prlimit(site.server.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert snapshot(table) == before
