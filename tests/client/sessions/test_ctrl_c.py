"""Ctrl-C ends the waits for a session's other threads, whichever thread gets the signal."""

import contextlib
import math
import signal
import threading
import time

import pytest

import stepwire as sw
from stepwire._waits._locks import Condition
from tests.client.shards import KEYS, Shards, grads, pull_half_way, seat, totals
from tests.support.ctrl_c import assert_ctrl_c_ends
from tests.support.sites import ServerProcess, fresh_url, in_thread, until


@contextlib.contextmanager
def held_by_another_thread(session):
    is_held, may_go = threading.Event(), threading.Event()

    def hold():
        with session._turn:
            is_held.set()
            may_go.wait()

    holding = in_thread(hold)
    is_held.wait()
    try:
        yield may_go.set
    finally:
        may_go.set()
        holding.result()


@pytest.mark.parametrize("mode", [sw.Async(), sw.Geo(every=1)], ids=repr)
def test_a_flush_of_queued_steps(mode):
    with ServerProcess(fresh_url("shm")) as server, Shards(0) as shards:
        table = shards.table(shards.connect(server.url))
        with table.session(mode=mode, timeout=math.inf) as session:
            session.pull(KEYS)
            with server.frozen():
                session.submit(KEYS, grads(1))
                assert_ctrl_c_ends(session.flush)
        assert totals(table.pull(KEYS)) == {1}


def test_a_step_behind_another_threads_step():
    with Shards(1) as shards:
        ours, theirs = seat(shards.table(), 0, timeout=math.inf), seat(shards.table(), 1)
        first = in_thread(ours.commit, KEYS, grads(1))
        until(lambda: ours.step == 1)
        assert_ctrl_c_ends(ours.commit, KEYS, grads(4))
        theirs.commit(KEYS, grads(2))
        assert (first.result(), ours.step, totals(theirs)) == (0, 1, {3})


def test_a_step_behind_another_threads_pull():
    with ServerProcess(fresh_url("shm")) as server, Shards(1) as shards:
        table = shards.table(shards.connect([*shards.urls, server.url]))
        session = seat(table, 0, 1, timeout=math.inf)
        with server.frozen():
            pull = pull_half_way(session)
            assert_ctrl_c_ends(session.submit, KEYS, grads(1))
        assert (totals(pull.result()), session.commit(KEYS, grads(1))) == ({0}, 0)


def test_finishing_behind_another_threads_call():
    with Shards(1) as shards, shards.table().session(mode=sw.HalfAsync(threads=1)) as session:
        with held_by_another_thread(session):
            assert_ctrl_c_ends(session.finish_thread)
        assert session.commit(KEYS, grads(1)) == 0


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async()], ids=repr)
def test_ctrl_c_just_as_its_turn_comes_leaves_the_session_to_other_threads(mode):
    def press_and_let_go(let_go):
        time.sleep(0.02)
        signal.raise_signal(signal.SIGINT)
        let_go()

    def flush(let_go):
        in_thread(press_and_let_go, let_go)
        session.flush()

    with Shards(1) as shards, shards.table().session(mode=mode) as session:
        with held_by_another_thread(session) as let_go, pytest.raises(KeyboardInterrupt):
            flush(let_go)
        assert in_thread(session.commit, KEYS, grads(1)).result() == 0


def test_ctrl_c_at_any_moment_of_a_wait_is_raised_as_itself_and_frees_the_lock():
    changed = Condition()
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)

    def wait_until_interrupted():
        signal.setitimer(signal.ITIMER_PROF, 1e-4)
        while True:
            with changed:
                changed.wait(0)

    def enter():
        with changed:
            return True

    try:
        for _ in range(200):
            with pytest.raises(KeyboardInterrupt):
                wait_until_interrupted()
    finally:
        signal.signal(signal.SIGPROF, before)
    assert in_thread(enter).result()
