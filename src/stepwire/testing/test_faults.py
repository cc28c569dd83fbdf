"""Killed processes, cut connections and other mishaps, on every transport."""

import contextlib
import ctypes
import operator
import os
import signal
import socket
import threading
import time
import traceback
from multiprocessing.synchronize import Event

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._peers import Relay
from stepwire.testing._processes import processes, url_to_dial
from stepwire.testing._reference import assert_rows, batch, expected_rows, make_table, train
from stepwire.testing._settings import BRIEF, LIGHT, PATIENCE, sized
from stepwire.testing._sites import Site, fresh_url
from stepwire.testing._waits import in_thread, raises, until


def cut_points(remote: Site, end: int) -> range:
    """Returns every byte, or a sample where connecting again is slow."""
    return range(0, end, 47 if LIGHT else 1 if remote.scheme in ("shm", "tcp") else 11)


def die_in_mid_chunk(client: sw.Client, opened: Event, go: Event) -> None:
    session = client.table("items").session(1, 2, timeout=BRIEF)
    opened.set()
    go.wait()
    # The server is frozen, so this stops wherever the transport fills up.
    with contextlib.suppress(sw.StepTimeout):
        rows = sized(2_000_000, 500_000)
        # Distinct keys, since repeats would be summed here into a step that fits the transport.
        session.submit(np.arange(rows), np.ones((rows, 5), np.float32))
        return
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_killed_in_mid_chunk_is_replaced(remote: Site) -> None:
    table = make_table(remote.client)
    want = expected_rows(table, (5, 5))
    survivor = remote.spawn(train, 0, 2, 5)
    opened, go = processes.Event(), processes.Event()
    victim = remote.spawn(die_in_mid_chunk, opened, go).process
    assert opened.wait(PATIENCE)
    with remote.server.frozen():
        go.set()
        victim.join()
    assert victim.exitcode == -signal.SIGKILL
    remote.spawn(train, 1, 2, 5).result()
    survivor.result()
    assert_rows(table, want)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_connection_cut_at_every_byte_of_a_step_is_mended(remote: Site, direction: str) -> None:
    remote.serve("--limit", "chunk_bytes=256")  # Rows of dim 1 then make three chunks.
    # Up: a pull of 40 keys and three chunks, each with a directory. Down: 40 rows and the answer.
    up_bytes = 4 * (32 + 56 + 24) + 320 + 480
    step_bytes = up_bytes if direction == "up" else 32 + 160 + 32 + 8
    cuts = [*cut_points(remote, step_bytes), step_bytes]
    steps = 1 + len(cuts)
    table = make_table(remote.client, dim=1)
    want = expected_rows(table, (steps, steps))
    other = remote.spawn(train, 1, 2, steps)
    # A rank that has to wait asks whom for, which would add bytes to the first step.
    until(lambda: (remote.client.stats()[0]["tables"][0]["session"] or {}).get("awaited") == [0])
    relay = remote.enter_context(contextlib.closing(Relay(remote.url)))
    small_rings = "?ring_bytes=65536" if remote.scheme == "shm" and "?" not in relay.url else ""
    with sw.connect(relay.url + small_rings) as client, client.table("items").session(0, 2) as s:
        for step in range(steps):
            keys, noise = batch(0, step, 1)
            before = relay.carried[direction]
            if step:
                relay.cut_after(direction, cuts[step - 1])
            assert s.commit(keys, s.pull(keys) + noise) == step
            if not step:
                assert relay.carried[direction] - before == step_bytes
            assert relay.cuts == step or step == steps - 1
    other.result()
    assert relay.cuts == len(cuts)
    assert_rows(table, want)


def test_an_open_and_a_close_cut_at_every_byte_are_mended(remote: Site) -> None:
    table = make_table(remote.client)
    relay = remote.enter_context(contextlib.closing(Relay(remote.url)))
    relayed = remote.enter_context(sw.connect(relay.url)).table("items")
    sessions = 0
    cuts = [("up", 3 * n) for n in cut_points(remote, 134)]
    cuts += [("down", n) for n in cut_points(remote, 150)]
    for direction, count in cuts:
        relay.cut_after(direction, count)
        with relayed.session() as session:
            assert session.commit([7], np.ones((1, 5))) == sessions
        sessions += 1
    assert relay.cuts > 0.85 * len(cuts)
    assert table.step == sessions


def shared_files() -> set[str]:
    return {name for name in next(os.walk("/dev/shm"))[2] if "sem." not in name}


def test_a_killed_server_is_an_error_and_leaves_nothing_behind(remote: Site) -> None:
    shared_before = shared_files()
    session = make_table(remote.client).session(0, 2, timeout=BRIEF)
    pending = session.submit(*batch(0, 0, 5))
    remote.server.kill()
    remote.server.wait()
    with raises("unreachable", rf"shard 0 .* was lost .* not mended within {BRIEF} s for .*step 0"):
        pending.wait()
    # Another process's segment has a name for a moment.
    until(lambda: shared_files() <= shared_before)


def test_a_restarted_server_is_state_lost(remote: Site) -> None:
    table = make_table(remote.client)
    session = table.session()
    session.commit(*batch(0, 0, 5))
    remote.server.kill()
    remote.server.wait()
    remote.serve(url=remote.url)
    make_table(remote.connect())
    with raises("state_lost"):
        session.commit(*batch(0, 1, 5))
    with raises("state_lost"):
        table.pull([1])
    assert make_table(remote.client).step == 0


def test_a_frozen_server_is_a_timeout_and_the_step_survives(remote: Site) -> None:
    table = make_table(remote.client)
    session = table.session(timeout=BRIEF)
    with remote.server.frozen(), raises("timeout", "does not answer") as caught:
        session.commit(*batch(0, 0, 5))
    assert caught.value.pending.wait(PATIENCE) == 0
    assert table.step == 1


def test_connect_waits_for_a_server_that_starts_late(remote: Site) -> None:
    url = remote.url
    remote.server.kill()
    remote.server.wait()
    with raises("unreachable", "stepwire serve"):
        sw.connect(url, timeout=0.1)
    early = in_thread(sw.connect, url, PATIENCE)
    remote.serve(url=url)
    with early.result() as client:
        assert make_table(client).step == 0


def descriptors() -> list[str]:
    links = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(f"/proc/self/fd/{name}"))
    return sorted(link for link in links if link.startswith(("socket:", "anon_inode:", "/dev/shm")))


def fork_in_a_session(_: sw.Client, url: str) -> None:
    before = descriptors()
    child = None
    try:
        with sw.connect(url) as client, make_table(client).session() as session:
            want = expected_rows(client.table("items"), (2,))
            for step in range(2):
                keys, noise = batch(0, step, 5)
                session.submit(keys, session.pull(keys) + noise)
                if (child := os.fork()) == 0:
                    kept = set(descriptors()) - set(before)
                    assert not kept, kept
                    with raises("forked", "connect"):
                        session.pull(keys)
                    raise SystemExit  # An exception leaves both `with` blocks.
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                assert status == 0, status
            session.close()
            assert_rows(client.table("items"), want)
    except BaseException as failure:
        if child == 0:
            if failed := not isinstance(failure, SystemExit):
                traceback.print_exc()
            os._exit(failed)
        raise


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_lets_go_and_does_not_disturb_its_parent(site: Site) -> None:
    site.spawn(fork_in_a_session, site.url).result()


def test_ctrl_c_ends_a_wait_and_keeps_the_step(site: Site) -> None:
    table = make_table(site.client)
    want = expected_rows(table, (1, 1))
    keys, noise = batch(0, 0, 5)
    with table.session(0, 2) as session:
        grads = session.pull(keys) + noise

        def interrupt() -> None:
            until(lambda: session.step == 1)
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            session.commit(keys, grads)
        with raises("step_pending") as caught:
            session.commit(keys, grads)
        site.spawn(train, 1, 2, 1).result()
        assert caught.value.pending.wait() == 0
    assert_rows(table, want)


def test_a_busy_address(remote: Site) -> None:
    spare = fresh_url("shm")
    with raises("address_in_use", "in use"):
        sw.Server([spare, remote.url])
    sw.Server(spare).close()  # The failed start has let go of it.
    assert make_table(remote.client).step == 0


@pytest.mark.parametrize(("token", "says"), [("guess", "is wrong"), (None, "needs a token")])
def test_a_wrong_token(remote: Site, token: str | None, says: str) -> None:
    remote.serve(env={"STEPWIRE_TOKEN": "sésame"})
    with raises("unauthorized", says) as caught:
        remote.connect(token=token)
    assert "sésame" not in str(caught.value)
    assert make_table(remote.connect(token="sésame")).step == 0


def serve_with_the_gil_held(url: str, test: socket.socket) -> None:
    with sw.Server(url, insecure=True) as server:
        test.sendall(f"{url_to_dial(url, server.urls[0])}\n".encode())
        test.recv(1)
        for standard in (0, 1):
            os.dup2(test.fileno(), standard)
        # PyDLL keeps the GIL through the call, which says so, then waits for the test.
        ctypes.PyDLL(None).system(b"echo held; read line")


@pytest.mark.without_gil
def test_steps_go_on_while_the_servers_gil_is_held(remote: Site) -> None:
    ours, theirs = socket.socketpair()
    server = processes.Process(
        target=serve_with_the_gil_held, args=(fresh_url(remote.like), theirs)
    )
    with theirs:
        server.start()
    remote.callback(server.join)
    remote.callback(server.kill)
    with ours, ours.makefile() as said, sw.connect(said.readline(), PATIENCE) as client:
        table = make_table(client)
        want = expected_rows(table, (50, 50))
        sessions = [table.session(rank, 2) for rank in range(2)]
        ours.sendall(b"\n")
        assert said.readline() == "held\n"
        for step in range(50):
            for rank, session in enumerate(sessions):
                keys, noise = batch(rank, step, 5)
                session.submit(keys, session.pull(keys) + noise)
        for session in sessions:
            session.close()
        assert_rows(table, want)
        rows = sized(1_000_000, 200_000)
        assert len(table.pull(np.arange(rows))) == rows


def test_steps_go_on_beside_a_busy_python_thread(site: Site) -> None:
    table, done = make_table(site.client), threading.Event()
    want = expected_rows(table, (20,))

    def hog() -> None:
        while not done.is_set():
            pass

    hogging = in_thread(hog)
    try:
        train(site.client, 0, 1, 20)
    finally:
        done.set()
    hogging.result()
    assert_rows(table, want)


def test_connections_leak_nothing(remote: Site) -> None:
    def held() -> tuple[int, int]:
        with open(f"/proc/{remote.server.pid}/maps") as maps:
            return len(os.listdir(f"/proc/{remote.server.pid}/fd")), maps.read().count("/dev/shm")

    make_table(remote.client)
    server_before, ours_before = held(), descriptors()
    for _ in range(sized(50, 10)):
        with sw.connect(remote.url) as client:
            client.table("items").session().commit([1], np.ones((1, 5)))
    until(lambda: all(map(operator.le, held(), server_before)))
    until(lambda: set(descriptors()) <= set(ours_before))
