"""Frames to a server with a log, on up to four connections. Then it must recover the same state.

A piece is flags, op, status, request, table, a tag's two parts (a byte each), and the body.
Ids are random, so table n stands for the nth, and session 1 for the table's present one.

No reply may be `internal`.
"""

import contextlib
import struct

import numpy as np

import stepwire as sw
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from stepwire.wire import Header, Kind, pack
from stepwire.wire._codes import Op
from tests.fuzz import pieces
from tests.fuzz.server import Peer, serving
from tests.simulation.wire import frame
from tests.support.shares import parts_of

CONNECTION, RAW, IN_HALVES, HANG_UP, WORKERS_WAIT, COMPACT = 3, 4, 8, 16, 32, 64
_IN_SESSION = Op.PULL_SESSION, Op.STEP
_ONE = (1).to_bytes(8, "little")


def _frame(tables, op, status, request, table, transfer, position, body):
    if 1 <= table <= len(tables):
        table, session = tables[table - 1].id, tables[table - 1].steps.session or 1
        if op in _IN_SESSION and body.startswith(_ONE):
            body = session.to_bytes(8, "little") + body[8:]
        if op == Op.ABORT:
            body = body.replace(b'"session":1,', b'"session":%d,' % session)
    if op == Op.OPEN and tables[1:]:
        body = body.replace(b'"others":[2]', b'"others":[%d]' % tables[1].id)
    if op == Op.PULL and tables and body[8:16] == _ONE:
        body = body[:8] + tables[0].id.to_bytes(8, "little") + body[16:]
    if op == Op.DROP and tables:
        body = body.replace(b'"table":1,', b'"table":%d,' % tables[0].id)
    if op == Op.EXCHANGE and request < 128:
        body = pieces.with_whole_rows(body)
    return frame(op, body, request, table, transfer << 16 | position, status)


def run(data, folder):
    with serving(folder) as server:
        peers = {}
        for flags, *fields in pieces.heads("7B", pieces.split(data)):
            if (peer := peers.get(flags & CONNECTION)) is None or peer.ended:
                peer = peers[flags & CONNECTION] = Peer(server)
            sent = fields[-1] if flags & RAW else _frame(server.catalog.tables, *fields)
            middle = len(sent) // 2
            for part in [sent[:middle], sent[middle:]] if flags & IN_HALVES else [sent]:
                if not peer.ended:
                    peer.send(part)
            if flags & HANG_UP:
                peer.hang_up()
            if flags & COMPACT and not server.catalog.loads:
                server.compact()
            if not flags & WORKERS_WAIT:
                server.finish_work()
        for peer in peers.values():
            peer.hang_up()
        server.finish_work()
        server.crash()
        server.finish_work()
        return not server.refusals


SETTINGS = [
    TableSettings(2, sw.SGD(0.5), sw.Constant(1)),
    TableSettings(2, sw.Adam(), sw.Uniform(-1, 1), admission=sw.MinCount(2), evict_after=2),
    TableSettings(2, sw.GroupAdagrad(0.1, l21=0.1), admission=sw.Probability(0.5)),
    TableSettings(2, sw.RowwiseAdagrad(0.1), sw.Zeros(), shape=(3,)),
]
_KEYS = np.array([3, 1, 3, 2**64 - 1], np.uint64)
_ROWS = np.arange(8, dtype=np.float32)


def _piece(op, body=b"", table=1, seat=0, transfer=0, flags=0, status=0):
    return [flags, op, status, None, table, transfer, seat], body


def _seat(rank, op, body):
    return _piece(op, body, seat=rank + 1, flags=rank)


def _payload(step, rank=0, world=1, kind=Kind.SUBMIT, **fields):
    header = Header(session=1, step=step, rank=rank, world=world, dim=2, kind=kind, **fields)
    return pack(header, _KEYS, _ROWS) if kind == Kind.SUBMIT else pack(header)


def _session(mode, staleness=None):
    terms = {"world": 2, "reduce": "sum", "mode": mode, "job": "j", "staleness": staleness}
    for rank in range(2):
        opening = pieces.json(terms=terms, rank=rank, client=5 + rank, step=None)
        yield _seat(rank, Op.OPEN, opening)
    for step in range(2):
        for rank in range(2):
            yield _seat(rank, Op.PULL_SESSION, _payload(step, rank, 2, Kind.QUERY) + _directory(0))
            header = pack(Header(session=1, step=step, rank=rank, world=2, dim=2))
            yield _seat(rank, Op.STEP, header + _directory(0) + _ROWS.tobytes())
    yield _piece(Op.STATUS, pieces.json(ranks=True))
    yield _seat(0, Op.STEP, _payload(2, 0, 2, Kind.CLOSE))
    yield _seat(1, Op.LEAVE, pieces.json(rank=1))
    yield _piece(Op.ABORT, pieces.json(session=1, reason="why", rank=None))


def _directory(*tables):
    sections = [struct.pack("<QIf", table, len(_KEYS), 0.5) for table in tables]
    return b"".join([len(tables).to_bytes(8, "little"), *sections, _KEYS.tobytes() * len(tables)])


def _model_session(settings, place, flags):
    """On a server that has another shard beside it, and so can undo a step."""
    yield _piece(Op.TABLE, pieces.json(name="u", settings=settings, **place), table=0)
    yield _seat(0, Op.OPEN, pieces.json(terms={"world": 1}, rank=0, client=5, others=[2]))
    for step, tables in enumerate([(0, 1), (1,), (0, 1)]):
        query = _payload(step, kind=Kind.QUERY)
        yield _seat(0, Op.PULL_SESSION, query + _directory(*tables))
        header = pack(Header(session=1, step=step, dim=2))
        yield _seat(0, Op.STEP, header + _directory(*tables) + _ROWS.tobytes() * len(tables))
    yield _seat(0, Op.CONFIRM, pieces.json(rank=0, step=2))
    yield _piece(Op.PULL, _directory(1), table=0, flags=flags)
    for epoch, goal in enumerate([{"keep": 2}, {"keep": 2, "applied": 3, "level": 4}], 1):
        yield _piece(Op.FREEZE, pieces.json(tables=["t"], epoch=epoch))
        targets = [{"name": name, **goal} for name in "tu"]
        yield _piece(Op.SETTLE, pieces.json(epoch=epoch, targets=targets, resend=True), table=0)


def _contents(flags):
    yield _piece(Op.ASSIGN, pieces.json(replace=True) + b"\n" + _KEYS.tobytes() + _ROWS.tobytes())
    yield _piece(Op.NOTE, pieces.json(text="a run"))
    yield _piece(Op.STATUS, pieces.json(usage=True))
    yield _piece(Op.SAVE, pieces.json(shard=0, shards=1, group=""), transfer=9)
    yield _piece(Op.DIGEST, table=0, transfer=9, flags=WORKERS_WAIT)
    yield _piece(Op.DELETE, _KEYS[:1].tobytes())
    yield _piece(Op.PULL, _directory(1), table=0, flags=flags)
    yield _piece(Op.PULL, _directory(1), table=0, flags=IN_HALVES, status=1)
    yield _piece(0, frame(Op.TABLE, pieces.json(name="t"), 99, 0, 0), flags=RAW)
    yield _piece(Op.STATS, table=0)
    if flags & HANG_UP:
        yield _piece(Op.DROP, pieces.json(table=1, check=False), table=0)
        yield _piece(Op.TABLE, pieces.json(name="u", settings={"dim": 1}), table=0)


def _raw_session():
    yield _piece(Op.EXCHANGE, _payload(0))
    for chunk in range(2):
        yield _piece(Op.EXCHANGE, _payload(1, chunk=chunk, chunks=2))
    yield _piece(Op.EXCHANGE, _payload(1, kind=Kind.CLOSE))


def _transfer(number, *requests):
    return [_piece(op, body, table=0, transfer=number) for op, body in requests]


def part_of(settings):
    store = NativeStorage(None).open("t", settings)
    with contextlib.closing(store):
        store.assign(_KEYS, _ROWS.reshape(4, 2), True)
        return parts_of(store)[0].data


def conversations(settings):
    place = {"shard": 0, "shards": 1, "group": ""}
    save = Op.SAVE, pieces.json(**place)
    load = Op.LOAD, pieces.json(**place, tables=[{"name": "t", "settings": settings, "clock": 0}])
    share, end = (
        pieces.json(name="c", id="0" * 16, clocks=[0], skipped=[0]),
        (Op.END, b'{"published":true}'),
    )
    progress, swap = (Op.PROGRESS, b""), (Op.SWAP, b"")
    for conversation in (
        _session("sync"),
        _session("async", 1),
        _session("geo"),
        [*_raw_session(), *_contents(COMPACT)],
        _contents(HANG_UP),
        _transfer(1, load, (Op.PUT_PART, part_of(settings)), swap, end)
        + _transfer(2, save, (Op.COMPARE, _KEYS.tobytes()), (Op.NEXT_PART, b"{}"), end)
        + list(_raw_session()),
        [
            *_transfer(1, save, (Op.NEXT_PART, b"{}"), (Op.DIGEST, b""), end),
            *_transfer(
                2, (Op.FOLLOW, pieces.json(tables=[], wait_seconds=0)), (Op.NEXT_PART, b"{}")
            ),
            *_transfer(3, load, (Op.DISCARD, b""), swap, end),
        ],
        _transfer(1, save, (Op.WRITE_SHARE, share), progress, (Op.PUBLISH, b""), end)
        + _transfer(2, (Op.FIND_SHARE, share), load, (Op.READ_SHARE, share), progress, swap, end),
    ):
        yield _joined(settings, place, conversation)
    for flags in (COMPACT, 0):
        place = place | {"shards": 2}
        yield _joined(settings, place, _model_session(settings, place, flags))


def _joined(settings, place, conversation):
    create = _piece(Op.TABLE, pieces.json(name="t", settings=settings, **place), table=0)
    return pieces.join(
        bytes([*head[:3], request, *head[4:]]) + body
        for request, (head, body) in enumerate([create, *conversation], 1)
    )


def seeds(folder):
    for settings in SETTINGS:
        yield from conversations(settings)
