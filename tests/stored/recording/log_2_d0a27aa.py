"""Run with commit d0a27aa: `python -m tests.stored.recording.log_2_d0a27aa DIRECTORY`.

Each stage is a copy of the directories of running servers, which is what a kill leaves.
"""

import contextlib
import json
import secrets
import shutil
import tempfile
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import numpy as np

import stepwire as sw
from stepwire.log._reader import records
from stepwire.server import _server
from stepwire.server._core import Core
from stepwire.testing._waits import until
from stepwire.wire import Kind
from stepwire.wire._codes import Op
from tests.stored import jobs
from tests.stored.recording import common

NOTES = {"Created", "Frozen", "Settled", "Happened", "Assigned", "Deleted", "Dropped"}
NOTES |= {"LoadBegan", "LoadPart", "LoadEnded", "Stopped"}
EVENTS = {"started", "seated", "closed", "ended", "confirmed", "failed", "remembered"}
CARRIED = {"started", "seated", "closed", "failed", "remembered", "fenced", "standing"}


class Servers(contextlib.ExitStack):
    def __init__(self, fixture, shards):
        super().__init__()
        self.folder, self.acknowledged = common.target(fixture), {}
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.urls = [f"shm://recording-{secrets.token_hex(6)}" for _ in range(shards)]
        self.running, self._cores = {}, {}
        for shard in range(shards):
            self.start(shard)
        self.client = self.enter_context(sw.connect(self.urls, jobs.PATIENCE))

    def start(self, shard):
        def remembered(*arguments, **options):
            self._cores[shard] = Core(*arguments, **options)
            return self._cores[shard]

        with mock.patch.object(_server, "Core", remembered):
            server = sw.Server(self.urls[shard], threads=1, data_dir=self.scratch / str(shard))
        self.running[shard] = self.enter_context(server)

    def keep(self, stage):
        for shard in self.running:
            self._copy(stage, shard)
        self.acknowledged[stage] = jobs.contents(self.client)

    def compact(self):
        for shard in self.running:
            self._compact(shard)
        self.keep("3_compacted")
        self.acknowledged["2_compacting"] = self.acknowledged["3_compacted"]

    def _compact(self, shard):
        def begin():  # The state cannot be finished while this holds up the loop.
            self._cores[shard].durability.fold()
            copied.set_result(self._copy("2_compacting", shard))

        copied = Future()
        self._cores[shard].loop.post(begin)
        copied.result(jobs.PATIENCE)
        until(lambda: not (self.scratch / str(shard) / "log-0000000001").exists())

    def _copy(self, stage, shard):
        shutil.copytree(self.scratch / str(shard), self.folder / stage / str(shard))


def edit(client, number):
    table = client.table(
        "edited", 2, optimizer=sw.Adagrad(0.1), admission=sw.MinCount(2), evict_after=4
    )
    jobs.train(client, [table], 5)
    keys, rows = jobs.batch(table, number)
    table.assign(keys[:2], rows[:2], slots=np.full((2, 2), 0.75 * number, np.float32))
    table.assign(keys[1:4], rows[1:4] + 1, replace=False)
    table.assign(keys[4:5], rows[4:5])
    table.delete([*keys[3:4], 10, 11])
    jobs.train(client, [client.table("dropped", 1)])
    client.drop("dropped")


def load(servers, number):
    """Returns a save, after loading it beside the old table and then in its place."""
    saved = servers.scratch / f"saved{number}"
    with sw.connect("local://") as other:
        jobs.train(other, [other.table("loaded", 2, optimizer=sw.Adam(0.1))], number)
        other.save(saved)
    servers.client.load(saved)
    jobs.train(servers.client, jobs.find(servers.client, "loaded"))
    servers.client.load(saved, discard_old=True)
    jobs.train(servers.client, jobs.find(servers.client, "loaded"))
    return saved


def begin_loads(servers, saved, number):
    """Returns a peer with two loads under way. The one of "lost" has discarded the old table."""
    client, peer = servers.client, common.Peer(servers.urls[0], 2)
    jobs.train(client, [client.table("lost", 2, optimizer=sw.Adam(0.1))])
    [table] = json.loads((saved / "manifest.json").read_text())["checkpoint"]["tables"]
    place = {"shard": 0, "shards": 1, "group": client._cluster.group}
    for ticket, name in enumerate(("loaded", "lost"), 2 * number):
        listed = {"name": name, "settings": table["settings"], "clock": table["clock"]}
        peer.ok(Op.LOAD, {**place, "tables": [listed]}, ticket=ticket << 16)
        if name == "lost":
            peer.ok(Op.DISCARD, ticket=ticket << 16)
        peer.ok(Op.PUT_PART, (saved / table["parts"][0]["file"]).read_bytes(), ticket=ticket << 16)
    return peer


def exchange(client, number):
    """Of three raw sessions, one ends, one is aborted before it starts, and one stays live."""
    client.table("raw", 2, optimizer=sw.SGD(0.5))
    client.table("raw").abort()
    ended, aborted, live = (10 * number + each for each in (1, 2, 3))
    assert [jobs.raw(client, ended), jobs.raw(client, ended, Kind.CLOSE)] == [0, 0]
    assert jobs.raw(client, aborted, Kind.ABORT) == "session_failed"
    assert [jobs.raw(client, live), jobs.raw(client, live, step=1, chunks=2)] == [0, 0]


def create_model(client):
    client.table("left", 2, optimizer=sw.Adam(0.1), evict_after=3)
    client.table("right", 3, optimizer=sw.Ftrl(0.1, l1=0.01), admission=sw.MinCount(2))


def one_shard_history(servers, number):
    client = servers.client
    edit(client, number)
    exchange(client, number)
    create_model(client)
    client.dense("tower", [1.0, 2.0, 3.0], optimizer=sw.AdamW(0.1))
    for name in ("async", "geo", "failed"):
        client.table(name, 2, optimizer=sw.RowwiseAdagrad(0.1))
    session = common.leave_sync_and_async_live(servers, servers.urls, ["left", "right", "tower"])
    jobs.step(session, jobs.find(client, "right"))  # The other two are skipped.
    common.leave_live(servers, servers.urls, ["geo"], 2, mode=sw.Geo(every=1))
    common.leave_live(servers, servers.urls, ["failed"], 1)
    client.table("failed").abort()
    return begin_loads(servers, load(servers, number), number)


def one_shard():
    with Servers("log_2_d0a27aa_one_shard", 1) as servers:
        loader = one_shard_history(servers, 1)
        servers.keep("1_records")
        for ticket in (2, 3):
            loader.ok(Op.END, {}, ticket=ticket << 16)
        servers.compact()
        with contextlib.closing(one_shard_history(servers, 2)):
            servers.keep("4_continued")
    return servers


def die_between_shards(servers):
    """A rank's step reaches shard 0 alone."""
    with contextlib.ExitStack() as stack, sw.connect(servers.urls[0]) as first:
        session = common.leave_live(stack, servers.urls, ["left", "right"], 2, job="sync")
        tables, before = jobs.find(servers.client, "left", "right"), session.step
        servers.running[1].close()
        session._session._timeout = 0.2
        with contextlib.suppress(sw.StepTimeout):
            session.commit({table.name: jobs.batch(table, before + 5) for table in tables})
        until(lambda: first.stats()[0]["tables"][0]["clock"] > before)
    servers.start(1)


def two_shard_history(servers, number):
    client, model = servers.client, ["left", "right"]
    create_model(client)
    die_between_shards(servers)
    common.leave_live(servers, servers.urls, model, 1, job="sync")  # Its open repairs them.
    # The session fails on shard 0 alone, so the next open ends it on shard 1.
    with contextlib.closing(common.Peer(servers.urls[0], 2)) as peer:
        lead = peer.table_id(client, "left")
        session = peer.ok(Op.STATUS, {}, table=lead)["session"]
        peer.ok(Op.ABORT, {"session": session, "reason": "on one shard"}, table=lead)
    die_between_shards(servers)
    for shard, url in enumerate(servers.urls):  # A repairer dies before it has settled them.
        with contextlib.closing(common.Peer(url, 2)) as peer:
            freeze = {"tables": model, "epoch": 100 * number << 16}
            assert peer.ok(Op.FREEZE, freeze, table=peer.table_id(client, "left", shard))["granted"]


def two_shards():
    with Servers("log_2_d0a27aa_two_shards", 2) as servers:
        two_shard_history(servers, 1)
        servers.keep("1_records")
        servers.compact()
        two_shard_history(servers, 2)
        servers.keep("4_continued")
    return servers


def frames_1():
    with Servers("log_2_d0a27aa_frames_1", 1) as servers:
        ranks = common.frames_1_history(servers.urls[0], servers.client, sw.Adam(0.1))
        servers.keep("1_records")
        servers.compact()
        for rank in ranks:
            rank.train(2)
        servers.keep("4_continued")
    return servers


def check_kinds(folders, stage):
    """Every kind of note and event is in this stage of some fixture."""
    logs = [log for folder in folders for log in folder.glob(f"{stage}/*/log-*")]
    bodies = [record.body for log in logs for record in records(log) if record.kind == 1]
    notes = [json.loads(body.partition(b"\n")[0]) for body in bodies]
    kinds = {note["type"] for note in notes}
    assert kinds >= NOTES
    assert {note["event"][0] for note in notes if "event" in note} == EVENTS
    if stage == "4_continued":
        starts = [note for note in notes if note["type"] == "Start"]
        carried = [table for start in starts for table in start["tables"]]
        assert {event[0] for table in carried for event in table["events"]} == CARRIED
        assert "UndoPart" in kinds
        assert any(start["applied"] for start in starts)


def main():
    made = [one_shard(), two_shards(), frames_1()]
    for stage in ("1_records", "4_continued"):
        check_kinds([servers.folder for servers in made], stage)
    for servers in made:
        common.record_servers(servers.folder, servers.acknowledged)


if __name__ == "__main__":
    main()
