"""A table that can no longer be used names its ways out, and each of them works."""

import shutil

import pytest

import stepwire as sw
from stepwire.client.rpc import _remote_table
from stepwire.store._settings import TableSettings
from tests.client.repairs.pair import Pair, batches, state, tables, train
from tests.client.shards import KEYS, Shards, grads, totals
from tests.client.test_versions import dying_between_swaps
from tests.support.sites import raises


def leave_a_session(pair):
    with sw.connect(pair.urls) as client:
        client.session(tables(client)).commit(batches(5))


def restart_empty(pair, shard):
    leave_a_session(pair)
    pair.servers[shard].close()
    shutil.rmtree(pair.folders[shard])
    pair.start(shard)


def put_back_a_copy(pair, shard, copy):
    pair.servers[shard].close()
    shutil.rmtree(pair.folders[shard])
    shutil.copytree(copy, pair.folders[shard])
    pair.start(shard)


def lose_steps(pair, shard):
    shutil.copytree(pair.folders[shard], copy := pair.folders[0].with_name("copy"))
    train(pair.connect(), 2, 3)
    put_back_a_copy(pair, shard, copy)


def lose_the_tables(pair, shard):
    train(pair.connect(), 2)
    put_back_a_copy(pair, shard, pair.folders[0].with_name(f"first {shard}"))


def load_half(pair, shard):
    leave_a_session(pair)
    with dying_between_swaps(shard):
        pair.connect().load(pair.folders[0].with_name("saved"))


@pytest.mark.parametrize("way_out", ["drop", "load"])
@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize("harm", [restart_empty, lose_steps, lose_the_tables, load_half])
def test_a_broken_table_is_dropped_or_loaded(tmp_path, monkeypatch, harm, shard, way_out):
    monkeypatch.setattr(_remote_table, "_SWAP_SECONDS_MAX", 0)
    with Pair(tmp_path, fsync=False) as pair:
        for number, folder in enumerate(pair.folders):
            shutil.copytree(folder, tmp_path / f"first {number}")
        train(client := pair.connect(), 0, 1)
        client.save(tmp_path / "saved")
        saved = state(client)
        harm(pair, shard)
        client = pair.connect()
        for use in (lambda: train(client, 9), lambda: client.save(tmp_path / "next")):
            with pytest.raises(sw.StepwireError, match="drop") as caught:
                use()
            assert "load" in caught.value.message
        if way_out == "drop":
            assert [client.drop(name) for name in "aba"] == [True, True, False]
            train(client, 0, 1)
        else:
            client.load(tmp_path / "saved")
        assert state(client) == saved
        client.save(tmp_path / "next")


def test_shards_that_were_claimed_in_two_orders_are_freed_by_a_drop():
    with Shards(2) as shards:
        right, wrong = shards.connect(), shards.connect(shards.urls[::-1])
        for client in (right, wrong):  # Each racer has got as far as its own first shard.
            cluster = client._cluster
            _remote_table._ask(cluster, "items", cluster.deadline(), [0], TableSettings(2))
        with raises("shard_mismatch", r"client\.drop"):
            shards.table(right)
        assert right.drop("items")
        shards.table(right).assign(KEYS, grads(-1))


def test_a_drop_through_the_wrong_urls_loses_nothing(tmp_path):
    with Shards(2) as ours, Shards(2) as theirs, Shards(1) as spare:
        whole = [ours.table(), theirs.table()]
        for table in whole:
            table.assign(KEYS, grads(-1))
        whole[0].client.save(tmp_path / "saved")
        whole[1].client.load(tmp_path / "saved")  # Both jobs have one model now.
        with Shards(2) as busy:  # This job has no table of that name.
            busy.table(name="other")
            with raises("shard_mismatch", "different jobs"):
                ours.connect([ours.urls[0], busy.urls[1]]).drop("items")
        for urls in (ours.urls[:1], ours.urls + spare.urls, [ours.urls[0], theirs.urls[1]]):
            with raises("shard_mismatch", "nothing was dropped"):
                ours.connect(urls).drop("items")
        with whole[0].session(), raises("table_in_use", "ranks are connected"):
            ours.connect([ours.urls[0], *spare.urls]).drop("items")
        assert [totals(table) for table in whole] == [{1}, {1}]


def test_a_job_that_restarts_on_empty_servers_does_not_save_over_its_model(tmp_path):
    with Shards(1) as first, Shards(1) as restarted:
        with (table := first.table()).session() as session:
            session.commit(KEYS, grads(1))
        table.client.save(tmp_path / "latest")
        anew = restarted.table()
        with raises("file_error", "trained table 'items'"):
            anew.client.save(tmp_path / "latest")
        anew.client.load(tmp_path / "latest")
        assert totals(anew) == {1}
