"""What a client has accepted is done when it closes or the program ends, or somebody is told."""

import contextlib
import gc
import queue
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import stepwire as sw
from tests.client.sessions.test_modes import every_mode, relayed
from tests.client.shards import KEYS, Shards, grads, seat, times_out, totals
from tests.support.sites import PATIENCE, fresh_url, raises, until


def leave(client, cause):
    with client:
        if cause is not None:
            raise cause


@every_mode
@pytest.mark.parametrize("cause", [None, SystemExit(0), KeyError("batch")], ids=repr)
def test_leaving_the_client_sends_what_a_dropped_session_holds(mode, cause):
    with Shards(2) as shards:
        client = shards.connect()
        session = seat(shards.table(client), 0, 1, mode=mode)
        for step in range(5):
            session.submit(KEYS, grads(2**step))
        del session
        gc.collect()
        with pytest.raises(type(cause)) if cause else contextlib.nullcontext():
            leave(client, cause)
        assert totals(shards.table()) == {31}
        assert seat(shards.table(), 0, 1, mode=mode).step == 5 * isinstance(cause, KeyError)


@pytest.mark.parametrize("way", ["cleanly", "with a name", "in a finally block", "displaced"])
def test_leaving_cleanly_closes_an_idle_session_that_has_no_name(way):
    with Shards(2) as shards:
        client, options = (
            shards.connect(),
            {"mode": sw.Async(), "job": way * ("name" in way) or None},
        )
        session = seat(shards.table(client), 0, 1, **options)
        client.before_close(lambda: session.submit(KEYS, grads(1)).wait())
        if way == "displaced":
            client.before_close(lambda: seat(shards.table(), 0, 1, **options))
        with contextlib.suppress(KeyError):
            try:
                if "finally" in way:
                    raise KeyError
            finally:
                client.close()
        assert seat(shards.table(), 0, 1, **options).step == (way != "cleanly")


def test_leaving_waits_for_a_synchronous_submit_and_raises_its_refusal():
    with Shards(2) as shards:
        client = shards.connect()
        refused = client.table("tiny", 1, optimizer=sw.Adagrad(1)).session()
        applied = seat(shards.table(client), 0, 1)
        refused.submit([9], [[3e19]])
        applied.submit(KEYS, grads(1))
        with raises("not_finite"):
            client.close()
        assert totals(shards.table()) == {1}


@pytest.mark.parametrize("is_given_up", [False, True])
def test_a_step_that_awaits_another_rank_fails_a_close_unless_it_was_given_up(is_given_up):
    with Shards(2) as shards:
        session = seat(shards.table(client := shards.connect()), 0)
        pending = session.submit(KEYS, grads(1))
        if is_given_up:
            with raises("timeout"):
                pending.wait(0.01)
        with contextlib.nullcontext() if is_given_up else times_out(session):
            client.close()
        assert shards.table().step == 0


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async(), sw.Geo()], ids=repr)
@pytest.mark.parametrize("status", [0, 3])
def test_only_an_exit_that_fails_aborts_the_other_ranks(mode, status):
    with Shards(1) as shards:
        other = seat(shards.table(), 1, mode=mode)
        with pytest.raises(SystemExit), seat(shards.table(), 0, mode=mode):
            sys.exit(status)
        with raises("session_failed") if status else contextlib.nullcontext():
            other.submit(KEYS, grads(1)).wait()
            other.flush()


@pytest.mark.parametrize("cause", [KeyError, StopIteration, queue.Empty])
def test_a_thread_that_finishes_by_a_failure_does_not_let_the_count_run_on(cause):
    with Shards(1) as shards:
        session = seat(shards.table(), 0, 1, mode=sw.HalfAsync(2))

        def work():
            with contextlib.suppress(cause):
                try:
                    raise cause
                finally:
                    session.finish_thread()

        (thread := threading.Thread(target=work)).start()
        thread.join()
        fails = cause is KeyError
        with raises("session_failed", "during KeyError") if fails else contextlib.nullcontext():
            session.commit(KEYS, grads(1))
        assert shards.table().step == (not fails)


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async(staleness=0)], ids=repr)
def test_a_batch_may_not_overlap_another_sessions_prefetch(mode):
    with Shards(1) as shards:
        client, out = shards.connect(), grads(0)
        fetching, late = (
            seat(shards.table(client), 0, mode=mode),
            seat(shards.table(), 1, mode=mode),
        )
        stepping = seat(shards.table(client, "other"), 0, 1)
        fetching.submit(KEYS, grads(1))
        prefetch = fetching.prefetch(KEYS, out=out)
        with pytest.raises(ValueError, match="overlaps the out of a prefetch"):
            stepping.commit(KEYS, out)
        late.commit(KEYS, grads(1))
        prefetch.wait()
        assert stepping.commit(KEYS, out) == 0


@pytest.mark.parametrize(("cause", "total"), [(None, 1), (KeyError(), 0)])
def test_a_step_that_lacks_a_threads_batch_does_not_count_after_an_exception(cause, total):
    with Shards(1) as shards:
        client = shards.connect()
        session = seat(shards.table(client), 0, 1, mode=sw.HalfAsync(2))
        session.submit(KEYS, grads(1))
        with contextlib.suppress(KeyError):
            leave(client, cause)
        assert (totals(shards.table()), shards.table().step) == ({total}, total)


@pytest.mark.parametrize("cause", [None, SystemExit(), SystemExit(3), KeyError()], ids=repr)
def test_batches_that_cannot_be_sent_raise_but_hide_no_exception(cause):
    with Shards(1) as shards:
        relay, client = relayed(shards)
        session = seat(shards.table(client), 0, 1, mode=sw.Geo())
        session.commit(KEYS, grads(1))
        relay.close()
        session._timeout = 0.05
        with pytest.raises((sw.StepTimeout, SystemExit, KeyError)) as caught:
            leave(client, cause)
        is_clean = cause is None or getattr(cause, "code", 1) is None
        assert isinstance(caught.value, sw.StepTimeout) if is_clean else caught.value is cause
        told = str(caught.value) if is_clean else cause.__notes__[0]
        assert "batches from step 0 on may not have been applied" in told
        with raises("closed"):
            client.stats()


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_refusal_in_the_background_is_raised_once(is_seen):
    with Shards(1, held_bytes=4096) as shards:
        client = shards.connect()
        session = seat(shards.table(client), 0, 1, mode=sw.Async())
        session.commit(np.arange(5000), np.ones((5000, 2)))
        with raises("limit_exceeded"):
            (session.flush if is_seen else client.close)()
        client.close()


def test_a_session_with_nothing_left_is_let_go(client):
    with client.table("items", 2).session(mode=sw.Geo()) as session:
        session.commit(KEYS, grads(1))
    session = weakref.ref(session)
    until(lambda: gc.collect() is None or session() is None)


def test_work_given_to_before_close_runs_once_and_every_failure_is_told():
    client, done = sw.connect("local://"), []
    for work in (lambda: 1 / 0, lambda: done.append(client.stats()), lambda: {}["second"]):
        client.before_close(work)
    with pytest.raises(ZeroDivisionError) as caught:
        client.close()
    client.close()
    assert (len(done), caught.value.__notes__) == (1, ["stepwire also lost work: 'second'"])


START = """
import multiprocessing, os, resource, signal, sys, threading, numpy as np, stepwire as sw
def connect():
    return sw.connect(sys.argv[1]).table("items", 2, optimizer=sw.SGD(1), initializer=sw.Zeros())
def train(rows=30):
    connect().session(mode=sw.Geo()).commit(np.arange(rows), -np.ones((rows, 2)))
def save():
    connect().assign(np.arange(9999), np.ones((9999, 2)))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    return (client := connect().client), client.save(sys.argv[2], wait=False)
def in_worker(*arguments):
    worker = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    worker.start(), worker.join(), sys.exit(worker.exitcode)
"""
LATE = "threading.Thread(target=lambda: (threading.main_thread().join(), train())).start()"
SEEN = "client, saving = save()\ntry: saving.wait()\nexcept sw.StepwireError: client.close()"
heavy = pytest.mark.heavy


@pytest.mark.parametrize(
    ("program", "status", "total", "told"),
    [
        ("train(); os.fork() and os.wait()", 0, 1, ""),
        ("train(5000)", 1, 0, "work was lost as the program ended"),
        ("save()[0].close()", 1, 1, "File too large"),
        pytest.param("save()", 1, 1, "work was lost as the program ended", marks=heavy),
        pytest.param(SEEN, 0, 1, "", marks=heavy),
        pytest.param("train(5000); sys.exit(7)", 7, 0, "held_bytes", marks=heavy),
        pytest.param("train(); 1 / 0", 1, 1, "ZeroDivisionError", marks=heavy),
        pytest.param(LATE, 0, 1, "", marks=heavy),
        pytest.param("in_worker()", 0, 1, "", marks=heavy),
        pytest.param("in_worker(5000)", 1, 0, "held_bytes", marks=heavy),
    ],
)
def test_a_program_that_ends_with_status_0_has_lost_nothing(program, status, total, told, data):
    with (
        sw.Server(fresh_url("tcp"), limits=sw.Limits(held_bytes=4096)) as server,
        sw.connect(server.urls, PATIENCE) as client,
    ):
        command = [sys.executable, "-c", START + program, *server.urls, data]
        ended = subprocess.run(command, capture_output=True, text=True)
        assert (ended.returncode, totals(client.table("items"))) == (status, {total}), ended.stderr
        if program.startswith("train()"):
            assert client.table("items").session(mode=sw.Geo()).step == status
        assert told in ended.stderr if told else not ended.stderr
