"""A pull neither spoils a pending step's arrays, nor is torn by another thread's step."""

import contextlib
import gc
import os

import numpy as np
import pytest

import stepwire as sw
from tests.client.shards import KEYS, Shards, grads, pull_half_way, seat, times_out, totals
from tests.support.sites import ServerProcess, fresh_url, in_thread, raises


def refused(call, *arguments):
    with pytest.raises(ValueError, match="overlaps"):
        call(*arguments)


def test_no_pull_of_the_client_may_write_into_a_pending_step(shards):
    client = shards.connect()
    table, other = shards.table(client), shards.table(client, "other")
    keys, memory = KEYS.copy(), np.full((90, 2), -1, np.float32)
    with seat(table, 0, 1) as session, other.session(mode=sw.Geo()) as second:
        pending = session.submit(keys, memory[30:60])
        for pull in (session.pull, session.prefetch, table.pull, second.pull):
            for out in (memory[1:31], memory[59:89], keys.view(np.float32).reshape(30, 2)):
                refused(pull, KEYS, out)
        refused(client.pull, {"other": KEYS}, {"other": memory[30:60]})
        for beside in (memory[:30], memory[60:], memory[40:40]):
            other.pull(KEYS[: len(beside)], beside)
        pending.wait()
        assert totals(session.pull(KEYS, memory[30:60])) == {1}


def test_any_table_of_a_pull_is_checked_against_every_table_of_the_step(shards):
    client = shards.connect()
    parts = np.split(np.full((180, 2), -1, np.float32), 6)
    with client.session([shards.table(client, name) for name in "abc"]) as session:
        keys = dict.fromkeys("abc", KEYS)
        for lent in (4, 0, 2):
            session.submit({"a": (KEYS, parts[4]), "b": (KEYS, parts[0]), "c": (KEYS, parts[2])})
            refused(session.pull, keys, {"a": parts[5], "b": parts[lent], "c": parts[1]})
            rows = session.pull(keys, {"a": parts[5], "b": parts[3], "c": parts[1]})
        assert [totals(each) for each in rows.values()] == [{3}] * 3


def test_a_step_is_lent_through_a_timeout_and_no_longer_than_its_session():
    with Shards(1) as shards:
        table, values = shards.table(), grads(1)
        with contextlib.suppress(KeyError), seat(table, 0) as session:
            with times_out(session):
                session.commit(KEYS, values)
            refused(table.pull, KEYS, values)
            raise KeyError
        table.pull(KEYS, values)
        seat(table, 0).submit(KEYS, values)
        gc.collect()
        assert totals(table.pull(KEYS, values)) == {0}


def test_a_batch_that_a_prefetch_would_overwrite_is_not_taken():
    with ServerProcess(fresh_url("shm")) as server, Shards(0) as shards:
        session, values = seat(shards.table(shards.connect(server.url)), 0, 1), grads(1)
        with server.frozen():
            pending = session.prefetch(KEYS, values)
            refused(session.submit, KEYS, values)
        assert (totals(pending.wait()), session.step) == ({0}, 0)


@pytest.mark.parametrize("ahead", [False, True], ids=["pull", "prefetch"])
def test_a_pull_follows_a_step_that_came_while_its_keys_were_converted(ahead):
    class Keys:
        def __array__(self, *_, **__):
            in_thread(ours.submit, KEYS, grads(1)).result()
            return KEYS

    with Shards(2) as shards:
        ours, theirs = seat(shards.table(), 0), seat(shards.table(), 1)
        with times_out(ours, "waiting for rank 1", seconds=0.2):
            ours.prefetch(Keys()).wait() if ahead else ours.pull(Keys())
        theirs.commit(KEYS, grads(2))
        assert totals(ours) == {3}


def test_a_step_waits_for_another_threads_pull_which_may_be_sent_again():
    with ServerProcess(fresh_url("shm")) as server, Shards(1) as shards:
        table = shards.table(shards.connect([*shards.urls, server.url]))
        session = seat(table, 0, 1)
        with server.frozen():
            pull = pull_half_way(session)
            with times_out(session, "another thread's pull.* has not been sent"):
                session.submit(KEYS, grads(1))
        assert (totals(pull.result()), session.commit(KEYS, grads(1))) == ({0}, 0)


def test_busy_pullers_see_whole_steps_and_do_not_starve_the_trainer():
    def pull_until_closed(pull):
        with raises("closed"):
            while True:
                assert len(totals(pull())) == 1

    def train(session):
        for _ in range(150):
            session.submit(KEYS, grads(1))

    with Shards(3) as shards, seat(shards.table(), 1) as theirs:
        with seat(shards.table(), 0) as ours:
            pulls = [lambda: ours.pull(KEYS), lambda: ours.prefetch(KEYS).wait()] * 2
            pullers = [in_thread(pull_until_closed, pull) for pull in pulls]
            other = in_thread(lambda: (train(theirs), theirs.flush()))
            train(ours)
            other.result()
        for each in pullers:
            each.result()
        assert totals(theirs) == {300}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("is_closed", [False, True])
def test_after_a_fork_each_side_has_arrays_of_its_own(client, is_closed):
    table, keys = client.table("t", 8, initializer=sw.Constant(5)), np.arange(1000)
    kept, dropped, written = (table.pull(keys, client.empty((1000, 8))) for _ in range(3))
    table.assign(keys, np.ones((1000, 8)))
    if is_closed:
        client.close()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reading, 1)
            written[:] = 9
            os._exit(int(totals(kept) | totals(dropped) != {5}))
        finally:
            os._exit(2)
    del dropped
    if not is_closed:
        for out in (kept, client.empty((1000, 8))):
            assert totals(table.pull(keys, out)) == {1}
    os.write(writing, b"!")
    assert (os.waitpid(child, 0)[1], totals(written)) == (0, {5})
    os.close(reading), os.close(writing)
