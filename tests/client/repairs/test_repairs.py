"""A step that reached only some shards. tests/simulation/ tries the orders that a test cannot."""

import shutil

import numpy as np
import pytest

import stepwire as sw
from tests.client.repairs.pair import KEYS, Pair, batches, clocks, state, tables, train, undisturbed
from tests.support.sites import raises, until


@pytest.fixture
def pair(tmp_path):
    with Pair(tmp_path) as made:
        train(made.connect(), 0, 1)
        yield made


@pytest.mark.parametrize("between", ["nothing", "restart", "compaction"])
def test_a_successors_other_batch_is_there_whole(pair, between):
    pair.die_between_shards(2)
    if between == "compaction":
        pair.restart(0, limits=sw.Limits(log_bytes=1))
        other = pair.connect().table("z", 64)
        until(lambda: other.delete(np.arange(20_000)) or list(pair.folders[0].glob("state-*")))
    if between != "nothing":
        pair.restart(0)
    client = pair.connect()
    assert [shard[:2] for shard in clocks(client)] == [[3, 3], [2, 2]]
    assert train(client, 7, 3) == [2, 3]
    assert state(client) == undisturbed(lambda calm: train(calm, 0, 1, 7, 3))


def test_a_session_on_other_tables_first_repairs_the_whole_earlier_one(pair):
    pair.die_between_shards(2)
    train(client := pair.connect(), 7, names="bc")
    assert clocks(client) == [[2, 3, 3]] * 2
    calm = undisturbed(lambda c: (train(c, 0, 1), train(c, 7, names="bc")), "abc")
    assert state(client, "abc") == calm


def test_an_undo_keeps_what_was_assigned_or_deleted_since(pair):
    def edit(client):
        for table in tables(client):
            table.assign(KEYS[30:] + 10, np.full((10, table.dim), 9.0))
            table.delete(KEYS[30:])

    pair.die_between_shards(2)
    edit(client := pair.connect())
    train(client)
    assert state(client) == undisturbed(lambda calm: (train(calm, 0, 1), edit(calm)))


@pytest.mark.parametrize("way", ["save", "checkpoint"])
def test_a_save_leaves_out_a_step_that_only_some_shards_have(pair, tmp_path, way):
    pair.die_between_shards(2)
    if way == "save":
        pair.connect().save(path := tmp_path / "saved")
    else:
        pair.connect().checkpoint("c")
        path = [folder / "checkpoints/c" for folder in pair.folders]
    assert undisturbed(lambda other: (other.load(path), train(other, 5))) == undisturbed(
        lambda calm: train(calm, 0, 1, 5)
    )


@pytest.mark.parametrize("code", ["not_finite", "out_of_memory"])
def test_a_step_that_one_table_on_one_shard_refuses_shows_nowhere(pair, code):
    pair.restart(1, max_memory=1 << 20)
    client, spoilt = pair.connect(), batches(2)
    spoilt["b"] = np.arange(200_000), np.ones((200_000, 3))
    if code == "not_finite":
        spoilt["b"] = [20, 20], np.full((2, 3), 3e38)
    with raises(code, "table 'b'"), client.session(tables(client)) as session:
        session.commit(spoilt)
    assert clocks(client) == [[2, 2]] * 2
    assert state(client) == undisturbed(lambda calm: train(calm, 0, 1))


def test_a_refused_step_leaves_no_memory_with_the_tables_that_had_room():
    with sw.Server("tcp://127.0.0.1:0", max_memory=1 << 20) as server:
        client = sw.connect(server.urls)
        sizes = ("a", 20_000, 1), ("b", 3000, 64)  # Each would fit alone.
        session = client.session([client.table(name, dim) for name, _, dim in sizes])
        with raises("out_of_memory", "table 'b'"):
            session.commit({n: (np.arange(k), np.ones((k, d))) for n, k, d in sizes})
        assert client.stats()[0]["bytes"] == 0
        client.close()


def test_what_an_undo_needs_is_counted_for_as_long_as_the_session_lasts(pair):
    client, keys = pair.connect(), np.arange(10_000)
    (table := client.table("wide", 64)).assign(keys, np.ones((len(keys), 64)))
    before = sum(shard["bytes"] for shard in client.stats())
    with table.session() as session:
        session.commit(keys, np.ones((len(keys), 64)))
        extra = sum(shard["bytes"] for shard in client.stats()) - before
        assert 1 <= extra / (len(keys) * 64 * 4) < 1.25
    assert sum(shard["bytes"] for shard in client.stats()) == before


@pytest.mark.parametrize("lost_steps", [1, 2])
def test_a_shard_that_has_lost_confirmed_steps_causes_no_undo(pair, tmp_path, lost_steps):
    pair.servers[1].close()
    shutil.copytree(pair.folders[1], tmp_path / "earlier")
    pair.start(1)
    train(pair.connect(), *range(lost_steps))
    pair.servers[1].close()
    shutil.rmtree(pair.folders[1])
    (tmp_path / "earlier").rename(pair.folders[1])
    pair.start(1)
    with raises("state_lost", "Nothing has been undone"):
        train(client := pair.connect())
    assert clocks(client) == [[2 + lost_steps] * 2, [2, 2]]


def test_the_other_modes_say_which_batches_reached_only_some_shards(pair, caplog):
    pair.die_between_shards(2, mode=sw.HalfAsync(1))
    client = pair.connect()
    with client.session(tables(client), mode=sw.HalfAsync(1)) as session:
        assert (session.step, session.partial_steps) == (0, range(1))
        assert "steps 0 to 0 reached only some shards" in caplog.text
        session.commit(batches(2))
    assert state(client) == undisturbed(lambda calm: train(calm, 0, 1, 2))
