"""A follower never trades a model for nothing, and keeps up at the cost of what has changed."""

import contextlib
import urllib.request
from unittest import mock

import numpy as np
import pytest

import stepwire as sw
from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.checkpoint._part import Layout, Part
from stepwire.client.checkpoints import _loading
from stepwire.client.rpc import _remote_table
from stepwire.server.following._replica import Replica
from tests.client.repairs import pair as pairs
from tests.client.shards import KEYS, Shards, grads, totals
from tests.client.test_versions import step
from tests.server.test_followers import await_copy, following
from tests.support.sites import PATIENCE, fresh_url, raises, until


def stoppage(copy):
    return copy.stats()[0]["following"]["stopped"] or {"code": None, "message": ""}


def make(client, name="items"):
    return client.table(name, 2, optimizer=sw.SGD(1), initializer=sw.Zeros())


@contextlib.contextmanager
def leading(url, **options):
    with sw.Server(url, **options), sw.connect(url, PATIENCE) as client:
        yield client


@pytest.fixture
def sent_rows(monkeypatch):
    """The rows of each part that any follower takes."""

    def add(replica, position, data, real=Replica.add):
        sizes.append(
            len(
                Part(
                    Layout.of(replica._installer.tables[position].settings).for_weights(), data
                ).keys
            )
        )
        real(replica, position, data)

    sizes = []
    monkeypatch.setattr(Replica, "add", add)
    return sizes


def test_it_keeps_its_model_until_a_leader_that_restarted_empty_has_loaded_one(tmp_path, caplog):
    url = fresh_url("shm")
    follower = sw.Server(fresh_url("shm"), follow=url, metrics="127.0.0.1:0")
    with follower, contextlib.ExitStack() as stack:
        with leading(url) as client:
            step(table := make(client))
            client.save(tmp_path / "saved")
            step(table)
            await_copy(copy := stack.enter_context(sw.connect(follower.urls, PATIENCE)), table)
            handle = copy.table("items")
            assert (handle.version, stoppage(copy)["code"]) == (table.version, None)
        until(lambda: stoppage(copy)["code"] == "unreachable")
        with leading(url) as client:
            until(lambda: "no longer has table 'items'" in stoppage(copy)["message"])
            make(client, "unrelated")
            with following(follower.urls[0]) as second:
                assert (totals(second.table("items")), stoppage(second)["code"]) == (
                    {2},
                    "state_lost",
                )
            step(make(client), 7)
            until(lambda: "created another model" in stoppage(copy)["message"])
            metrics = urllib.request.urlopen(follower.metrics_url).read()
            assert b'stepwire_following_stopped{code="state_lost"} 1' in metrics
            assert "has stopped following" in caplog.text
            assert "Load a checkpoint" in caplog.text
            assert "given up" not in caplog.text
            assert (totals(handle), len(copy.stats()[0]["tables"])) == ({2}, 1)
            client.load(tmp_path / "saved")
            until(lambda: totals(handle) == {1})
            assert (stoppage(copy)["code"], len(copy.stats()[0]["tables"])) == (None, 2)


def test_a_load_that_discards_and_fails_does_not_empty_it(tmp_path):
    def fail(*_):
        until(lambda: stoppage(copy)["code"] == "state_lost")
        raise KeyboardInterrupt

    with leading(url := fresh_url("shm")) as client, following(url) as copy:
        step(table := make(client))
        client.save(tmp_path / "saved")
        step(table)
        await_copy(copy, table)
        with mock.patch.object(_loading, "_put", fail), pytest.raises(KeyboardInterrupt):
            client.load(tmp_path / "saved", discard_old=True)
        handle = copy.table("items")
        assert totals(handle) == {2}
        client.load(tmp_path / "saved", discard_old=True)
        until(lambda: totals(handle) == {1})


def test_after_an_absence_it_drops_what_a_user_has_dropped_and_copies_only_what_differs(
    data, sent_rows
):
    url, options = fresh_url("shm"), {"data_dir": data, "limits": sw.Limits(log_bytes=1)}
    with contextlib.ExitStack() as stack:
        with leading(url, **options) as client:
            for name in ("same", "changed", "dropped", "made again"):
                step(make(client, name))
            copy = stack.enter_context(following(url))
        with leading(fresh_url("shm"), **options) as client:
            client.drop("dropped"), client.drop("made again")
            client.table("made again", 5)
            for _ in range(30):  # The log is compacted.
                step(make(client, "changed"))
        sent_rows.clear()
        with leading(url, **options):
            until(lambda: len(copy.stats()[0]["tables"]) == 3)
            assert (totals(copy.table("changed")), copy.table("made again").dim) == ({31}, 5)
            assert sent_rows == [len(KEYS)]


def test_one_that_outgrows_its_memory_serves_its_last_state_and_catches_up_later():
    with leading(url := fresh_url("shm")) as client:
        step(small := make(client))
        table = client.table("t", 16)
        table.assign(KEYS, np.ones((len(KEYS), 16)))
        with following(url, max_memory=8 << 20) as copy:
            own = copy.table("t")
            with client.session([small, table]) as session:
                many = np.arange(200_000), np.ones((200_000, 16))
                session.commit({"items": (KEYS, grads(1)), "t": many})
            until(lambda: stoppage(copy)["code"] == "out_of_memory")
            assert (len(own), totals(own), totals(copy.table("items"))) == (len(KEYS), {1}, {1})
            table.delete(np.arange(10, 200_000))
            await_copy(copy, table)
            assert (len(own), stoppage(copy)["code"]) == (10, None)


def test_one_that_has_filled_its_memory_bit_by_bit_goes_on_once_its_leader_shrinks():
    with leading(url := fresh_url("shm")) as client, following(url, max_memory=4 << 20) as copy:
        table, rows = client.table("t", 256), 0
        while stoppage(copy)["code"] is None:
            table.assign(np.arange(rows, rows := rows + 300), np.ones((300, 256)))
            until(lambda: stoppage(copy)["code"] or copy.stats()[0]["bytes"] > rows * 1024)
        table.delete(np.arange(2000, rows))
        await_copy(copy, table)


def test_followers_at_different_steps_give_no_listing_of_both(monkeypatch):
    def begin(replica, changes, real=Replica.begin):
        if changes.shard == 0:
            raise MemoryError
        real(replica, changes)

    with Shards(2) as shards, following(*shards.urls) as copy:
        step(table := shards.table())
        await_copy(copy, table)
        monkeypatch.setattr(Replica, "begin", begin)
        until(lambda: stoppage(copy)["code"])
        step(table), step(table)
        until(lambda: totals(copy.table("items")) == {1, 3})
        own = copy.table("items")
        for read in (own.digest, lambda: next(own.batches()), lambda: own.version):
            with raises("step_mismatch", "ask their leaders"):
                read()


def test_followers_of_two_jobs_do_not_pass_for_one_table(monkeypatch):
    monkeypatch.setattr(_remote_table, "_SWAP_SECONDS_MAX", 0)
    with Shards(2) as ours, Shards(2) as theirs:
        ours.table(), theirs.table()
        with following(ours.urls[0], theirs.urls[1]) as copy:
            for read in (lambda: copy.table("items"), lambda: copy.pull({"items": KEYS})):
                with raises("state_lost", "different models"):
                    read()


def test_an_undo_and_a_delta_of_an_evicting_table_cost_what_has_changed(tmp_path, sent_rows):
    def delta(name, base):
        hidden = [each.rename(f"{each}.away") for each in tmp_path.glob("*/parts-*")]
        client.save(tmp_path / name, base=tmp_path / base)
        for each in hidden:
            each.rename(each.with_suffix(""))
        with sw.connect("local://") as loader:
            loader.load(tmp_path / name)
            assert pairs.state(loader) == pairs.state(client)
        saved = Checkpoint(tmp_path / name).tables["a"]
        assert sum(len(part.keys) for part in saved.parts()) == len(table)

    with pairs.Pair(tmp_path, fsync=False) as pair:
        table, idle = pairs.tables(client := pair.connect())[0], np.arange(1000, 3000)
        pairs.train(client, 0, 3)  # The rows of the first batch expire in the next step.
        table.assign(idle, np.ones((len(idle), 2)))
        with sw.Server(fresh_url("shm"), follow=pair.urls[0]) as follower:
            copy = pair.enter_context(sw.connect(follower.urls, PATIENCE))
            before = copy.stats()[0]["tables"][0]
            sent_rows.clear()
            pair.die_between_shards(6)
            until(lambda: copy.stats()[0]["tables"][0]["clock"] == 3)
            pairs.train(client)
            until(lambda: copy.stats()[0]["tables"][0]["clock"] == 2)
            assert copy.stats()[0]["tables"][0]["rows"] == before["rows"]
            assert 0 < sum(sent_rows) < 200
        client.save(tmp_path / "0")
        for number in (1, 2, 3):
            pairs.train(client, 6 + number)
            delta(str(number), str(number - 1))
