"""Calls of the C interface. A piece is a byte that chooses the call, and that call's input.

No status may be `internal`, a refusal must change nothing, and rows must stay finite.
"""

import contextlib
import ctypes
import socket
from ctypes import byref, c_int64, c_uint64
from functools import partial

import numpy as np

from stepwire import StepwireError
from stepwire.testing._peers import MESSAGES as MESSAGE_SERVICE
from stepwire.testing._peers import hello_body, proof_body
from stepwire.transports._links import BuiltInEndpoint
from stepwire.wire import Header, Kind, pack
from tests.fuzz import pieces
from tests.library import c
from tests.simulation.wire import frame

OPTIONS, APPLY, ASSIGN, DELETE, EXCHANGE, FAIL, URL, MESSAGES = range(8)
_DIM_MAX, _MESSAGE_OP = 64, 258
_HELLO = frame(1, hello_body(MESSAGE_SERVICE), 0, 0, 0) + frame(2, proof_body(0), 0, 0, 0)


class _Host(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.coordinator = c.result(
            c.coordinator_create, byref(c.options("coordinator", held_bytes=1 << 16))
        )
        self.callback(c.coordinator_destroy, self.coordinator)
        self.create(_default_options())

    def create(self, data):
        options = c.options("table")
        ctypes.memmove(
            ctypes.addressof(options) + 8, data, min(len(data), ctypes.sizeof(options) - 8)
        )
        options.dim, options.max_memory = options.dim % _DIM_MAX, 1 << 21
        self.table = c.result(c.table_create, b"fuzz", byref(options))
        self.callback(c.table_destroy, self.table)
        self.dim = options.dim

    def change(self, call, data):
        count = len(data) // (8 + 4 * self.dim)
        keys = np.frombuffer(data, np.uint64, count).copy()
        floats = np.frombuffer(data, np.float32, count * self.dim, keys.nbytes).copy()
        before = c.digest(self.table)
        try:
            if call == DELETE:
                c.table_delete(self.table, keys, count)
            else:
                (c.table_apply if call == APPLY else c.table_assign)(
                    self.table, keys, count, floats, 1
                )
        except StepwireError:
            assert c.digest(self.table) == before, "a refusal changed the table"
            raise
        c.table_pull(self.table, keys, count, True, floats)
        assert np.isfinite(floats).all()
        assert c.result(c.table_rows, self.table, kind=c_uint64) < 10_000

    def exchange(self, data):
        payload = pieces.with_whole_rows(data)
        committed = c.exchange(self.coordinator, b"fuzz", payload)
        session = int.from_bytes(payload[:8], "little")
        asked = self.coordinator, b"fuzz", session, committed, 0
        assert c.result(c.coordinator_wait, *asked, kind=c_int64) == committed


def _check_url(data):
    """Only the parser sees it, since a URL that was dialled could lead anywhere."""
    try:
        BuiltInEndpoint(data.decode(errors="surrogateescape"))
    except ValueError as refusal:
        raise StepwireError("bad_argument", str(refusal)) from None


def _receive_all(data):
    with contextlib.ExitStack() as stack:
        listener = c.result(
            c.listen, b"tcp://127.0.0.1:0", byref(c.options("listen", message_bytes=65536))
        )
        stack.callback(c.listener_close, listener)
        port = int(c.listener_url(listener).rpartition(b":")[2])
        peer = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        # With a reset for its end, no port is left waiting after each of a million runs.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, np.array([1, 0], np.int32).tobytes())
        peer.sendall(_HELLO + data)
        connection = c.result(c.accept, listener, 30)
        stack.callback(c.connection_close, connection, 0)
        stack.callback(peer.close)
        while data:
            length = int.from_bytes(data[:4], "little")
            assert c.receive(connection, 0) == data[32 : 32 + length]
            data = data[32 + length :]


def run(data, folder):
    accepted = True
    with _Host() as host:
        calls = {
            OPTIONS: host.create,
            **{call: partial(host.change, call) for call in (APPLY, ASSIGN, DELETE)},
            EXCHANGE: host.exchange,
            FAIL: partial(c.coordinator_fail, host.coordinator, b"fuzz", 1),
            URL: _check_url,
            MESSAGES: _receive_all,
        }
        for call, rest in pieces.heads("B", pieces.split(data)[:16]):
            try:
                calls[call % len(calls)](rest)
            except StepwireError as refusal:
                assert refusal.code != "internal", refusal  # noqa: PT017
                accepted = False
    return accepted


def _default_options(optimizer=0):
    c.table_defaults(2, optimizer, byref(options := c.options("table")))
    return bytes(options)[8:]


def seeds(folder):
    rows = np.array([1, 2, 1], np.uint64).tobytes() + np.arange(6, dtype=np.float32).tobytes()
    for optimizer in range(6):
        changes = [bytes([call]) + rows for call in (APPLY, ASSIGN, APPLY, DELETE)]
        yield pieces.join([bytes([OPTIONS]) + _default_options(optimizer), *changes])
    payloads = [pack(Header(session=1, dim=1, rank=rank, world=2), [7], [[1]]) for rank in range(2)]
    payloads.append(pack(Header(session=1, dim=1, world=2, kind=Kind.CLOSE)))
    yield pieces.join([*(bytes([EXCHANGE]) + each for each in payloads), bytes([FAIL]) + b"why"])
    for url in ("shm://a?ring_bytes=65536", "tcp://[::1]:80/", "rdma://a.b:1?device=m%6cx&port=2"):
        yield bytes([URL]) + url.encode()
    yield bytes([MESSAGES]) + b"".join(frame(_MESSAGE_OP, bytes(n), 0, 0, 0) for n in (0, 9, 5000))
