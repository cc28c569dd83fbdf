"""What the scripts for commit d0a27aa share. Run them with that commit, for its private names."""

import contextlib
import json
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import stepwire as sw
from stepwire.testing._peers import RawPeer
from stepwire.wire import Header, Kind, pack
from stepwire.wire._codes import Op
from tests.stored import jobs


def target(fixture):
    """The fixture's folder, in the directory that the command line names. It must be new."""
    (folder := Path(sys.argv[1]) / fixture).mkdir()
    return folder


def write_values(folder, values):
    folder.with_suffix(".json").write_text(json.dumps(values, indent=1) + "\n")


@contextlib.contextmanager
def serving_a_copy(folder):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        with jobs.serving(Path(scratch)) as client:
            yield client


def record_servers(folder, acknowledged):
    """Writes what the release makes of each stage, whose tables must be as they were live."""
    values = {}
    for stage in sorted(folder.iterdir()):
        with serving_a_copy(stage) as client:
            found = {"sessions": jobs.sessions(client), "tables": jobs.contents(client)}
        if stage.name in acknowledged:
            assert found["tables"] == acknowledged[stage.name], stage
        for way, go_on in (
            ("rejoined", jobs.REJOIN[folder.name]),
            ("replaced", jobs.replace_sessions),
        ):
            with serving_a_copy(stage) as client:
                found[way] = {"answers": str(go_on(client)), "tables": jobs.contents(client)}
        values[stage.name] = found
    write_values(folder, values)


class Peer(RawPeer):
    """Sends the requests that a client would never leave unfinished, or no longer sends."""

    def __init__(self, url, version):
        super().__init__(url, hello=False)
        self.ok(Op.HELLO, {"versions": [version]})
        self.ok(Op.PROOF, {"proof": None})

    def ok(self, op, body=b"", **fields):
        status, reply = self.ask(op, body, **fields)
        assert status == 0, reply
        return json.loads(reply) if reply.startswith(b"{") else reply

    def table_id(self, client, name, shard=0):
        place = {"shard": shard, "shards": len(client.stats()), "group": client._cluster.group}
        return self.ok(Op.TABLE, {"name": name, **place})["table"]


class OldRank:
    """The only rank of a session of frames version 1."""

    def __init__(self, url, client, name, ticket, mode, **fields):
        self._peer, self._table = Peer(url, 1), client.table(name)
        self._seat = {"table": self._peer.table_id(client, name), "ticket": ticket}
        request = {"terms": {"world": 1, "mode": mode, "job": "old"}, "rank": 0, "client": ticket}
        opened = self._peer.ok(Op.OPEN, request | fields, **self._seat)
        self._session = opened["session"]
        self._step = opened["clock" if mode == "sync" else "steps"]

    def train(self, steps):
        for _ in range(steps):
            committed = self._send(Kind.SUBMIT, *jobs.batch(self._table, self._step))
            assert struct.unpack("<q", committed) == (self._step,)
            self._step += 1

    def close(self):
        self._send(Kind.CLOSE)

    def _send(self, kind, *rows):
        header = Header(
            session=self._session,
            step=self._step,
            dim=self._table.dim,
            kind=kind,
            learning_rate=0.125,
        )
        return self._peer.ok(Op.COMMIT, bytes(pack(header, *rows)), **self._seat)


def frames_1_history(url, client, optimizer):
    """Leaves a live Sync and a live Async session of frames version 1, and returns their ranks."""
    for name in ("sync", "async"):
        client.table(name, 2, optimizer=optimizer)
    earlier = OldRank(url, client, "sync", 1, "async")
    earlier.train(2)
    earlier.close()
    ranks = [
        OldRank(url, client, "sync", 2, "sync", level=5),
        OldRank(url, client, "async", 3, "async"),
    ]
    for rank in ranks:
        rank.train(3)
    assert client.table("sync").step == 8
    return ranks


def leave_live(stack, urls, names, steps, **options):
    """A new client takes a seat and trains. It stays connected until `stack` closes."""
    client = stack.enter_context(sw.connect(urls, jobs.PATIENCE))
    session = client.session(tables := jobs.find(client, *names), **options)
    for _ in range(steps):
        jobs.step(session, tables)
    return session


def leave_sync_and_async_live(stack, urls, model):
    """Rank 0 of the Sync session has lost its seat once, and rank 1 has closed."""
    terms = {"world": 2, "job": "sync"}
    leave_live(stack, urls, model, 0, **terms)
    leave_live(stack, urls, model, 0, rank=1, **terms).close()
    session = leave_live(stack, urls, model, 3, **terms)
    for rank, steps in ((0, 3), (1, 1)):
        leave_live(stack, urls, ["async"], steps, rank=rank, world=2, mode=sw.Async())
    return session
