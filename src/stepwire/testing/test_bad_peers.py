"""A peer that breaks the rules gets an error or loses its connection, and nothing else happens."""

import contextlib
import json
import struct
from collections.abc import Iterator

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._peers import FRAME, RawPeer, directory, frame, hello_body, pull_frame
from stepwire.testing._reference import make_table, train
from stepwire.testing._settings import BRIEF, sized
from stepwire.testing._sites import Site
from stepwire.testing._waits import raises
from stepwire.wire import Header, Kind, pack
from stepwire.wire._codes import Code, Op


@pytest.fixture
def limit() -> str:
    """One more of the server's limits. The tests that wait for one to be passed shorten it."""
    return "hello_seconds=60"


@pytest.fixture
def table(remote: Site, limit: str) -> Iterator[sw.Table]:
    """A trained table. After the test it is unchanged, and can be trained further."""
    limits = [limit, "backlog_bytes=1000000", "held_bytes=1000000"]
    remote.serve(*[f"--limit={each}" for each in limits])
    trained = make_table(remote.client)
    train(remote.client, 0, 1, 2)
    digest = trained.digest()
    yield trained
    assert trained.digest() == digest
    trained.abort()
    train(remote.client, 0, 1, trained.step + 1)
    assert trained.digest() != digest


@pytest.fixture
def peer(remote: Site, table: sw.Table) -> Iterator[RawPeer]:
    with contextlib.closing(RawPeer(remote.url)) as connected:
        connected.table = table._remote.ids[0]
        yield connected


@pytest.mark.parametrize("limit", [f"hello_seconds={BRIEF}"])
def test_strangers_are_dropped(remote: Site, table: sw.Table) -> None:
    openings = [
        b"",
        b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n",
        frame(Op.HELLO, b"[" * 2000),
        frame(Op.HELLO, hello_body())[:-3],
        pull_frame(table._remote.ids[0], bytes(8)),
        FRAME.pack(2**32 - 1, Op.HELLO, 0, 0, 0, 0),
    ]
    strangers = []
    for opening in openings:
        strangers.append(remote.enter_context(contextlib.closing(RawPeer(remote.url, False))))
        if opening:
            strangers[-1].write(opening)
    for stranger in strangers:
        stranger.wait_for_the_end()
    with contextlib.closing(RawPeer(remote.url, hello=False)) as newer:
        assert newer.ask(Op.HELLO, hello_body(version=99))[0] == Code.UNSUPPORTED


def test_each_bad_request_has_its_code(peer: RawPeer) -> None:
    header = pack(Header(session=5, dim=5, kind=Kind.QUERY))
    open_with = {"terms": {"world": 2}, "rank": 0, "client": 1, "others": []}
    for op, body, fields, code in [
        (999, b"", {}, Code.UNSUPPORTED),
        (Op.HELLO, hello_body(), {}, Code.UNSUPPORTED),
        (Op.PULL, bytes(7), {}, Code.TRUNCATED),
        (Op.PULL, directory(peer.table, bytes(7)), {}, Code.BAD_SIZE),
        (Op.PULL, directory(12345, bytes(8)), {}, Code.STATE_LOST),
        (Op.PULL, directory(peer.table, bytes(2_000_000)), {}, Code.LIMIT_EXCEEDED),
        (Op.PULL_SESSION, bytes(8), {}, Code.TRUNCATED),
        (Op.PULL_SESSION, header + directory(0, bytes(8)), {}, Code.UNKNOWN_SESSION),
        (Op.STEP, bytes(56), {}, Code.BAD_HEADER),
        (Op.STEP, header + b"x", {}, Code.BAD_SIZE),
        (Op.STEP, header, {"tag": 1}, Code.UNKNOWN_SESSION),
        (Op.STEP, header, {"table": 12345}, Code.STATE_LOST),
        (Op.EXCHANGE, b"", {}, Code.TRUNCATED),
        (Op.EXCHANGE, pack(Header(session=5, dim=4), [1], [[1.0] * 4]), {}, Code.CONFIG_MISMATCH),
        (Op.EXCHANGE, pack(Header(session=5, dim=5), [1], [[np.nan] * 5]), {}, Code.NOT_FINITE),
        (Op.TABLE, b"\xff", {}, Code.BAD_REQUEST),
        (Op.TABLE, b'{"x":' + b"[" * 100_000, {}, Code.BAD_REQUEST),
        (Op.TABLE, {"name": ""}, {}, Code.BAD_REQUEST),
        (Op.TABLE, {"name": "nowhere"}, {}, Code.UNKNOWN_TABLE),
        (Op.TABLE, {"name": "new", "settings": {"dim": 0}}, {}, Code.BAD_REQUEST),
        (Op.TABLE, {"name": "new", "settings": {"dim": 1, "colour": 1}}, {}, Code.BAD_REQUEST),
        (Op.OPEN, open_with, {}, Code.BAD_REQUEST),
        (Op.OPEN, open_with | {"rank": 2}, {"tag": 1}, Code.BAD_REQUEST),
        (Op.OPEN, open_with | {"terms": {"world": 2**40}}, {"tag": 1}, Code.BAD_REQUEST),
        (Op.OPEN, open_with | {"step": 9}, {"tag": 1}, Code.STEP_MISMATCH),
        (Op.STATUS, {}, {"table": 0}, Code.BAD_REQUEST),
    ]:
        status, message = peer.ask(op, body, **{"table": peer.table} | fields)
        assert (status, len(message) > 10) == (code, True), (op, message)


def test_random_frames_are_all_answered(peer: RawPeer) -> None:
    rng = np.random.default_rng(0)
    ops = [Op.EXCHANGE, Op.STEP, Op.PULL_SESSION, Op.TABLE, Op.OPEN, Op.ABORT, 77]
    for _ in range(sized(1000, 100)):
        op = int(rng.choice(ops))
        assert peer.ask(op, rng.bytes(int(rng.integers(200))), table=peer.table, tag=1)[0] != 0


def test_a_refused_step_gets_one_reply_and_fails_the_session(peer: RawPeer) -> None:
    opening = {"terms": {"world": 1}, "rank": 0, "client": 1, "others": []}
    opened = json.loads(peer.ask(Op.OPEN, opening, table=peer.table, tag=9)[1])
    for chunk, value in enumerate([1.0, np.inf, 1.0]):
        header = Header(session=opened["session"], step=2, dim=5, chunk=chunk, chunks=3)
        rows = directory(0, struct.pack("<Q", 42), 0.1) + struct.pack("<5f", *[value] * 5)
        peer.write(frame(Op.STEP, pack(header) + rows, 50, peer.table, 9))
    request, status, message = peer.reply()
    assert (request, status, b"key 42" in message) == (50, Code.NOT_FINITE, True)
    query = pack(Header(session=opened["session"], dim=5, kind=Kind.QUERY))
    assert peer.ask(Op.STEP, query, table=peer.table, tag=9)[0] == Code.SESSION_FAILED


def test_a_frame_past_the_limit_is_refused_before_its_body(peer: RawPeer) -> None:
    peer.write(FRAME.pack(2**32 - 1, Op.PULL, 0, 3, peer.table, 0))
    assert peer.reply()[:2] == (3, Code.LIMIT_EXCEEDED)
    peer.wait_for_the_end()


@pytest.mark.parametrize("limit", ["stall_seconds=1"])
def test_a_peer_that_stops_in_mid_frame_is_dropped_but_an_idle_one_is_not(
    remote: Site, peer: RawPeer
) -> None:
    with contextlib.closing(RawPeer(remote.url)) as idle:
        peer.write(pull_frame(peer.table, bytes(800))[:100])
        peer.wait_for_the_end()
        assert idle.ask(Op.PULL, directory(peer.table, bytes(8)))[0] == 0


def test_a_peer_that_stops_reading_delays_no_step(remote: Site, peer: RawPeer) -> None:
    wide = remote.client.table("wide", 1024, initializer=sw.Zeros())
    peer.write(pull_frame(wide._remote.ids[0], bytes(8 * 50_000), 7))
    assert peer.reply()[:2] == (7, 0)
    with wide.session() as session:
        session.commit([0], np.ones((1, 1024)))
    while (reply := peer.reply())[1] == 0:
        assert not any(reply[2])  # No row is from after the step.
    assert reply[:2] == (7, Code.LIMIT_EXCEEDED)


def test_a_step_past_the_limit_is_refused_whole(table: sw.Table) -> None:
    rows = sized(500_000, 100_000)
    with raises("limit_exceeded", "1,000,000 bytes"), table.session() as session:
        session.commit(np.arange(rows), np.ones((rows, 5)))


def test_raw_payloads_train_a_table(site: Site) -> None:
    table = make_table(site.client, dim=2, initializer=sw.Zeros())
    first, second = (
        pack(Header(session=3, rank=rank, world=2, dim=2, learning_rate=0.5), [8], [[1.0, 2.0]])
        for rank in range(2)
    )
    answers = [site.client.exchange("items", payload) for payload in (first, first, second, second)]
    assert answers == [-1, -1, 0, 0]
    assert table.pull([8]).tobytes() == struct.pack("<2f", -1, -2)
    with raises("config_mismatch", "raw session 3"):
        table.session()
    with raises("truncated"):
        site.client.exchange("items", first[:55])
    with raises("unknown_table"):
        site.client.exchange("users", first)
