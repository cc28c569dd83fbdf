"""A client among threads and processes, and what it holds on to."""

import contextlib
import gc
import os
import pickle
import threading
import weakref

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._peers import Relay
from tests.client.shards import KEYS, grads, seat, times_out, totals, until_awaited
from tests.support.sites import PATIENCE, in_thread, raises, until


def test_threads_share_a_client_whose_connection_keeps_breaking(shards):
    relay = shards.enter_context(contextlib.closing(Relay(shards.urls[0])))
    client = shards.connect([relay.url, *shards.urls[1:]])
    tables = [shards.table(client, name) for name in ("items", "users")]

    def work(table, rank):
        for epoch in range(6):
            with seat(table, rank, 3) as session:
                for step in range(10 * epoch, 10 * epoch + 10):
                    assert totals(session) == {7 * step}
                    if rank == 0 and step % 10 == 5:
                        relay.cut_after(("up", "down")[epoch % 2], 100 * epoch)
                    session.submit(KEYS, grads(2**rank))

    for worker in [in_thread(work, table, rank) for table in tables for rank in range(3)]:
        worker.result(PATIENCE)
    assert relay.cuts > 0
    assert [totals(table) for table in tables] == [{420}, {420}]


def test_threads_share_a_session(shards):
    table, done = shards.table(), threading.Event()
    session = seat(table, 0, 1)

    def read(pull):
        while not done.is_set():
            before = session.step
            assert min(totals(pull())) >= before

    def write(send):
        for _ in range(100):
            send(KEYS, grads(1))

    pulls = [lambda: session.pull(KEYS), lambda: session.prefetch(KEYS).wait()]
    readers = [in_thread(read, pull) for pull in pulls]
    try:
        for writer in [in_thread(write, send) for send in (session.commit, session.submit) * 2]:
            writer.result(PATIENCE)
    finally:
        done.set()
    for reader in readers:
        reader.result(PATIENCE)
    session.close()
    assert totals(table) == {400}


def test_a_thread_that_waits_for_ranks_holds_up_no_other(shards):
    client = shards.connect()
    stuck = shards.table(client)
    waiting = in_thread(seat(stuck, 0).commit, KEYS, grads(1))
    until_awaited(stuck, [1])
    with seat(shards.table(client, "users"), 0, 1) as session:
        assert [session.commit(KEYS, grads(1)) for _ in range(50)] == list(range(50))
    assert seat(stuck, 1).commit(KEYS, grads(1)) == waiting.result(PATIENCE) == 0


def test_closing_a_client_ends_every_wait(shards):
    client = shards.connect()
    table = shards.table(client)
    sessions = [seat(table, rank, 5) for rank in range(4)]
    waiting = [in_thread(session.commit, KEYS, grads(1)) for session in sessions]
    until_awaited(table, [4])
    for closer in [in_thread(client.close) for _ in range(2)]:
        closer.result(PATIENCE)
    for attempt in [*(each.result for each in waiting), sessions[0].close, lambda: len(table)]:
        with raises("closed", "the client is closed"):
            attempt()
    until_awaited(shards.table(), [0, 1, 2, 3, 4])


def test_closing_a_client_in_the_middle_of_large_pulls(shards):
    keys = np.arange(100_000)

    def pull(table, begun):
        while True:
            table.pull(keys)
            begun.set()

    for _ in range(5):
        client, begun = shards.connect(), threading.Event()
        pullers = [in_thread(pull, shards.table(client), begun) for _ in range(3)]
        assert begun.wait(PATIENCE)
        client.close()
        for puller in pullers:
            with raises("closed"):
                puller.result(PATIENCE)


def test_an_abort_ends_another_threads_wait(shards):
    table = shards.table()
    session = seat(table, 0)
    waiting = in_thread(session.commit, KEYS, grads(1))
    until_awaited(table, [1])
    with pytest.raises(ZeroDivisionError), session:
        raise ZeroDivisionError
    with raises("session_failed", "ZeroDivisionError"):
        waiting.result(PATIENCE)


def test_a_timeout_pickles_without_its_step(shards):
    session = seat(shards.table(), 0)
    with times_out(session) as caught:
        session.commit(KEYS, grads(1))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (sw.StepTimeout, str(caught.value))
    assert (copy.missing, copy.pending) == ([1], None)


def test_pickling_says_what_to_pass_instead(client):
    table = client.table("items", 2)
    session = table.session()
    for thing in (client, table, session):
        with pytest.raises(TypeError, match=r"cannot be pickled.*connect\("):
            pickle.dumps(thing)


def test_a_dropped_client_leaves_nothing_behind():
    def held():
        gc.collect()
        ours = {each for each in threading.enumerate() if each.name.startswith("stepwire")}
        return set(os.listdir("/proc/self/fd")), ours

    descriptors, threads = held()
    borrowed = grads(1)
    reference = weakref.ref(borrowed)
    session = seat(sw.connect(["local://"] * 2).table("items", 2), 0)
    gc.collect()
    session.submit(KEYS, borrowed)  # The session alone keeps the client alive.
    assert held()[1] - threads
    del session, borrowed
    until(lambda: len((now := held())[0]) <= len(descriptors) and now[1] <= threads)
    until(lambda: reference() is None)


def test_calls_that_nobody_waits_for_do_not_pile_up(shards):
    table = shards.table()
    session, references = seat(table, 0, 1), []
    for _ in range(200):
        out = np.empty((len(KEYS), 2), np.float32)
        references.append(weakref.ref(out))
        session.prefetch(KEYS, out)
        table.pull(KEYS)
    assert sum(reference() is not None for reference in references) < 50
