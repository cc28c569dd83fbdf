"""What others see during a save or a load, and what is left when its client is lost."""

import contextlib
import os
import pty
import signal
import sys
import termios
import threading

import numpy as np
import pytest

import stepwire as sw
from stepwire._disk import _files, _progress
from stepwire.client.checkpoints import _transfer
from stepwire.testing._peers import Relay
from stepwire.wire._codes import Op
from tests.checkpoint.support import files, has_no_leftovers, items, state, train
from tests.support.sites import PATIENCE, RankProcess, in_thread, raises, until


@pytest.fixture
def job(servers, tmp_path):
    """A table on two shards, saved both ways at step 20, and now at step 25."""
    client = servers.client(2)
    table = train(items(client), 20)
    client.save(tmp_path / "saved")
    client.checkpoint("saved")
    saved = state(table)
    return client, train(table, 25), saved


class Gate:
    """Stops the first call of a function until the `with` block ends."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self._opened, real = (
            threading.Event(),
            threading.Event(),
            getattr(owner, name),
        )

        def stopped(*arguments):
            self.reached.set()
            assert self._opened.wait(PATIENCE)
            return real(*arguments)

        monkeypatch.setattr(owner, name, stopped)

    def __enter__(self):
        assert self.reached.wait(PATIENCE)

    def __exit__(self, *_):
        self._opened.set()


@pytest.mark.parametrize("kind", ["save", "checkpoint"])
def test_writes_go_on_while_a_save_waits_for_its_disk(servers, tmp_path, job, monkeypatch, kind):
    client, table, _ = job
    table.assign(np.arange(2000), np.ones((2000, 4)))
    before, saver = state(table), servers.connect(client._cluster.urls)
    gate = Gate(monkeypatch, _files, "write_file")
    saving = in_thread(getattr(saver, kind), tmp_path / "held" if kind == "save" else "held")
    with table.session() as session, gate:
        assert session.commit([1], np.ones((1, 4))) == 25
        table.delete([2])
        assert not saving.done()
    saving.result(PATIENCE)
    assert (table.pull([1, 2]) < 1).all()
    client.load(tmp_path / "held") if kind == "save" else client.restore("held")
    assert state(table) == before


def test_saves_beside_a_running_job_each_hold_one_step(servers, tmp_path):
    client, reference = servers.client(2), items(servers.client())
    table, other = items(client), servers.client()
    training = in_thread(train, servers.connect(client._cluster.urls).table("items"), 400)
    paths = []
    while not paths or (not training.done() and len(paths) < 8):
        try:
            client.save(path := tmp_path / str(len(paths)), base=paths[-1] if paths else None)
            paths.append(path)
        except sw.StepwireError as failure:
            if failure.code != "step_mismatch":
                raise
    training.result(PATIENCE)
    for path in paths:
        other.load(path)
        loaded = other.table("items")
        assert state(loaded) == state(train(reference, loaded.step))
    assert state(table) == state(train(reference, 400))


def test_an_open_waits_for_a_load_and_a_second_load_is_refused(servers, tmp_path, job, monkeypatch):
    client, table, _ = job
    gate = Gate(monkeypatch, _transfer.Transfer, "conclude")
    loading = in_thread(servers.connect(client._cluster.urls).load, tmp_path / "saved")
    with gate:
        with raises("timeout"):
            table.session(timeout=0.1)
        opening = in_thread(table.session)
        with raises("table_in_use", "another client"):
            client.restore("saved")
        assert table.step == 25
    loading.result(PATIENCE)
    with opening.result(PATIENCE) as session:
        assert session.step == 20


def test_a_load_does_not_disturb_a_save_that_is_under_way(servers, tmp_path, job, monkeypatch):
    client, table, saved = job
    table.assign(np.arange(2000), np.ones((2000, 4)))
    before, gate = state(table), Gate(monkeypatch, _files, "write_file")
    saving = in_thread(servers.connect(client._cluster.urls).checkpoint, "held")
    with gate:
        client.load(tmp_path / "saved")
        assert state(table) == saved
    saving.result(PATIENCE)
    client.restore("held")
    assert state(table) == before


def signal_self_at(client, signal_number, op, calls, method, argument):
    """Runs a save or a load, which gets a signal just before its n-th request of one kind."""
    left = [calls]

    def counting(real):
        def call(transfer, this_op, *arguments):
            left[0] -= this_op == op
            if this_op == op and left[0] == 0:
                os.kill(os.getpid(), signal_number)
            return real(transfer, this_op, *arguments)

        return call

    _transfer.Transfer.ask = counting(_transfer.Transfer.ask)
    _transfer.Transfer.send = counting(_transfer.Transfer.send)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    getattr(client, method)(argument)


MOMENTS = [
    ("save", Op.NEXT_PART, 6),
    ("checkpoint", Op.PROGRESS, 1),
    ("checkpoint", Op.PUBLISH, 1),
    ("load", Op.PUT_PART, 4),
    ("load", Op.SWAP, 1),
    ("restore", Op.SWAP, 1),
]


def succeeds(operation, *arguments):
    """False while a server has yet to notice that the last client is gone."""
    try:
        operation(*arguments)
    except sw.StepwireError as failure:
        if failure.code != "table_in_use" and "another save" not in failure.message:
            raise
        return False
    return True


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
@pytest.mark.parametrize(("method", "op", "calls"), MOMENTS)
def test_a_client_that_dies_leaves_all_as_it_was(
    servers, tmp_path, job, method, op, calls, signal_number
):
    client, table, saved = job
    before = state(table)
    argument = tmp_path / "saved" if method in ("save", "load") else "saved"
    rank = RankProcess(
        client._cluster.urls, signal_self_at, signal_number, op, calls, method, argument
    )
    servers.callback(rank.close)
    with pytest.raises(EOFError if signal_number == signal.SIGKILL else KeyboardInterrupt):
        rank.result()
    rank.process.join()
    assert state(table) == before
    for put_back in ((client.load, tmp_path / "saved"), (client.restore, "saved")):
        train(table, 30)
        until(lambda: succeeds(*put_back))  # noqa: B023
        assert state(table) == saved
    client.save(tmp_path / "saved")
    until(lambda: succeeds(client.checkpoint, "saved"))
    for directory in (tmp_path / "saved", *servers.shares(client, "saved")):
        assert has_no_leftovers(directory)


def test_a_saver_that_is_stopped_loses_its_snapshot_and_starts_afresh(servers, tmp_path):
    urls = servers.start(limits=sw.Limits(stall_seconds=1))
    client = servers.connect(urls)
    table = train(items(client), 20)
    rank = RankProcess(
        urls, signal_self_at, signal.SIGSTOP, Op.NEXT_PART, 3, "save", tmp_path / "s"
    )
    servers.callback(rank.close)
    with open(f"/proc/{rank.process.pid}/stat") as stat:
        until(lambda: stat.seek(0) or ") T" in stat.read())
    later = state(train(table, 30))
    held = client.stats()[0]["snapshot_bytes"]
    until(lambda: client.stats()[0]["snapshot_bytes"] < held)
    os.kill(rank.process.pid, signal.SIGCONT)
    rank.result()
    client.load(tmp_path / "s")
    assert state(table) == later


def test_a_loader_lost_between_the_shards_swaps_is_noticed(servers, tmp_path, job, monkeypatch):
    client, table, saved = job

    def only_the_first(transfer, op):
        transfer.ask(op, [_transfer.End(), None])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_transfer.Transfer, "conclude", only_the_first)
        with pytest.raises(KeyboardInterrupt):
            client.load(tmp_path / "saved")
    before = files(tmp_path / "saved")
    with raises("half_loaded", "'items'.*load it again"):
        client.table("items")
    with raises("half_loaded"):
        client.save(tmp_path / "saved")
    client.load(tmp_path / "saved")
    assert (state(table), files(tmp_path / "saved")) == (saved, before)
    client.table("items")


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("method", ["save", "delta", "checkpoint", "load", "restore"])
def test_a_connection_that_is_cut_at_any_point(servers, tmp_path, job, method, direction):
    client, table, saved = job
    relay = servers.enter_context(contextlib.closing(Relay(client._cluster.urls[1])))
    cut_off = servers.connect([client._cluster.urls[0], relay.url])
    run, put_back = {
        "save": (lambda: cut_off.save(tmp_path / "new"), lambda: client.load(tmp_path / "new")),
        "delta": (
            lambda: cut_off.save(tmp_path / "new", tmp_path / "saved"),
            lambda: client.load(tmp_path / "new"),
        ),
        "checkpoint": (lambda: cut_off.checkpoint("new"), lambda: client.restore("new")),
        "load": (lambda: cut_off.load(tmp_path / "saved"), None),
        "restore": (lambda: cut_off.restore("saved"), None),
    }[method]
    start = relay.carried[direction]
    run()
    whole = relay.carried[direction] - start
    for point in [0, 40, whole // 3, whole // 2, whole - 100, whole - 70, whole - 40, whole - 1]:
        wanted = state(train(table, table.step + 1))
        relay.cut_after(direction, point)
        run()
        relay.cut_after(direction, 1 << 40)
        if put_back:
            train(table, table.step + 1)
            put_back()
        assert state(table) == (wanted if put_back else saved)
    assert relay.cuts >= 4


def test_a_swap_whose_answer_was_lost_is_not_done_again(servers, tmp_path, monkeypatch):
    (url,) = servers.start()
    client, relay = servers.connect(url), servers.enter_context(contextlib.closing(Relay(url)))
    table, conclude = train(items(client), 20), _transfer.Transfer.conclude
    client.save(tmp_path / "saved")

    def twice(transfer, op):
        transfer.drain()
        relay.cut_after("down", 0)
        conclude(transfer, op)
        train(table, 22)
        conclude(transfer, op)

    monkeypatch.setattr(_transfer.Transfer, "conclude", twice)
    servers.connect(relay.url).load(tmp_path / "saved")
    assert (relay.cuts, table.step) == (1, 22)


def test_progress_is_shown_on_a_terminal_alone(tmp_path, job, monkeypatch, capfd):
    client, table, _ = job
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)

    def all_four():
        client.save(tmp_path / "s")
        client.load(tmp_path / "s")
        client.checkpoint("c")
        client.restore("c")

    all_four()
    assert capfd.readouterr() == ("", "")
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 100))
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        all_four()
        print("the end", file=terminal, flush=True)
        shown = b""
        while b"the end" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    for what in ("saving 's'", "loading 's'", "writing 'c'", "restoring 'c'"):
        assert f"{what}: 100%" in shown.decode()
    assert f"{len(table)}/{len(table)}" in shown.decode()
