"""Sessions whose connections and shards fail."""

import contextlib
import select
import socket

import numpy as np

import stepwire as sw
from stepwire.testing._peers import Relay
from tests.client.shards import KEYS, Shards, grads, seat, status, statuses, times_out, totals
from tests.support.sites import ServerProcess, fresh_url, raises, until


def relayed(shards):
    """A relay before the last shard, and a client that goes through it."""
    relay = shards.enter_context(contextlib.closing(Relay(shards.urls[-1])))
    return relay, shards.connect([*shards.urls[:-1], relay.url])


def test_a_step_whose_answer_was_lost_is_applied_once(shards):
    relay, client = relayed(shards)
    table = shards.table(client)
    with seat(table, 0, 1) as session:
        for step in range(3):
            relay.cut_after("down", 0)
            assert session.commit(KEYS, grads(2**step)) == step
    assert (relay.cuts, totals(table)) == (3, {7})


def test_a_prefetch_that_is_sent_again_sees_no_later_step(shards):
    relay, client = relayed(shards)
    with seat(shards.table(client), 0, 1) as session:
        relay.cut_after("down", 40)
        before = session.prefetch(KEYS)
        session.commit(KEYS, grads(1))
        assert (relay.cuts, totals(before.wait())) == (1, {0})


def test_a_resume_never_takes_a_seat_back(shards):
    relay, client = relayed(shards)
    old_table, table = shards.table(client), shards.table()
    old, other = seat(old_table, 0), seat(table, 1)
    new = seat(shards.table(), 0)
    pending = new.submit(KEYS, grads(1))
    relay.cut_after("up", 0)
    assert old_table.step == 0
    with raises("fenced"):
        old.commit(KEYS, grads(64))
    other.commit(KEYS, grads(2))
    assert (relay.cuts, pending.wait(), totals(table)) == (1, 0, {3})


def test_an_open_that_arrives_only_when_it_is_sent_again_is_the_newest(request, monkeypatch):
    request.addfinalizer((shards := Shards(1)).close)
    relay, client = relayed(shards)
    late_table, table, rivals = shards.table(client), shards.table(), []
    reconnect = client._cluster._reconnect

    def let_a_rival_in(*arguments):
        if not rivals:
            rivals.append(seat(table, 0, 1))
            rivals[0].commit(KEYS, grads(1))
        return reconnect(*arguments)

    monkeypatch.setattr(client._cluster, "_reconnect", let_a_rival_in)
    relay.cut_after("up", 0)
    late = seat(late_table, 0, 1)
    with raises("fenced"):
        rivals[0].commit(KEYS, grads(64))
    assert (relay.cuts, late.step) == (1, 1)


def test_a_step_that_only_some_shards_have_is_gone_before_a_stated_step_is_judged():
    with Shards(2) as shards:
        relay, client = relayed(shards)
        table, victim = shards.table(), seat(shards.table(client), 0, 1)
        relay.close()
        with times_out(victim, "shard 1", "unreachable", 0.2):
            victim.commit(KEYS, grads(1))
        client.close()
        until(lambda: [each.clock for each in statuses(table)] == [1, 0])
        with raises("step_mismatch", "shard 1"):
            seat(shards.table(), 0, 1, step=1)
        with seat(table, 0, 1, step=0) as successor:
            assert successor.commit(KEYS, grads(2)) == 0
        assert totals(table) == {2}


def test_any_mended_call_resumes_the_seat(shards):
    relay, client = relayed(shards)
    table = shards.table(client)
    session = seat(table, 0, 1)
    relay.cut_after("up", 0)
    assert (table.step, relay.cuts) == (0, 1)
    with raises("config_mismatch"):
        seat(shards.table(), 0, 1, job="another")
    assert session.commit(KEYS, grads(1)) == 0


def test_a_successor_may_send_another_batch_and_the_survivor_sends_its_own_again():
    with Shards(3) as shards:
        relay, client = relayed(shards)
        table = shards.table()
        survivor, victim = seat(table, 0), seat(shards.table(client), 1)
        pending = survivor.submit(KEYS, grads(1))
        relay.close()
        with times_out(victim, "shard 2", "unreachable", 0.2):
            victim.commit(KEYS, grads(2))
        client.close()
        until(lambda: [each.clock for each in statuses(table)] == [1, 1, 0])
        assert (totals(table), table.step) == ({3, 0}, 0)
        with raises("timeout", "shard 2 .* rank 1"):
            pending.wait(0)

        successor = seat(shards.table(), 1)
        assert (totals(table), successor.step) == ({0}, 0)
        other = successor.submit(KEYS, grads(16))
        assert pending.wait() == other.wait() == 0
        survivor.submit(KEYS, grads(4))
        assert successor.commit(KEYS, grads(8)) == 1
        assert totals(table) == {29}


def test_an_abort_reaches_the_shards_that_are_left():
    with Shards(2) as shards:
        session = seat(shards.table(), 0)
        table = shards.table()
        assert status(table, 1).session is not None
        shards.servers[0].close()
        with times_out(session, "shard 0", "unreachable", 0.2), session:
            session.commit(KEYS, grads(1))
        until(lambda: status(table, 1).session is None)


def test_an_abort_that_cannot_go_out_yet_stays_in_line():
    with ServerProcess(fresh_url("shm")) as server, Shards(0) as shards:
        table = shards.table(shards.connect(server.url + "?ring_bytes=65536"))
        session = seat(table, 0)
        other = seat(shards.table(shards.connect(server.url)), 1)
        rows = 100_000
        with server.frozen(), times_out(session, "does not answer"), session:
            session.commit(np.arange(rows), np.ones((rows, 2)))
        assert table.step == 0
        with raises("session_failed", "rank 0 aborted it: StepTimeout"):
            other.pull(KEYS)


def test_a_restarted_shard_is_state_lost(shards):
    table = shards.table()
    committing, closing = seat(table, 0, 1), seat(shards.table(name="users"), 0, 1)
    committing.commit(KEYS, grads(1))
    shards.servers[-1].close()
    shards.enter_context(sw.Server(shards.servers[-1].urls, threads=1))
    for _ in range(2):
        with raises("state_lost", "restarted"):
            committing.commit(KEYS, grads(2))
    with raises("state_lost"):
        closing.close()


def test_silent_shards_are_dialled_side_by_side():
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        with raises("unreachable", "did not answer the hello"):
            sw.connect([f"tcp://127.0.0.1:{each.getsockname()[1]}" for each in silent], 0)
        until(lambda: select.select(silent, [], [], 0)[0] == silent)
