"""`client.drop()`: with sessions, saves, lost clients, the log and recovery."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._peers import RawPeer, pull_frame
from stepwire.wire._codes import Code, Op
from tests.client.shards import KEYS, Shards, grads, seat, totals
from tests.server.journal import jobs
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises, until


def names(client):
    return [[table["name"] for table in each["tables"]] for each in client.stats()]


def test_the_name_is_free_again_and_old_handles_never_reach_its_next_table(shards):
    client = shards.connect()
    old, kept = shards.table(), shards.table(name="kept")
    for table in (old, kept):
        table.assign(KEYS, grads(-5))
    assert (client.drop("items"), client.drop("items")) == (True, False)
    with raises("unknown_table"):
        client.table("items")
    with raises("state_lost", "dropped"):
        old.pull(KEYS)
    new = client.table("items", 7)
    for use in (old.session, old.digest, lambda: old.assign(KEYS, grads(1))):
        with raises("state_lost", "dropped"):
            use()
    assert (len(new), new.step, totals(kept)) == (0, 0, {5})
    client.dense("bias", np.ones(3))
    assert client.drop("bias")


def test_even_a_pull_of_no_keys_learns_of_a_drop(client):
    table = client.table("items", 2)
    assert table.pull([]).shape == client.pull({"items": []})["items"].shape == (0, 2)
    client.drop("items")
    with raises("state_lost", "dropped"):
        table.pull([])


def test_a_session_on_any_shard_keeps_the_table_on_all(shards):
    client, rank = shards.connect(), shards.connect()
    table = shards.table(client)
    session = seat(shards.table(rank), 0, 1)
    with raises("table_in_use", "stepwire abort"):
        client.drop("items")
    session.commit(KEYS, grads(1))
    session.close()
    peer = RawPeer(shards.urls[-1])
    opening = {"terms": {"world": 2}, "rank": 0, "client": 1}
    assert peer.ask(Op.OPEN, opening, table=table._remote.ids[-1], tag=1)[0] == 0
    peer.close()
    with raises("table_in_use"):
        client.drop("items")
    assert totals(table) == {1}
    table.abort()
    assert client.drop("items")


def test_memory_goes_back_to_the_limit_and_to_the_system():
    def resident():
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])

    with (
        ServerProcess(fresh_url("shm"), "--max-memory=64MiB") as server,
        sw.connect(server.url, PATIENCE) as client,
    ):
        for name in "abc":
            table = client.table(name, 1024)
            for start in range(0, 10_000, 200):
                table.assign(np.arange(start, start + 200), np.ones((200, 1024), np.float32))
            assert client.stats()[0]["max_memory"] == 64 << 20
            full = resident()
            client.drop(name)
            assert full - resident() > 35_000


def test_an_empty_server_may_be_any_shard():
    with Shards(2) as shards:
        client = shards.connect()
        shards.table(client)
        client.drop("items")
        shards.table(shards.connect(shards.urls[1:]))


def test_a_drop_that_is_cut_short_is_never_taken_for_a_table(monkeypatch, tmp_path):
    with Shards(3) as shards:
        client, dying = shards.connect(), shards.connect()
        shards.table(client).assign(KEYS, grads(1))
        finish = dying._cluster.finish

        def die_once_a_shard_has_dropped_it(*arguments):
            call = finish(*arguments)
            if [] in names(client):
                raise KeyboardInterrupt
            return call

        monkeypatch.setattr(dying._cluster, "finish", die_once_a_shard_has_dropped_it)
        with pytest.raises(KeyboardInterrupt):
            dying.drop("items")
        for use in (shards.table, lambda: client.table("items")):
            with raises("half_dropped", "drop it again"):
                use()
        with raises("unknown_table", r"client\.drop"):
            client.save(tmp_path / "saved")
        assert client.drop("items")
        assert len(shards.table()) == 0


def ask_for(peer, name):
    return json.loads(peer.ask(Op.TABLE, {"name": name, "settings": {"dim": 1}})[1])["table"]


ROW = b"{}\n" + np.uint64(7).tobytes() + np.float32(2).tobytes()
PLACE = {"shard": 0, "shards": 1, "group": ""}


def test_a_repeat_spares_the_next_table_of_that_name(running):
    with running() as client:
        peer = RawPeer(running.url)
        first = ask_for(peer, "items")
        assert peer.ask(Op.DROP, {"table": first}) == (0, b"")
        ask_for(peer, "items")
        assert peer.ask(Op.DROP, {"table": first}) == (0, b"")
        assert names(client) == [["items"]]
        peer.close()


def test_a_save_that_has_begun_keeps_its_rows(running):
    with running():
        saver, writer = RawPeer(running.url), RawPeer(running.url)
        table = ask_for(writer, "items")
        writer.ask(Op.ASSIGN, ROW, table=table)
        assert saver.ask(Op.SAVE, PLACE, tag=1 << 16)[0] == 0
        assert writer.ask(Op.DROP, {"table": table}) == (0, b"")
        assert ROW[3:11] in saver.ask(Op.NEXT_PART, {}, tag=1 << 16)[1]
        saver.ask(Op.END, {}, tag=1 << 16)
        assert writer.ask(Op.ASSIGN, ROW, table=table)[0] == Code.STATE_LOST
        saver.close(), writer.close()
    with running() as client:
        assert names(client) == [[]]


def test_a_load_keeps_its_table(running):
    with running():
        peer = RawPeer(running.url)
        table = ask_for(peer, "items")
        tables = [{"name": "items", "settings": {"dim": 1}, "clock": 0}]
        assert peer.ask(Op.LOAD, PLACE | {"tables": tables}, tag=1 << 16)[0] == 0
        assert peer.ask(Op.DROP, {"table": table})[0] == Code.TABLE_IN_USE
        peer.close()


def test_a_pull_that_has_begun_is_finished(running):
    with running():
        reader, dropper = RawPeer(running.url + "?ring_bytes=65536"), RawPeer(running.url)
        table = ask_for(dropper, "items")
        dropper.ask(Op.ASSIGN, ROW, table=table)
        reader.write(pull_frame(table, np.full(500_000, 7, np.uint64).tobytes(), 5))
        rows = reader.reply()[2]
        assert dropper.ask(Op.DROP, {"table": table})[0] == 0
        while len(rows) < 4 * 500_000:
            rows += reader.reply()[2]
        assert rows == ROW[-4:] * 500_000
        reader.close(), dropper.close()


@pytest.mark.parametrize("log_bytes", [1 << 30, 1], ids=["log", "compacted"])
def test_drops_survive_a_kill(data, stepwire, log_bytes):
    url, flags = fresh_url("shm"), [f"--data-dir={data}", f"--limit=log_bytes={log_bytes}"]
    with ServerProcess(url, *flags) as server, sw.connect(url, PATIENCE) as client:
        for name in ("first", "second"):
            client.table(name, 1024).assign(np.arange(2000), np.ones((2000, 1024)))
        jobs.train(client, 3)
        client.drop("first"), client.drop("second")
        reborn = client.table("second", 2)
        reborn.assign(KEYS, grads(-4))
        newest = max(data.glob("log-*"))
        if log_bytes == 1:
            until(
                lambda: (
                    reborn.assign(np.zeros(9999, int), np.full((9999, 2), 4.0))
                    or not newest.exists()
                )
            )
        server.kill(), server.wait()
        if log_bytes > 1:
            assert stepwire("inspect", data).count("1 drop") == 2
        with ServerProcess(url, *flags):
            client.table("third", 1).assign([1], [[1.0]])
            jobs.train(client, 2)
            assert names(client) == [["fleeting", "plain", "second", "third"]]
            assert totals(reborn) == {4}
            assert jobs.state(client) == jobs.undisturbed(lambda each: jobs.train(each, 5))


def test_dropping_the_last_table_frees_the_disk_too(running, data):
    with running(log_bytes=100_000) as client:
        client.table("items", 1024).assign(np.arange(500), np.ones((500, 1024)))
        client.drop("items")
        until(lambda: not (data / "log-0000000001").exists())
    assert sum(file.stat().st_size for file in data.rglob("*")) < 100_000
    with running() as client:
        assert names(client) == [[]]
