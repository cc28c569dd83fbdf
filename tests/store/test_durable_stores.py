"""Stores that offer more: edits, an optimizer of their own, and outliving their server."""

import contextlib
import json

import numpy as np
import pytest

import stepwire as sw
from tests.client.shards import KEYS, grads, seat, totals
from tests.support.sites import PATIENCE, fresh_url, in_thread, raises, until
from tests.support.stores import DurableStore

MODES = [sw.Sync(), sw.Async(), sw.Async(merge=3), sw.HalfAsync(1)]


class Shard:
    def __init__(self, store=None):
        self.store, self.url = store or DurableStore(), fresh_url("shm")
        self.start()

    def start(self):
        self.server = sw.Server(self.url, store=self.store)

    def restart(self):
        self.server.close()
        self.start()


@pytest.fixture
def shards():
    made = [Shard(), Shard()]
    yield made
    for shard in made:
        shard.server.close()


@pytest.fixture
def connect(shards):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(sw.connect([each.url for each in shards], PATIENCE))


def items(client):
    return client.table("items", 2, optimizer=sw.SGD(1))


@pytest.mark.parametrize("mode", MODES, ids=repr)
def test_a_job_carries_on_through_restarts(shards, connect, mode):
    def rank(number, steps):
        with seat(items(connect()), number, mode=mode) as session:
            for _ in range(steps):
                session.pull(KEYS)
                session.commit(KEYS, grads(1 + 1000 * number))

    ranks = [in_thread(rank, 0, 40), in_thread(rank, 1, 300)]
    restarts = 0
    while not ranks[1].done() and restarts < 30:
        shard, restarts = shards[restarts % 2], restarts + 1
        before = shard.store.clocks.get("items", 0)
        until(lambda: ranks[1].done() or shard.store.clocks.get("items", 0) > before)  # noqa: B023
        shard.restart()
    for each in ranks:
        each.result()
    assert restarts > 1
    assert totals(connect().table("items")) == {40 + 300 * 1001}


@pytest.mark.parametrize("applied", [False, True], ids=["before apply", "after apply"])
@pytest.mark.parametrize("mode", MODES, ids=repr)
def test_a_server_that_dies_in_a_step_applies_it_once(shards, connect, mode, applied):
    session = seat(items(connect()), 0, 1, mode=mode)
    session.submit(KEYS, grads(1)).wait()
    shards[1].store.die_in_the_next_step(applied)
    pending = session.submit(KEYS, grads(10))
    with raises("store_failed", "save_state.*The server has stopped"):
        shards[1].server.wait()
    shards[1].store.dead = False
    shards[1].restart()
    assert pending.wait() == 1
    session.commit(KEYS, grads(100))
    session.close()
    assert totals(connect().table("items")) == {111}


class DiesAt(DurableStore):
    """Dies just before it would apply a step to the table `victim`, or refuses that step."""

    victim, refuses = None, False

    def apply(self, name, keys, grads, step, lr):
        if name == self.victim:
            self.dead = not self.refuses
            raise OSError("the power is off")
        super().apply(name, keys, grads, step, lr)


@contextlib.contextmanager
def torn_step(mode, victim):
    """Yields a shard that has died in the second step on the tables a, b and c, and that step."""
    shard = Shard(DiesAt())
    with contextlib.ExitStack() as stack, sw.connect(shard.url, PATIENCE) as client:
        stack.callback(lambda: shard.server.close())
        tables = [client.table(name, 2, optimizer=sw.SGD(1)) for name in "abc"]
        session = client.session(tables, mode=mode)
        session.submit(dict.fromkeys("abc", (KEYS, grads(1)))).wait()
        shard.store.victim = victim
        pending = session.submit(dict.fromkeys("abc", (KEYS, grads(10))))
        with raises("store_failed"):
            shard.server.wait()
        shard.server.close()
        shard.store.victim, shard.store.dead = None, False
        yield shard, tables, session, pending


@pytest.mark.parametrize("victim", "abc")
@pytest.mark.parametrize("mode", MODES, ids=repr)
def test_a_step_that_only_some_tables_have_is_finished_once(mode, victim):
    with torn_step(mode, victim) as (shard, tables, session, pending):
        shard.start()
        shard.restart()
        assert pending.wait() == 1
        session.commit(dict.fromkeys("abc", (KEYS, grads(100))))
        session.close()
        assert [(table.step, totals(table)) for table in tables] == [(3, {111})] * 3


def test_a_store_that_refuses_the_rest_of_a_step_fails_the_session():
    with torn_step(sw.Async(), "b") as (shard, tables, _, pending):
        shard.store.victim, shard.store.refuses = "c", True
        shard.start()
        with pytest.raises(sw.StepwireError, match="the power is off"):
            pending.wait()
        assert [table.step for table in tables] == [2, 2, 1]


def test_a_later_table_that_has_lost_steps_is_state_lost():
    with torn_step(sw.Async(), "b") as (shard, _, _, pending):
        shard.store.clocks["c"] -= 1
        shard.start()
        with raises("state_lost"):
            pending.wait()


def test_a_restarted_server_keeps_its_place_its_fences_and_its_ended_sessions(shards, connect):
    table = items(connect())
    with table.session() as ended:
        ended.commit(KEYS, grads(1))
    fenced, holder = table.session(), items(connect()).session()
    for shard in shards:
        shard.restart()
    with raises("shard_mismatch"), sw.connect([shards[1].url, shards[0].url]) as swapped:
        swapped.table("items")
    with raises("fenced"):
        fenced.commit(KEYS, grads(10))
    assert holder.commit(KEYS, grads(100)) == 1
    assert totals(table) == {101}


@pytest.mark.parametrize("mode", MODES, ids=repr)
def test_a_store_that_has_lost_steps_is_state_lost(shards, connect, mode):
    session = seat(items(connect()), 0, 1, mode=mode)
    for _ in range(3):
        session.submit(KEYS, grads(1)).wait()
    shards[0].server.close()
    shards[0].store.clocks["items"] -= 1
    shards[0].start()
    with raises("state_lost"):
        session.submit(KEYS, grads(1)).wait()


def test_a_store_that_lists_nothing_gets_advice_that_it_can_follow():
    class Forgetful(DurableStore):
        save_state, list_tables = sw.Store.save_state, sw.Store.list_tables

    shard = Shard(Forgetful())
    with contextlib.ExitStack() as stack, sw.connect(shard.url, PATIENCE) as client:
        stack.callback(lambda: shard.server.close())
        session = items(client).session()
        session.commit(KEYS, grads(1))
        shard.restart()
        with raises("state_lost", r"did not list this table. Call client.table\(\).*list_tables"):
            session.commit(KEYS, grads(1))
        assert items(client).session().commit(KEYS, grads(1)) == 1


def test_states_that_make_no_sense_stop_the_start(shards, connect):
    items(connect())
    ours, theirs = (shard.store.states["items"] for shard in shards)
    newer = json.dumps({"format": 3}).encode()
    other = theirs.replace(b'"items"', b'"other"')
    for states, code, says in [
        ({"items": ours[:-1]}, "store_failed", "no server saved"),
        ({"renamed": ours}, "store_failed", "it is that of 'items'"),
        ({"items": newer}, "newer_format", "upgrade"),
        ({"items": ours, "other": other}, "store_failed", "several servers"),
        ({"items": "text"}, "store_failed", r"list_tables\(\) failed"),
    ]:
        store = DurableStore()
        store.states = states
        with raises(code, says):
            sw.Server(fresh_url("shm"), store=store)

    class Half(DurableStore):
        list_tables = sw.Store.list_tables

    with pytest.raises(ValueError, match="both save_state and list_tables"):
        sw.Server(fresh_url("shm"), store=Half())


def test_edits_and_dense_parameters(connect):
    client = connect()
    table = items(client)
    table.assign([1, 2, 1, 3], [[9, 9], [2, 2], [1, 1], [3, 3]])
    table.assign([3, 4], [[8, 8], [4, 4]], replace=False)
    table.delete([2, 2, 77])
    assert (len(table), table.pull([1, 2, 3, 4])[:, 0].tolist()) == (3, [1, 0, 3, 4])
    with raises("unsupported", "cannot list"):
        next(table.batches())
    dense = client.dense("layer", np.arange(3000.0), optimizer=sw.SGD(1))
    with dense.session() as session:
        session.commit(np.ones(3000))
    assert (connect().dense("layer").pull() == np.arange(3000) - 1).all()


def test_a_store_takes_its_own_optimizer(shards, connect, client):
    own = sw.StoreOptimizer("scaled", 0.5, {"by": 4, "tags": ("a", "b")})
    table = connect().table("items", 2, optimizer=own)
    assert shards[0].store.settings["items"]["optimizer"] == {
        "type": "StoreOptimizer",
        "name": "scaled",
        "lr": 0.5,
        "options": {"by": 4, "tags": ["a", "b"]},
    }
    shards[0].restart()
    assert connect().table("items").optimizer == own
    with connect().table("items", 2, optimizer=own).session() as session:
        session.commit(KEYS, grads(1))
    assert totals(table) == {2}
    with raises("config_mismatch", "'by': 4"):
        connect().table("items", 2, optimizer=sw.StoreOptimizer("scaled", 0.5, {"by": 5}))
    with raises("unsupported", "only a plug-in store"):
        client.table("items", 2, optimizer=own)
    with raises("unsupported", "Geo"):
        table.session(mode=sw.Geo())
    for options in ({"by": float("nan")}, {"by": object()}, {"by": "x" * 40_000}, 7):
        with pytest.raises(ValueError, match="options"):
            sw.StoreOptimizer("scaled", 0.5, options)
