"""Outside Sync, a job that is started again goes on at each rank's count."""

import contextlib

import numpy as np
import pytest

import stepwire as sw
from stepwire.wire._codes import Op
from stepwire.wire._messages import Abort
from tests.client.sessions.test_modes import every_mode, scale
from tests.client.shards import KEYS, Shards, die, grads, seat, status, times_out, totals
from tests.support.sites import PATIENCE, fresh_url, raises, until
from tests.support.stores import DurableStore

ASYNC = sw.Async()


def train(session, rank, stop, factor=1):
    """Each of a rank's 7 batches has a bit of its own in the rows."""
    for batch in range(session.step, stop):
        session.commit(KEYS, grads(factor * 2 ** (7 * rank + batch)))


def interrupt(table, rank, stop, world=2, mode=ASYNC, **options):
    with pytest.raises(KeyError), seat(table, rank, world, mode=mode, **options) as session:  # noqa: PT012
        train(session, rank, stop, scale(mode, world))
        raise KeyError


def first_step(table, rank=0, world=2, mode=ASYNC, **options):
    step = seat(table, rank, world, mode=mode, **options).step
    table.abort(keep_counts=True)
    return step


@every_mode
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)], ids=str)
def test_every_rank_goes_on_through_several_failures_and_then_starts_afresh(shards, mode, order):
    table, factor = shards.table(), scale(mode, 3)
    with seat(shards.table(), 0, 3, mode=mode) as finished:
        train(finished, 0, 7, factor)
    train(bystander := seat(shards.table(), 1, 3, mode=mode), 1, 4, factor)
    bystander.flush()
    interrupt(shards.table(), 2, 2, 3, mode)
    interrupt(shards.table(), 2, 5, 3, mode)  # The other ranks have no part in this attempt.
    for rank in order:
        with seat(table, rank, 3, mode=mode) as session:
            assert session.step == (7, 4, 5)[rank]
            train(session, rank, 7, factor)
    assert totals(table) == {2**21 - 1}
    assert [first_step(table, rank, 3, mode) for rank in order] == [0, 0, 0]


def test_a_count_belongs_to_its_job_and_outlasts_other_jobs(shards):
    table = shards.table()
    interrupt(table, 0, 3, job="a")
    interrupt(table, 0, 5)
    with table.session() as other:
        other.commit([], [])
    table.alter(optimizer=sw.SGD(0.5))
    assert [first_step(table, job=job) for job in ("b", "a", None)] == [0, 3, 5]
    assert first_step(table, mode=sw.Geo()) == 0
    assert first_step(table, mode=sw.Geo(), job="a", rank_timeout=9) == 3
    with raises("step_mismatch", "has had 3 steps"):
        first_step(table, job="a", step=4)
    for number in range(16):
        first_step(table, job=f"later {number}")
    assert first_step(table, job="a") == 0


@every_mode
def test_a_named_job_counts_on_after_every_rank_has_closed(shards, mode):
    table, factor = shards.table(), scale(mode, 2)
    for stop in (3, 7, 7):
        for rank in (0, 1):
            with seat(table, rank, mode=mode, job="a") as session:
                train(session, rank, stop, factor)
    assert totals(table) == {2**14 - 1}
    assert [first_step(table, mode=mode, job=job) for job in "ab"] == [7, 0]


def test_a_close_that_one_shard_missed_doubles_nothing(tmp_path):
    urls = [fresh_url("shm") for _ in "01"]
    with sw.Server(urls[0], threads=1):
        with sw.Server(urls[1], threads=1, data_dir=tmp_path):
            client = sw.connect(urls, PATIENCE)
            table = client.table("items", 2, optimizer=sw.SGD(1), initializer=sw.Zeros())
            train(session := seat(table, 0, 1, mode=ASYNC, job="a"), 0, 7)
            session.flush()
        with times_out(session, code="unreachable", seconds=0.2):
            session.close()
        with client, sw.Server(urls[1], threads=1, data_dir=tmp_path):
            assert first_step(table, world=1, job="a") == 7


def test_finished_jobs_do_not_push_out_an_interrupted_one(shards):
    interrupt(table := shards.table(), 0, 3, job="a")
    for number in range(20):
        with seat(table, 0, 1, mode=ASYNC, job=f"later {number}") as session:
            train(session, 0, 1)
    assert [first_step(table, job="a"), first_step(table, world=1, job="later 19")] == [3, 1]


@pytest.mark.parametrize("end", ["exception", "death"])
def test_a_job_cannot_change_its_world_until_it_has_finished(shards, end):
    client, table = shards.connect(), shards.table()
    if end == "exception":
        interrupt(table, 0, 3, job="a")
    else:
        seat(shards.table(client), 0, mode=ASYNC, job="a").submit(KEYS, grads(1)).wait()
        die(client)
        until(lambda: all(s["tables"][0]["session"]["disconnected"] for s in table.client.stats()))
    with raises("config_mismatch", "world=2, not 3; go on with that world, or give a new job"):
        first_step(table, world=3, job="a")
    assert first_step(table, world=3, job="b") == 0
    for rank in (0, 1):
        seat(table, rank, mode=ASYNC, job="a").close()
    assert first_step(table, world=3, job="a") == 0


@pytest.mark.parametrize("job", [None, "a"])
def test_only_a_job_with_no_name_warns_that_it_goes_on(shards, job, caplog):
    interrupt(table := shards.table(), 0, 3, job=job)
    assert "goes on at" not in caplog.text
    assert first_step(table, job=job) == 3
    assert ("rank 0 goes on at step 3" in caplog.text) == (job is None)


@pytest.mark.parametrize("has_failed", [False, True])
@pytest.mark.parametrize("aborted", [0, 1])
@pytest.mark.parametrize("job", [None, "a"])
def test_an_abort_forgets_only_a_job_with_no_name(shards, job, aborted, has_failed):
    client = shards.connect()
    *tables, unrelated = [shards.table(client, name) for name in "abc"]
    client.session(tables, mode=ASYNC, job=job).submit({"b": (KEYS, grads(1))}).wait()
    interrupt(unrelated, 0, 3)
    if has_failed:
        tables[0].abort(keep_counts=True)
    tables[aborted].abort()
    assert client.session(tables, mode=ASYNC, job=job).step == (job is not None)
    assert first_step(unrelated) == 3


def test_a_dead_job_that_is_tuned_differently_goes_on(shards):
    client, table = shards.connect(), shards.table()
    train(session := seat(shards.table(client), 0, mode=ASYNC, job="a"), 0, 3)
    session.flush()
    die(client)
    until(
        lambda: all(each["tables"][0]["session"]["disconnected"] for each in table.client.stats())
    )
    assert first_step(table, mode=sw.Async(staleness=2), job="a") == 3


def test_a_step_that_a_shard_refuses_keeps_the_counts():
    with Shards(2, held_bytes=4096) as shards:
        train(session := seat(table := shards.table(), 0, mode=ASYNC), 0, 3)
        with raises("limit_exceeded"):
            session.submit(np.arange(5000), np.ones((5000, 2))).wait()
        assert first_step(table) == 3


@pytest.mark.parametrize("shard", [0, 1])
def test_an_abort_that_reached_one_shard_keeps_the_counts_on_all(shard):
    with Shards(2) as shards:
        table = shards.table()
        for rank in (0, 1):
            train(session := seat(shards.table(), rank, mode=ASYNC), rank, 3 + rank)
            session.flush()
        cluster, abort = table._remote.cluster, Abort(status(table, shard).session, "a test")
        cluster.finish(cluster.call_one(shard, Op.ABORT, abort, table._remote.ids), "an abort")
        assert [seat(table, rank, mode=ASYNC).step for rank in (0, 1)] == [3, 4]


@pytest.mark.parametrize("loaded", ["a", "b"])
def test_a_load_of_any_of_the_tables_starts_the_job_afresh(shards, loaded, data):
    client = shards.connect()
    tables = [shards.table(client, name) for name in "ab"]
    client.save(data, tables=[loaded])
    client.session(tables, mode=ASYNC).submit({"b": (KEYS, grads(1))}).wait()
    tables[1].abort(keep_counts=True)
    assert first_step(tables[0], world=1) == 0
    assert client.session(tables, mode=ASYNC).step == 1
    tables[0].abort(keep_counts=True)
    client.load(data)
    assert client.session(tables, mode=ASYNC).step == 0


def compact(table, folder):
    """Makes changes until a state has taken the place of every log that there is now."""
    logs = [*folder.glob("log-*")]
    assert logs
    until(lambda: table.delete(np.arange(100, 5000)) or not any(each.exists() for each in logs))


@pytest.mark.parametrize("keeper", ["log", "compacted log", "store"])
def test_counts_outlast_restarts_of_the_servers(keeper, tmp_path):
    urls, stores = [fresh_url("shm") for _ in "01"], [DurableStore(), DurableStore()]
    limits = sw.Limits(log_bytes=1 if keeper == "compacted log" else 1 << 30)

    @contextlib.contextmanager
    def restarted():
        with contextlib.ExitStack() as stack:
            for n, url in enumerate(urls):
                kept = (
                    {"store": stores[n]} if keeper == "store" else {"data_dir": tmp_path / str(n)}
                )
                stack.enter_context(sw.Server(url, threads=1, limits=limits, **kept))
            client = stack.enter_context(sw.connect(urls, PATIENCE))
            yield (table := client.table("items", 2, optimizer=sw.SGD(1), initializer=sw.Zeros()))
            for folder in tmp_path.iterdir() if keeper == "compacted log" else ():
                compact(table, folder)

    with restarted() as table:
        interrupt(table, 0, 3)
    with restarted() as table:
        interrupt(table, 1, 2)
    with restarted() as table, seat(table, 1, mode=ASYNC) as session:
        train(session, 1, 7)
    with restarted() as table, seat(table, 0, mode=ASYNC) as session:
        train(session, 0, 7)
    with restarted() as table:
        assert (totals(table), first_step(table)) == ({2**14 - 1}, 0)
        interrupt(table, 0, 3)
        interrupt(table, 0, 2, job="a")
        table.abort()
    with restarted() as table:
        assert [first_step(table, job=job) for job in (None, "a")] == [0, 2]
