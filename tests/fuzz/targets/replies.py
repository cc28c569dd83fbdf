"""A client's reading of replies. The first piece says what it does; the rest is a script.

Up to three servers answer: whole, in pieces, late, twice or never. A pull must give the rows that
were sent, and write nothing beside them.
"""

import contextlib
import io
import math
from unittest import mock

import numpy as np

import stepwire as sw
from stepwire.checkpoint._columns import by_shard
from stepwire.cli import _stats
from stepwire.client import _dense
from stepwire.client.checkpoints import _transfer
from stepwire.client.repairs import _repair
from stepwire.client.rpc import _cluster, _deadline, _dialler, _remote_table
from stepwire.wire import Header, pack
from tests.fuzz import pieces, script

KEYS = np.array([1, 2, 3, 2**40, 2**64 - 1, 2, 7], np.uint64)
_DIM, _SHARDS_MAX = 2, 3
_FENCE = np.float32(1234.5)
# Where the servers hang up, the end of the script ends every wait, and no timeout may be needed.
_TIMEOUT, _TIMEOUT_IF_MUTE = 3600, 0.01
_PAUSES = [
    (_cluster, "_PAUSE_SECONDS_MAX"),
    (_dense, "_UPLOAD_POLL_SECONDS"),
    (_repair, "_POLL_SECONDS"),
    (_repair, "_PATIENCE_SECONDS"),
    (_repair, "_PATIENCE_SECONDS_MAX"),
    (_remote_table, "_SWAP_POLL_SECONDS"),
    (_transfer, "_RETRY_PAUSE_SECONDS"),
]
# A parameter of any size that a server describes must fit the memory of the fuzzer.
_DENSE_FLOATS_MAX = 1 << 16


def _pull(table, servers, pull):
    """Checks that the rows are those that were sent, and that nothing beside them is written."""
    fenced = np.full((len(KEYS) + 2, table.dim), _FENCE)
    try:
        rows = pull(KEYS, fenced[1:-1])
    finally:
        assert (fenced[[0, -1]] == _FENCE).all()
    by_hash = table._remote.settings.partition == "hash"
    for shard, share in enumerate(by_shard(KEYS, servers.shards, by_hash)):
        assert servers.last_rows.get(shard, b"").startswith(rows[share].tobytes())


def _grads(table):
    return np.ones((len(KEYS), table.dim))


def _contents(client, servers, folder):
    table = client.table("t")
    _pull(table, servers, table.pull)
    table.assign(KEYS, _grads(table))
    table.delete(KEYS[:2])
    assert min(len(table), table.step) >= 0
    assert len(table.digest()) == 32
    table.abort()


def _list(client, servers, folder):
    for keys, rows in client.table("t").batches():
        assert len(keys) == len(rows)


def _train(mode):
    def train(client, servers, folder):
        table = client.table("t")
        with table.session(mode=mode) as session:
            if mode == sw.Sync():
                _pull(table, servers, session.pull)
            early, later = session.prefetch(KEYS[:3]), session.prefetch(KEYS)
            session.submit(KEYS, _grads(table)).wait()
            later.wait(), early.wait()
            session.commit(KEYS, _grads(table))

    return train


def _train_model(client, servers, folder):
    tables = client.table("t"), client.table("u", 1)
    with client.session(tables) as session:
        rows = session.pull({"t": KEYS, "u": KEYS[:3]})
        session.commit({"t": (KEYS, np.ones_like(rows["t"]))})
        session.flush()
    client.pull({"t": KEYS, "u": KEYS})


def _control(client, servers, folder):
    repr(client.table("new", _DIM, optimizer=sw.Adam(lr=0.1), admission=sw.MinCount(2)))
    with contextlib.redirect_stdout(io.StringIO()):
        for server in client.stats():
            _stats._show(server)
    client.call("shout", b"hello")
    if servers.shards == 1:
        client.exchange("t", pack(Header(session=9, dim=_DIM), [3], [[1.0] * _DIM]))
    client.drop("new")


def _dense_parameter(client, servers, folder):
    client.dense("d", np.ones((3, _DIM)), optimizer=sw.RowwiseAdagrad(lr=0.1))
    dense = client.dense("d")
    if math.prod(dense.shape) <= _DENSE_FLOATS_MAX:
        assert dense.pull().shape == dense.shape


def _save(client, servers, folder):
    client.save(folder / "saved")
    client.save(folder / "delta", base=folder / "saved")
    client.load(folder / "saved")


def _checkpoint(client, servers, folder):
    client.checkpoint("c")
    client.restore("c")


_MODES = [sw.Sync(), sw.Async(staleness=0), sw.HalfAsync(1), sw.Geo(every=1)]
USES = [_contents, _list, _control, _dense_parameter, _save, _checkpoint, *map(_train, _MODES)]
USES.append(_train_model)


def _use(use, servers, folder):
    timeout = _TIMEOUT if servers.idle == script.HANG_UP else _TIMEOUT_IF_MUTE
    constants = [(module, name, 1e-4) for module, name in _PAUSES] + [
        (_dialler, "find_endpoint", servers.find_endpoint),
        (_dialler, "_DIAL_SECONDS_MIN", timeout),
        (_deadline, "_OVERTIME_SECONDS_MAX", timeout),
        (_transfer, "_HEARTBEAT_SECONDS", _TIMEOUT),  # Or a slow run would use up other replies.
    ]
    with contextlib.ExitStack() as stack:
        for constant in constants:
            stack.enter_context(mock.patch.object(*constant))
        with sw.connect(servers.urls, timeout) as client:
            use(client, servers, folder)


def run(data, folder):
    first, *rest = pieces.split(data)
    use, shards, idle, read_bytes = first.ljust(4, b"\0")[:4]
    idle = idle if idle in (script.KEEP_SILENT, script.REPEAT) else script.HANG_UP
    servers = script.Script(rest, 1 + shards % _SHARDS_MAX, idle, read_bytes or 1 << 20)
    try:
        _use(USES[use % len(USES)], servers, folder)
    except sw.StepwireError as refusal:
        # That is how a session's thread reports any other exception.
        if refusal.code == "internal" and "could not be sent: " in refusal.message:
            raise
        str(refusal).encode()
        return False
    return True


def _record(use, shards, folder):
    limits = sw.Limits(chunk_bytes=128)  # Four rows to a chunk.
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                sw.Server(
                    "tcp://127.0.0.1:0",
                    limits=limits,
                    handlers={"shout": bytes.upper},
                    data_dir=folder / str(shard),
                )
            )
            for shard in range(shards)
        ]
        with sw.connect([server.urls[0] for server in servers]) as client:
            client.table("t", _DIM).assign(KEYS, np.ones((len(KEYS), _DIM)))
        recorder = stack.enter_context(contextlib.closing(script.Recorder(servers)))
        _use(use, recorder, folder)
    return recorder.parts


def _in_rows(parts):
    """The same replies, with each pull's first row in a frame of its own."""
    for flags, shard, op, status, _, _, body in pieces.heads(script.HEAD, parts):
        if op in script.PULLS and len(body) > 4 * _DIM:
            yield script.reply(shard, op, body[: 4 * _DIM], script.MORE)
            body = body[4 * _DIM :]
        yield script.reply(shard, op, body, flags, status)


def seeds(folder):
    for number, use in enumerate(USES):
        for shards in (1, 2):
            parts = _record(use, shards, folder / f"{number}-{shards}")
            yield pieces.join([bytes([number, shards - 1, 0, 0]), *parts])
            yield pieces.join([bytes([number, shards - 1, 0, 29]), *_in_rows(parts)])
