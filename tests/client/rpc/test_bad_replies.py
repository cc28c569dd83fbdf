"""A client of a real server, some of whose replies are changed on their way."""

import contextlib
import json
import resource
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.client.rpc import _dialler
from stepwire.wire._codes import Op
from tests.fuzz.script import KEEP_SILENT, Recorder


class Meddler(Recorder):
    def __init__(self, server, op, change, lacking):
        super().__init__([server])
        self.idle, self._op, self._change, self._lacking = KEEP_SILENT, op, change, lacking

    def answer(self, connection, request):
        for *head, lacking, body in super().answer(connection, request):
            if request.op == self._op:
                lacking, body = self._lacking, self._change(body)
            yield *head, lacking, body


@pytest.fixture
def meddled(monkeypatch):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(sw.Server("tcp://127.0.0.1:0", handlers={"echo": bytes}))
        with sw.connect(server.urls) as client:
            client.table("t", 2).assign([1], [[1, 2]])

        def connect(op, change, lacking=0, timeout=30):
            meddler = stack.enter_context(contextlib.closing(Meddler(server, op, change, lacking)))
            monkeypatch.setattr(_dialler, "find_endpoint", meddler.find_endpoint)
            return stack.enter_context(sw.connect(meddler.urls, timeout))

        yield connect


def with_fields(**fields):
    return lambda body: json.dumps(json.loads(body) | fields).encode()


def with_tables(change):
    return lambda body: with_fields(tables=change(json.loads(body)["tables"]))(body)


USES = {
    Op.TABLE: lambda client, _: client.table("t"),
    Op.OPEN: lambda client, _: client.table("t").session(),
    Op.STATUS: lambda client, _: len(client.table("t")),
    Op.NEXT_PART: lambda client, _: list(client.table("t").batches()),
    Op.SAVE: lambda client, path: client.save(path),
    Op.STATS: lambda client, _: client.stats(),
}


@pytest.mark.parametrize(
    ("op", "change", "fault"),
    [
        (Op.TABLE, lambda _: b"<html>", "not a valid TableReply"),
        (Op.TABLE, with_fields(table=2**64), "table"),
        (Op.TABLE, with_fields(settings={"dim": 2, "optimizer": {"type": "Lion"}}), "Lion"),
        (Op.TABLE, with_fields(settings={"dim": 2, "shape": [1] * 65}), "64 axes"),
        (Op.TABLE, with_fields(settings={"dim": 2, "shape": [2**62, 2**62]}), "pieces"),
        (Op.OPEN, with_fields(session=0), "session"),
        (Op.OPEN, with_fields(generation=2**63 - 1), "generation"),
        (Op.OPEN, with_fields(steps=-1), "steps"),
        (Op.STATUS, with_fields(rows=-1), "rows"),
        (Op.STATUS, with_fields(rows=2**63), "rows"),
        (Op.NEXT_PART, lambda body: body + b"\0", "part"),
        (Op.SAVE, with_tables(lambda tables: tables * 2), "once each"),
        (Op.SAVE, with_tables(lambda tables: [tables[0] | {"settings": {}}]), "dim"),
        (Op.STATS, with_fields(latency_bounds=[]), "latency"),
    ],
)
def test_a_reply_that_makes_no_sense_is_a_bad_frame(meddled, tmp_path, op, change, fault):
    with pytest.raises(sw.StepwireError, match=rf"from shard 0 \(tcp://0\) \(.*{fault}") as refusal:
        USES[op](meddled(op, change), tmp_path / "saved")
    assert refusal.value.code == "bad_frame"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("op", "change", "fault"),
    [
        (Op.HELLO, lambda body: body[:-1], "challenge has 43 bytes"),
        (Op.PROOF, lambda body: body + b"\0", "welcome has 57 bytes"),
        (Op.PROOF, lambda body: body[:16] + bytes(4) + body[20:], "`chunk_bytes` is 0"),
        (
            Op.PROOF,
            lambda body: body[:20] + (1).to_bytes(4, "little") + body[24:],
            "`frame_bytes` is 1,",
        ),
    ],
)
def test_a_server_whose_hello_makes_no_sense_is_refused(meddled, op, change, fault):
    with pytest.raises(sw.StepwireError, match=fault) as refusal:
        meddled(op, change)
    assert refusal.value.code == "bad_frame"


def mapped_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def test_the_length_of_a_reply_is_not_taken_on_trust(meddled):
    client = meddled(Op.CALL, bytes, lacking=2**32, timeout=0.5)
    before = mapped_bytes()
    # The traceback keeps the call, and so its room for the reply.
    with pytest.raises(sw.StepTimeout) as _kept:
        client.call("echo", b"short")
    assert mapped_bytes() - before < 1 << 30


def test_the_shape_of_a_dense_parameter_is_not_taken_on_trust(meddled):
    change = with_fields(settings={"dim": 2, "shape": [2**32]})
    client = meddled(Op.TABLE, change, timeout=0.5)
    before = mapped_bytes()
    with pytest.raises(sw.StepTimeout, match="1 of its 2,147,483,648 pieces") as _kept:
        client.dense("t")
    assert mapped_bytes() - before < 1 << 30


@pytest.mark.parametrize("size", [16 << 20, (32 << 20) + 1])
def test_a_long_reply_arrives_whole_as_its_room_grows(size):
    body = np.random.default_rng(0).bytes(size)
    with (
        sw.Server("tcp://127.0.0.1:0", handlers={"echo": bytes}) as server,
        sw.connect(server.urls) as client,
    ):
        assert client.call("echo", body) == body
