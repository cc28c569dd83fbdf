"""`Shard.apply` takes every change through the same stages, and nobody goes round it."""

import re
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.client.sessions._local import LocalRows
from stepwire.coordinator._steps import Workspace
from stepwire.log._changes import Assigned, Created
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._journal import Journal
from stepwire.server.shard._shard import Shard
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from stepwire.testing._peers import RawPeer, frame
from stepwire.wire._codes import Code, Op
from tests.support.sites import raises

ZERO = np.zeros(1, np.uint64)
SERVER = Path(__file__).parents[2] / "src/stepwire/server"
MUTATES = re.compile(
    r"journal\.record(?!_async)|finish_pulls|send_ready_replies|steps\.(take|replay|(dis)?connect|pause|resume)\("
    r"|catalog\.(add|remove|remember)\(|store\.(assign|reserve_assign|delete|undo_step|discard)"
    r"|table\.serve\(|\brestore(_undo)?\(.*store"
)


def files_with(pattern):
    sources = [*SERVER.rglob("*.py"), *SERVER.rglob("*.pyx")]
    return [path.relative_to(SERVER) for path in sources if pattern.search(path.read_text())]


def test_only_the_shard_mutates_journals_finishes_pulls_and_sends_parked_replies():
    found = {path.parts[0] for path in files_with(MUTATES)}
    assert found == {"shard"}


def test_only_the_servers_constructor_knows_of_the_native_table():
    assert files_with(re.compile("Native|Plugin")) == [Path("_server.py")]


class Watching(Journal):
    def __init__(self, shard):
        self.shard, self.seen = shard, []

    def record(self, change, data):
        self.seen.append(
            (
                type(change),
                [LocalRows(each.store, 1).read(ZERO).item() for each in self.shard.catalog.tables],
            )
        )


def test_a_change_is_journalled_after_it_is_reserved_and_before_it_is_written():
    shard = Shard(NativeStorage(1 << 20), Workspace(1 << 20))
    shard.end_recovery(journal := Watching(shard))
    shard.apply(Created(1, "t", TableSettings(1, initializer=sw.Zeros()), "", 0, 1))
    keys = np.arange(1_000_000, dtype=np.uint64)
    with raises("out_of_memory"):
        shard.apply(Assigned(1, True, (5, 1)), keys.tobytes() + bytes(4 * len(keys)))
    with raises("not_finite"):
        shard.apply(Assigned(1, True, (5, 2)), bytes(8) + np.float32("nan").tobytes())
    for request in (3, 4):
        shard.apply(Assigned(1, True, (5, request)), bytes(8) + np.float32(request).tobytes())
    assert [kind for kind, _ in journal.seen] == [Created, Assigned, Assigned]
    assert (journal.seen[-1][1], list(shard.catalog.applied)) == ([3], [(5, 3), (5, 4)])


def test_a_logged_change_that_cannot_be_written_stops_the_server_and_a_start_makes_it(
    running, data, monkeypatch
):
    def fail(*_):
        raise MemoryError

    with sw.Server(running.url, data_dir=data) as server, sw.connect(running.url, 0.5) as client:
        table = client.table("t", 1)
        table.assign([1, 2], [[1], [2]])
        with monkeypatch.context() as patch:
            patch.setattr(Catalog, "remember", fail)
            with pytest.raises(sw.StepTimeout):
                table.delete([1])
        with raises("out_of_memory", "start it again"):
            server.wait()
    with running() as client:
        assert client.table("t").pull([1, 2], missing="zeros").tolist() == [[0], [2]]


def test_a_load_that_fails_in_its_swap_is_the_last_record(running, data, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    with sw.Server(running.url, data_dir=data) as server, sw.connect(running.url, 0.5) as client:
        table = client.table("t", 1)
        table.assign([1], [[1]])
        client.save(tmp_path / "saved")
        client.drop("t")
        with monkeypatch.context() as patch:
            patch.setattr(Catalog, "add", fail)
            with pytest.raises(sw.StepwireError):
                client.load(tmp_path / "saved")
            with raises("out_of_memory", "start it again"):
                server.wait()
    with running() as client:
        assert client.table("t").pull([1]).tolist() == [[1]]


@pytest.mark.parametrize("is_full", [False, True])
def test_levelling_waits_for_a_save_and_has_a_limit(running, is_full):
    def settle(level):
        return {
            "epoch": 1,
            "targets": [{"name": "t", "keep": 0, "applied": level, "level": level}],
            "resend": True,
        }

    place = {"shard": 0, "shards": 2, "group": ""}
    with running(max_memory=1 if is_full else None):
        peer = RawPeer(running.url)
        created = peer.ask(
            Op.TABLE, {"name": "t", "settings": {"dim": 1, "evict_after": 5}, **place}
        )
        table = int(re.search(rb"\d+", created[1])[0])
        assert peer.ask(Op.FREEZE, {"tables": ["t"], "epoch": 1}, table=table)[0] == 0
        assert peer.ask(Op.SETTLE, settle(2**40))[0] == Code.LIMIT_EXCEEDED
        assert peer.ask(Op.SAVE, place, tag=1 << 16)[0] == 0
        peer.write(frame(Op.SETTLE, settle(200), 100))
        peer.write(frame(Op.STATUS, {}, 101, table))
        peer.write(frame(Op.REWIND, {"tables": []}, 102, tag=1 << 16))
        peer.write(frame(Op.STATUS, {}, 103, table))
        replies = [peer.reply() for _ in range(4)]
        peer.close()
    assert [each[:2] for each in replies] == [(101, 0), (100, 0), (102, 0), (103, 0)]
    assert (b'"clock":0' in replies[0][2], b'"clock":200' in replies[3][2]) == (True, True)
