"""Saves, digests and listings read one step, and training goes on."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import stepwire as sw
from stepwire.checkpoint import _part
from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.checkpoint._transfer_messages import NextPart, Save
from stepwire.client.checkpoints import _loading, _saving
from stepwire.client.checkpoints._common_snapshot import take_snapshots
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.server.following._replica import Replica
from stepwire.server.requests._waiting_opens import WaitingOpens
from stepwire.server.snapshots import _pre_images
from stepwire.store._store import PRE_IMAGE_BYTES_MAX
from stepwire.testing._peers import RawPeer, frame
from stepwire.wire._codes import Op
from tests.support.sites import PATIENCE, fresh_url, in_thread, raises, until

KEYS = np.arange(40_000)


@contextlib.contextmanager
def servers(count, tmp_path=None, **options):
    with contextlib.ExitStack() as stack:
        urls = [fresh_url("shm") for _ in range(count)]
        for n, url in enumerate(urls):
            stack.enter_context(sw.Server(url, data_dir=tmp_path and tmp_path / str(n), **options))
        yield lambda: stack.enter_context(sw.connect(urls, PATIENCE))


def counting(client, name="t", dim=128):
    """Each step adds 1 to every value."""
    table = client.table(name, dim, optimizer=sw.SGD(1.0))
    table.assign(KEYS, np.zeros((len(KEYS), dim), np.float32))
    return table


@contextlib.contextmanager
def training(client, tables):
    done = threading.Event()

    def train():
        batch = {each.name: (KEYS, np.full((len(KEYS), each.dim), -1, "f")) for each in tables}
        with client.session(tables) as session:
            while not done.is_set():
                session.commit(batch)

    running = in_thread(train)
    try:
        until(lambda: tables[0].step)
        yield
    finally:
        done.set()
        running.result()


def saved_steps(path):
    """The clock of each table, and every value that it has."""
    found = set()
    for table in Checkpoint(path).tables.values():
        values = np.concatenate([part.values for part in table.parts()])
        assert len(values) == table.rows == len(KEYS)
        found |= {table.clock, *np.unique(values)}
    return found


@pytest.mark.parametrize("shards", [1, 3])
def test_every_reader_sees_one_step_of_all_shards_and_tables(tmp_path, shards):
    with servers(shards, tmp_path) as connect:
        trainer, reader = connect(), connect()
        tables = [counting(trainer, "a"), counting(trainer, "b", 3)]
        with training(trainer, tables):
            reader.save(tmp_path / "full")
            reader.save(tmp_path / "delta", base=tmp_path / "full")
            reader.checkpoint("shares")
            digest, listed = reader.table("b").digest(), list(reader.table("a").batches())
        shares = [tmp_path / f"{n}/checkpoints/shares" for n in range(shards)]
        assert [
            len(saved_steps(each)) for each in (tmp_path / "full", tmp_path / "delta", shares)
        ] == [1] * 3
        assert sorted(np.concatenate([keys for keys, _ in listed])) == KEYS.tolist()
        assert len(np.unique(np.concatenate([rows for _, rows in listed]))) == 1
        probe, digests = counting(reader, "probe", 3), set()
        for step in range(tables[0].step + 1):
            probe.assign(KEYS, np.full((len(KEYS), 3), step, "f"))
            if digest in (digests := {probe.digest()}):
                break
        assert digest in digests


def test_steps_go_on_during_a_listing_and_it_outlasts_a_reconnection():
    with servers(1, limits=sw.Limits(stall_seconds=1)) as connect:
        table = counting(client := connect())
        listing = table.batches()
        rows = len(next(listing)[0])
        with table.session() as session:
            session.commit(KEYS, np.ones((len(KEYS), 128)))
        table.delete(KEYS[:100])
        assert client.stats()[0]["snapshot_bytes"] > (len(KEYS) - rows) * 512
        threading.Event().wait(1.5)
        twin = client._cluster.dialler._dial(0, PATIENCE)[0]  # The server hangs up on the first.
        twin.close()
        for keys, values in listing:
            rows += len(keys)
            assert not values.any()
        assert (rows, client.stats()[0]["snapshot_bytes"]) == (len(KEYS), 0)


@pytest.mark.parametrize("call", ["save", "checkpoint"])
def test_without_waiting_it_has_the_step_at_which_it_returned(tmp_path, call):
    with servers(2, tmp_path) as connect:
        table = counting(client := connect())
        with table.session() as session:
            for step in range(4):
                session.commit(KEYS, np.full((len(KEYS), 128), -1, "f"))
                if step == 1:
                    where = tmp_path / "saved" if call == "save" else "saved"
                    pending = getattr(client, call)(where, wait=False)
        pending.wait()
        shares = [tmp_path / f"{n}/checkpoints/saved" for n in range(2)]
        assert saved_steps(where if call == "save" else shares) == {2}
        with raises("unknown_table"):
            client.save(tmp_path / "other", tables=["absent"], wait=False)


@pytest.mark.parametrize("ending", ["", "client.close()", "atexit.register(client.save, 'saved')"])
def test_a_program_that_ends_finishes_its_save(tmp_path, ending):
    program = f"""
import atexit, numpy as np, stepwire as sw
client = sw.connect("local://")
client.table("t", 128).assign(np.arange(40_000), np.zeros((40_000, 128)))
client.save("saved", wait=False)
{ending}
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, stderr=subprocess.PIPE)
    assert (run.returncode, run.stderr) == (0, b"")
    assert saved_steps(tmp_path / "saved") == {0}


def test_at_the_bound_writers_wait_for_a_reader_and_one_that_has_stopped_is_given_up(monkeypatch):
    monkeypatch.setattr(_pre_images, "PATIENCE_SECONDS", 1.5)
    grads = np.ones((len(KEYS), 128), "f")
    with servers(1, max_memory=25 << 20) as connect:
        table, reader = counting(connect()), connect()
        with table.session() as session:
            for stops in (False, True):
                with Transfer(reader._cluster, "a test") as transfer:
                    take_snapshots(transfer, None)
                    session.commit(KEYS, grads)
                    pending = session.submit(KEYS, grads)
                    with pytest.raises(sw.StepTimeout):
                        pending.wait(0.1)
                    for _ in range(0 if stops else 2):
                        transfer.ask(Op.NEXT_PART, NextPart())
                    pending.wait()
                    with raises("interrupted", "gave") if stops else contextlib.nullcontext():
                        transfer.ask(Op.NEXT_PART, NextPart())


@pytest.mark.parametrize("reader", ["listing", "reading token", "follower"])
def test_past_the_bound_a_listing_or_follower_neither_holds_training_up_nor_is_given_up(
    reader, monkeypatch
):
    def add(replica, *arguments, real=Replica.add):
        if not table.step:
            train()
        real(replica, *arguments)

    def train():
        with table.session() as session:
            for some in np.array_split(keys, 8):
                session.commit(some, np.ones((len(some), 1024), "f"))
        assert client.stats()[0]["snapshot_bytes"] > PRE_IMAGE_BYTES_MAX

    keys = np.arange(72_000)
    with sw.Server(fresh_url("shm"), token="w", read_token="r") as server:
        client = sw.connect(server.urls, PATIENCE, token="w")
        table = client.table("t", 1024, initializer=sw.Zeros())
        for some in np.array_split(keys, 8):
            table.assign(some, np.zeros((len(some), 1024), "f"))
        if reader == "follower":
            monkeypatch.setattr(Replica, "add", add)
            monkeypatch.setattr(Replica, "stop", lambda *why: stops.append(why))
            stops = []
            with sw.Server(fresh_url("shm"), follow=server.urls[0], token="r") as follower:
                assert follower.wait_ready(PATIENCE)
                assert (table.step, stops) == (8, [])
        else:
            with sw.connect(server.urls, token="w" if reader == "listing" else "r") as own:
                first = next(listing := own.table("t").batches())
                train()
                counts = [len(rows) * (not rows.any()) for _, rows in [first, *listing]]
                assert sum(counts) == len(keys)
        client.close()


def test_a_slow_comparison_counts_as_progress(tmp_path, monkeypatch):
    def fingerprints(part, real=_saving.fingerprints):
        if not steps:
            steps.append(session.commit(KEYS, np.ones((len(KEYS), 128), "f")))
        time.sleep(0.4)
        return real(part)

    monkeypatch.setattr(_pre_images, "PATIENCE_SECONDS", 1.0)
    monkeypatch.setattr(_part, "PART_BYTES", 4 << 20)
    with servers(1, max_memory=45 << 20) as connect:
        table, steps = counting(client := connect()), []
        client.save(tmp_path / "base")
        client.load(tmp_path / "base", discard_old=True)  # The server forgets what has changed.
        counting(client, "ballast")
        monkeypatch.setattr(_saving, "fingerprints", fingerprints)
        with table.session() as session:
            connect().save(tmp_path / "delta", base=tmp_path / "base", tables=["t"])
    assert saved_steps(tmp_path / "delta") == {0}


def test_idle_listings_with_the_reading_token_keep_no_save_or_load_from_the_job(tmp_path):
    options = {"token": "w", "read_token": "r", "limits": sw.Limits(transfers=2)}
    with (
        sw.Server(fresh_url("shm"), max_memory=25 << 20, **options) as server,
        sw.connect(server.urls, token="w") as client,
        sw.connect(server.urls, token="r") as reader,
    ):
        digest = counting(client).digest()
        listings = [reader.table("t").batches(10) for _ in range(3)]
        next(listings[0]), next(listings[1])
        with raises("limit_exceeded"):
            next(listings[2])
        client.save(tmp_path / "saved")
        client.load(tmp_path / "saved", discard_old=True)
        assert client.table("t").digest() == digest
        with raises("interrupted", "discard_old"):
            list(listings[0])


def test_an_idle_listing_lets_the_rows_of_a_dropped_table_go():
    with servers(1, max_memory=25 << 20, limits=sw.Limits(stall_seconds=1)) as connect:
        next(listing := counting(client := connect()).batches(10))
        client.drop("t")
        until(lambda: not client.stats()[0]["snapshot_bytes"])
        assert len(counting(client)) == len(KEYS)
        listing.close()


def test_changes_that_wait_for_a_reader_are_bounded_too():
    with servers(1, max_memory=25 << 20, limits=sw.Limits(backlog_bytes=1 << 20)) as connect:
        table = counting(client := connect())
        peer = RawPeer(client._cluster.urls[0])
        with Transfer(connect()._cluster, "a test") as transfer:
            take_snapshots(transfer, None)
            table.session().commit(KEYS, np.ones((len(KEYS), 128), "f"))
            peer.write(frame(Op.DELETE, bytes(600_000), table=table._remote.ids[0]) * 3)
            assert b"backlog_bytes" in peer.reply()[2]
        assert [peer.reply()[1] for _ in range(2)] == [0, 0]
        peer.close()


def test_a_saver_that_stops_at_once_holds_the_shards_only_briefly():
    with servers(2) as connect:
        table = counting(connect(), dim=1)
        with Transfer(connect()._cluster, "a test") as transfer, table.session() as session:
            transfer.ask(Op.SAVE, [Save(*place) for place in transfer.places()])
            assert session.commit([1], [[1.0]]) == 0


@pytest.mark.parametrize("shards", [1, 2])
def test_a_delta_of_a_recent_save_does_not_read_its_base(tmp_path, shards):
    with servers(shards) as connect:
        table = counting(client := connect(), dim=2)
        client.save(tmp_path / "0")
        for number, base in ((1, 0), (2, 0), (3, 2)):
            table.assign([number], [[number, 0]])
            table.delete([100 + number])
            hidden = [each.rename(f"{each}.away") for each in tmp_path.glob("*/parts-*")]
            client.save(tmp_path / str(number), base=tmp_path / str(base))
            for each in hidden:
                each.rename(each.with_suffix(""))
        [entry] = json.loads((tmp_path / "3/manifest.json").read_text())["checkpoint"]["tables"]
        assert [sum(p[kind] for p in entry["parts"]) for kind in ("rows", "deleted")] == [1, 1]
        client.save(tmp_path / "4", base=tmp_path / "1")  # The servers have forgotten this one.
        digest = table.digest()
        for name in "34":
            client.load(tmp_path / name)
            assert table.digest() == digest


@pytest.mark.parametrize("call", ["load", "restore"])
def test_a_load_that_discards_the_old_rows_needs_no_room_beside_them(tmp_path, call):
    with servers(1, tmp_path, max_memory=25 << 20) as connect:
        table = counting(client := connect())
        where, digest = tmp_path / "saved" if call == "load" else "saved", table.digest()
        (client.save if call == "load" else client.checkpoint)(where)
        table.assign([1], np.ones((1, 128)))
        with raises("out_of_memory", "discard_old"):
            getattr(client, call)(where)
        getattr(client, call)(where, discard_old=True)
        assert table.digest() == digest
    with servers(1, tmp_path, max_memory=25 << 20) as connect:
        assert connect().table("t").digest() == digest


@pytest.mark.parametrize("is_swapped", [True, False])
def test_opens_and_handles_outlast_a_load_that_has_discarded_their_tables(
    tmp_path, monkeypatch, is_swapped
):
    def meanwhile(*arguments):
        assert other.table("t").dim == table.dim
        with raises("config_mismatch", "exists with dim"):
            other.table("t", 3)
        with raises("config_mismatch", "is loading table 'new' with other settings"):
            other.table("new", 3)
        with raises("table_in_use", "is loading"):
            other.drop("t")
        other.table("unrelated", 3)
        opens.append(in_thread(lambda: other.table("t").session().step))
        until(lambda: waiting)
        monkeypatch.undo()
        if not is_swapped:
            raise KeyboardInterrupt
        _loading._put(*arguments)

    with servers(2) as connect:
        client, other, opens, waiting = connect(), connect(), [], []
        table = counting(client)
        with table.session() as session:
            session.commit([1], np.ones((1, table.dim)))
        client.table("new", 2)
        client.save(tmp_path / "saved")
        client.drop("new")
        digest, add = table.digest(), WaitingOpens.add
        monkeypatch.setattr(WaitingOpens, "add", lambda *given: waiting.append(add(*given)))
        monkeypatch.setattr(_loading, "_put", meanwhile)
        if is_swapped:
            client.load(tmp_path / "saved", discard_old=True)
            assert (opens[0].result(), table.digest()) == (1, digest)
        else:
            with pytest.raises(KeyboardInterrupt):
                client.load(tmp_path / "saved", discard_old=True)
            with raises("state_lost"):
                opens[0].result()


def test_a_digest_waits_for_a_place_among_the_transfers():
    with servers(1, limits=sw.Limits(transfers=1)) as connect:
        table = counting(connect())
        digest, listing = table.digest(), table.batches(10)
        next(listing)
        with (
            sw.connect(table._remote.cluster.urls, 0.2) as hasty,
            raises("limit_exceeded", "digests"),
        ):
            hasty.table("t").digest()
        waiting = [in_thread(table.digest) for _ in range(4)]
        listing.close()
        assert [each.result() for each in waiting] == [digest] * 4
