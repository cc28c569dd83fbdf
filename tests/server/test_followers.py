"""Read-only servers: followers, checkpoints, and clients with the reading token."""

import contextlib
import urllib.error
import urllib.request

import numpy as np
import pytest

import stepwire as sw
from stepwire.server.snapshots import _reader
from tests.server.test_saves_while_training import KEYS, counting, training
from tests.support.exports import by_key
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises, until


def rows_of(table):
    return {key: row for batch in table.batches() for key, row in by_key(*batch).items()}


def await_copy(copy, table):
    def is_equal():
        with contextlib.suppress(sw.StepwireError):
            own = copy.table(table.name)
            return (own.step, rows_of(own)) == (table.step, rows_of(table))

    until(is_equal)


@contextlib.contextmanager
def following(*leaders, **options):
    with contextlib.ExitStack() as stack:
        servers = [sw.Server(fresh_url("shm"), follow=url, **options) for url in leaders]
        urls = [stack.enter_context(each).urls[0] for each in servers]
        yield stack.enter_context(sw.connect(urls, PATIENCE, token=options.get("token")))


@pytest.fixture
def leader():
    with sw.Server(fresh_url("tcp")) as server, sw.connect(server.urls, PATIENCE) as client:
        yield server.urls[0], client


def test_it_starts_during_training_and_a_pull_sees_whole_steps_of_all_tables(leader):
    url, client = leader
    tables, seen = [counting(client, "a", 64), counting(client, "b", 3)], set()
    with training(client, tables), following(url) as copy:
        while len(seen) < 4:
            found = copy.pull({"a": KEYS, "b": KEYS})
            [step] = np.unique(np.hstack(list(found.values())))
            seen.add(step)
        assert copy.stats()[0]["following"]["leader"] == url


def test_changes_that_were_slow_to_read_do_not_hold_the_next_ones_back(leader, monkeypatch):
    monkeypatch.setattr(_reader, "_FOLLOWER_REST_FACTOR", 1e9)
    monkeypatch.setattr(_reader, "_REST_SECONDS_MAX", 0.01)
    url, client = leader
    table = counting(client, "a", 64)
    with following(url) as copy:
        with table.session() as session:
            for _ in range(3):
                session.commit(KEYS, np.ones((len(KEYS), 64)))
                until(lambda: copy.table("a").step == table.step)
        np.testing.assert_array_equal(copy.table("a").pull(KEYS), table.pull(KEYS))


def test_it_follows_every_kind_of_change_on_two_shards(tmp_path):
    rng = np.random.default_rng(0)
    with (
        sw.Server(fresh_url("shm")) as first,
        sw.Server(fresh_url("tcp")) as second,
        sw.connect(urls := first.urls + second.urls, PATIENCE) as client,
        following(*urls) as copy,
    ):
        settings = {"optimizer": sw.Adam(), "admission": sw.MinCount(2), "evict_after": 3}
        table = client.table("t", 2, **settings)
        with table.session() as session:
            for keys in (*rng.integers(300, size=(8, 200)), [], []):
                session.commit(keys, rng.random((len(keys), 2)))
                await_copy(copy, table)
        handle = copy.table("t", 2, **settings)
        assert 0 < len(handle) == len(table)
        client.save(tmp_path / "saved")
        for change in (
            lambda: table.delete(range(150)),
            lambda: table.assign([1, 999], np.ones((2, 2))),
            lambda: client.load(tmp_path / "saved"),
        ):
            change()
            await_copy(copy, table)
        np.testing.assert_array_equal(
            *(t.pull(range(400), missing="initial") for t in (handle, table))
        )
        client.drop("t")
        until(lambda: not any(each["tables"] for each in copy.stats()))
        await_copy(copy, client.table("t", 5))
        assert copy.stats()[0]["bytes"] == 0


def test_a_write_is_refused_and_names_the_leader(leader, tmp_path):
    url, client = leader
    client.table("t", 1).assign([1], [[1.0]])
    with following(url) as copy:
        table = copy.table("t")
        for write in (
            lambda: table.assign([1], [[2.0]]),
            lambda: table.delete([1]),
            table.session,
            lambda: copy.drop("t"),
            lambda: copy.table("new", 1),
            lambda: copy.save(tmp_path / "saved"),
        ):
            with raises("read_only", url):
                write()
        assert table.pull(1) == 1


def test_it_is_ready_after_its_first_snapshot_and_outlasts_its_leader(data):
    def fetch(path):
        try:
            return urllib.request.urlopen(follower.metrics_url.replace("/metrics", path)).read()
        except urllib.error.HTTPError as refusal:
            return refusal.read()

    url = fresh_url("shm")
    with sw.Server(fresh_url("shm"), follow=url, metrics="127.0.0.1:0") as follower:
        assert b"first snapshot" in fetch("/ready")
        with ServerProcess(url, f"--data-dir={data}"), sw.connect(url) as client:
            client.table("t", 1).assign([1], [[1.0]])
            await_copy(copy := sw.connect(follower.urls, PATIENCE), client.table("t"))
        until(lambda: copy.stats()[0]["following"]["lag_seconds"] > 0.6)
        table = copy.table("t")
        assert (table.pull(1), fetch("/ready")) == (1, b"ready\n")
        assert b"stepwire_lag_steps 0" in fetch("/metrics")
        with ServerProcess(url, f"--data-dir={data}"), sw.connect(url) as client:
            client.table("t").assign([1], [[2.0]])
            until(lambda: table.pull(1) == 2)
        copy.close()


def test_one_that_is_stopped_costs_bounded_memory_and_catches_up(leader):
    url, client = leader
    table = counting(client, dim=4)
    with ServerProcess(fresh_url("shm"), f"--follow={url}") as follower:
        await_copy(copy := sw.connect(follower.url, PATIENCE), table)
        with follower.frozen(), table.session() as session:
            for _ in range(50):
                session.commit(KEYS, np.ones((len(KEYS), 4)))
            assert 0 < client.stats()[0]["snapshot_bytes"] < 150 * len(KEYS)
        await_copy(copy, table)
        copy.close()
    until(lambda: client.stats()[0]["snapshot_bytes"] == 0)


def test_a_checkpoint_is_served_with_no_leader(client, tmp_path):
    table = client.table("t", 2, optimizer=sw.Adam(), admission=sw.MinCount(2))
    table.assign([1, 2, 3], np.ones((3, 2)))
    client.dense("bias", [1.0, 2.0])
    client.save(tmp_path / "base")
    table.delete([1, 2])
    with table.session() as session:
        session.commit([2, 3], np.ones((2, 2)))
    client.save(tmp_path / "delta", base=tmp_path / "base")
    url = fresh_url("shm")
    with ServerProcess(url, f"--checkpoint={tmp_path / 'delta'}"):
        handle = (copy := sw.connect(url, PATIENCE)).table("t")
        assert copy.dense("bias").pull().tolist() == [1, 2]
        with raises("read_only", "checkpoint"):
            handle.delete([3])
    with sw.Server(url, checkpoint=tmp_path / "delta"), copy:
        assert (handle.step, rows_of(handle)) == (1, rows_of(table))


def test_the_reading_token_lets_a_client_and_a_follower_only_read(tmp_path):
    options = {
        "token": "w",
        "read_token": "r",
        "handlers": {"h": bytes},
        "data_dir": tmp_path / "d",
    }
    with (
        sw.Server(fresh_url("tcp"), **options) as server,
        sw.connect(server.urls, token="w") as writer,
        sw.connect(server.urls, token="r") as reader,
    ):
        session = (table := writer.table("t", 1)).session()
        session.commit([1], [[1.0]])
        own = reader.table("t", 1)
        assert (own.digest(), rows_of(own)) == (table.digest(), rows_of(table))
        reader.save(tmp_path / "saved")
        for write in (
            own.abort,
            own.session,
            lambda: own.delete([1]),
            lambda: reader.drop("t"),
            lambda: reader.table("new", 1),
            lambda: reader.call("h"),
            lambda: reader.exchange("t", bytes(56)),
            lambda: reader.checkpoint("c"),
            lambda: reader.load(tmp_path / "saved"),
        ):
            with raises("read_only", "reading token"):
                write()
        assert session.commit([1], [[1.0]]) == 1
        with following(*server.urls, token="r") as copy:
            await_copy(copy, table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"follow": "shm://a,shm://b"}, "one shard"),
        ({"follow": "shm://a", "data_dir": "d"}, "leave data_dir out"),
        ({"follow": "shm://a", "checkpoint": "d"}, "leave checkpoint out"),
        ({"read_token": "r"}, "needs another token"),
        ({"read_token": "r", "token": "r\n"}, "needs another token"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(ValueError, match=message):
        sw.Server(fresh_url("shm"), **options)
