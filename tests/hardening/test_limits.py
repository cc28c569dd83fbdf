"""Each limit is refused by name, by a server that has little memory and time to spare."""

import contextlib
import ctypes
import dataclasses
import gc
import json
import mmap
import threading

import numpy as np
import pytest

import stepwire as sw
from stepwire.server.net._request import Request
from stepwire.testing._peers import FRAME, RawPeer, Relay, frame, hello_body, pull_frame
from stepwire.testing._reference import make_table
from stepwire.wire import Header, pack
from stepwire.wire._codes import Code, Op
from tests.hardening.usage import cap
from tests.support.sites import PATIENCE, Site, in_thread, processes, raises, until

M_MMAP_THRESHOLD, M_ARENA_MAX = -3, -8
TRIALS = {}


def trial(**limits):
    """Registers a function that passes the first of these limits."""

    def register(function):
        TRIALS[function.__name__] = function, limits
        return function

    return register


def serve(pipe, limits, folder):
    """In a process of its own, with a handler that returns when the test lets it."""
    # Or the cap would also count the addresses that malloc keeps for later.
    for option, value in [(M_ARENA_MAX, 1), (M_MMAP_THRESHOLD, 128 << 10)]:
        ctypes.CDLL(None).mallopt(option, value)
    released = threading.Event()
    handlers = {"wait": lambda _: released.wait() and None, "fill": lambda size: bytes(int(size))}
    with sw.Server(
        "tcp://127.0.0.1:0", limits=sw.Limits(**limits), handlers=handlers, data_dir=folder
    ) as server:
        pipe.send(server.urls[0])
        pipe.recv()
        released.set()
        server.wait()


class Capped(contextlib.ExitStack):
    def start(self, limits, folder):
        self.pipe, theirs = processes.Pipe()
        self.enter_context(self.pipe)
        self.folder = folder
        server = processes.Process(target=serve, args=(theirs, limits, folder))
        with theirs:
            server.start()
        self.callback(server.join)
        self.callback(server.kill)
        self.url = self.pipe.recv()
        self.client = self.connect()
        self.table = make_table(self.client)
        self.table_id = self.table._remote.ids[0]
        cap(server.pid, 256 << 20)

    def connect(self):
        return self.enter_context(sw.connect(self.url, PATIENCE))

    def peer(self, hello=True):
        return self.enter_context(contextlib.closing(RawPeer(self.url, hello)))


def assert_refused(peer, says, code=Code.LIMIT_EXCEEDED):
    _, status, message = peer.reply()
    assert (status, says in message.decode()) == (code, True), message


@trial(chunk_bytes=128)
def a_row_wider_than_a_chunk(server):
    wide = server.client.table("wide", 17)
    with wide.session() as session, raises("limit_exceeded", "chunk_bytes is 128"):
        session.commit([1], np.ones((1, 17)))


@trial(chunk_bytes=128)
def more_chunks_than_a_payload_can_number(server):
    rows = 2 * 2**20 + 1
    with server.table.session() as session, raises("limit_exceeded", "1,048,576.*chunk_bytes"):
        session.commit(np.arange(rows), np.zeros((rows, 5), np.float32))


@trial(frame_bytes=sw.Limits().frame_bytes)
def a_frame_of_4_gib(server):
    peer = server.peer()
    peer.write(FRAME.pack(2**32 - 1, Op.PULL, 0, 1, server.table_id, 0))
    assert_refused(peer, "frame_bytes is 268,435,456")


@trial(frame_bytes=1 << 16, chunk_bytes=1 << 16)
def a_pull_an_argument_and_a_result(server):
    assert len(server.table.pull(np.arange(8182))) == 8182
    with raises("limit_exceeded", "takes 8,182.*frame_bytes"):
        server.table.pull(np.arange(8183))
    with raises("limit_exceeded", "takes 8,182.*frame_bytes"):  # Before 2.6 TB for its rows.
        server.client.table("wide", 65_536).pull(np.zeros(10**7, np.int64))
    with raises("limit_exceeded", "frame_bytes is 65,536"):
        server.client.call("fill", bytes(1 << 16))
    with raises("limit_exceeded", "frame_bytes is 65,536"):
        server.client.call("fill", b"65537")


@trial(frame_bytes=2**32 - 1)
def a_frame_within_the_limit_and_beyond_the_memory(server):
    for op in (Op.PULL, Op.ASSIGN):
        peer = server.peer()
        peer.write(FRAME.pack(1 << 30, op, 0, 1, server.table_id, 0))
        assert_refused(peer, "run out of memory", Code.OUT_OF_MEMORY)


@trial(held_bytes=1 << 20)
def a_step(server):
    with raises("limit_exceeded", "1,048,576 bytes.*held_bytes"), server.table.session() as session:
        session.commit(np.arange(100_000), np.ones((100_000, 5)))


@trial(held_bytes=sw.Limits().held_bytes)
def a_step_within_the_limit_and_beyond_the_memory(server):
    dim, rows = 1024, 100_000
    with raises("out_of_memory"), server.client.table("wide", dim).session() as session:
        session.commit(np.arange(rows), np.zeros((rows, dim), np.float32))


@trial(held_bytes=1 << 20)
def headers_that_promise_the_most_ranks_and_chunks(server):
    for rank in range(200):
        header = Header(session=1, dim=5, rank=rank, world=65_536, chunk=2**20 - 1, chunks=2**20)
        assert server.client.exchange("items", pack(header)) == -1
    server.table.abort()


@trial(backlog_bytes=1 << 20)
def requests_that_wait_for_another_rank(server):
    with contextlib.suppress(ZeroDivisionError), server.table.session(0, 2) as session:
        pending = session.submit([1], np.ones((1, 5)))
        pulls = [session.prefetch(np.arange(50_000)) for _ in range(2)]
        other = server.connect().table("items").session(1, 2)
        assert server.table.step == 0  # Its answer shows that the server has seen those.
        other.commit([1], np.ones((1, 5)))
        assert (pending.wait(), len(pulls[0].wait())) == (0, 50_000)
        with raises("limit_exceeded", "1,048,576 bytes.*backlog_bytes"):
            pulls[1].wait()
        raise ZeroDivisionError


@trial(backlog_bytes=sw.Limits().backlog_bytes)
def a_reply_of_256_gib_that_is_not_read(server):
    wide, peer = server.client.table("wide", 65_536, initializer=sw.Zeros()), server.peer()
    peer.write(pull_frame(wide._remote.ids[0], bytes(8 << 20)))
    assert peer.reply()[1] == 0
    wide.assign([0], np.ones((1, 65_536)))
    while (reply := peer.reply())[1] == 0:
        pass
    assert (reply[1], b"backlog_bytes" in reply[2]) == (Code.LIMIT_EXCEEDED, True)


def begin_save(server, peer, number):
    begin = {"shard": 0, "shards": 1, "group": server.client._cluster.group}
    return peer.ask(Op.SAVE, begin, tag=number << 16)


@trial(transfers=2)
def saves(server):
    peer = server.peer()
    assert [begin_save(server, peer, number)[0] for number in (1, 2)] == [0, 0]
    with raises("limit_exceeded", "2 saves, loads.*limit transfers"):
        server.client.checkpoint("third")
    peer.close()


def call_frames(count, size):
    body = json.dumps({"name": "wait"}).encode() + b"\n" + bytes(size)
    return b"".join(frame(Op.CALL, body, number, tag=number) for number in range(1, count + 1))


@trial(calls=sw.Limits().calls)
def calls(server):
    peer = server.peer()
    peer.write(call_frames(1025, 0))
    assert_refused(peer, "1,024 calls wait for handlers; try again later, or raise the server's")
    server.pipe.send("release")
    assert not any(peer.reply()[1] for _ in range(1024))
    assert server.client.call("wait", b"") == b""


@trial(backlog_bytes=1 << 20)
def the_arguments_of_calls(server):
    peer = server.peer()
    peer.write(call_frames(3, 600_000))
    assert_refused(peer, "backlog_bytes")
    server.pipe.send("release")
    assert not any(peer.reply()[1] for _ in range(2))
    assert server.client.call("wait", bytes(600_000)) == b""


@trial(tables=2)
def tables(server):
    make_table(server.client, name="second")
    with raises("limit_exceeded", "limit tables is 2"):
        make_table(server.client, name="third")
    with sw.connect("local://") as other:
        make_table(other, name="third")
        other.save(server.folder / "saved")
    with raises("limit_exceeded", "limit tables is 2"):
        server.client.load(server.folder / "saved")
    assert make_table(server.client, name="second").step == 0


@contextlib.contextmanager
def rank_0_has_closed(table):
    """Its client's next open waits until rank 1 has too."""
    with table.session(1, 2):
        table.session(0, 2).close()
        yield


@trial(tables=sw.Limits().tables)
def opens_that_wait_for_a_session(server):
    client, table = server.connect(), server.table_id
    body = json.dumps({"terms": {"world": 2}, "rank": 0, "client": client._cluster.id}).encode()
    with rank_0_has_closed(make_table(client)):
        peer = server.peer()
        for number in range(1, 2**17 + 2):
            peer.write(frame(Op.OPEN, body, number, table=table, tag=number))
        assert_refused(peer, "131,072 opens are waiting")
        peer.close()
        until(lambda: open_waits(server.peer(), body, table))


def open_waits(peer, body, table):
    peer.write(frame(Op.OPEN, body, 1000, table=table, tag=1))
    peer.write(frame(Op.LEAVE, {"rank": 0}, 1001, table=table, tag=1))
    return peer.reply()[0] == 1001


def is_admitted(url):
    with contextlib.suppress(sw.StepwireError), sw.connect(url, PATIENCE):
        return True


@trial(connections=3)
def connections(server):
    clients = [server.connect() for _ in range(2)]
    with raises("limit_exceeded", "3 clients, and its limit connections is 3"):
        sw.connect(server.url, timeout=float("inf"))
    clients[0].close()
    until(lambda: is_admitted(server.url))


@trial(hellos=2, hello_seconds=2**62)
def hellos(server):
    oldest, *others = (server.peer(hello=False) for _ in range(3))
    oldest.wait_for_the_end()
    assert all(peer.ask(Op.HELLO, hello_body())[0] == 0 for peer in others)


@trial(hello_seconds=2)
def a_silent_stranger(server):
    server.peer(hello=False).wait_for_the_end()


@trial(stall_seconds=1)
def a_frame_that_stops(server):
    peer = server.peer()
    peer.write(b"x")
    peer.wait_for_the_end()


@trial(log_bytes=1 << 20)
def a_long_log(server):
    for _ in range(200):
        server.table.assign(np.arange(1000), np.ones((1000, 5)))
    until(lambda: not (server.folder / "log-0000000001").exists())


@pytest.mark.parametrize("name", TRIALS)
def test_past_a_limit(name, tmp_path):
    function, limits = TRIALS[name]
    with Capped() as server:
        server.start(limits, tmp_path)
        function(server)
        with server.table.session() as session:
            assert session.commit([1], np.ones((1, 5))) == server.table.step - 1


def test_every_limit_has_a_trial():
    tried = {next(iter(limits)) for _, limits in TRIALS.values()}
    assert tried == {field.name for field in dataclasses.fields(sw.Limits)}


def test_a_rank_that_reconnects_to_a_full_server_keeps_trying():
    with Site("tcp") as site:
        server = site.serve("--limit=connections=1")
        relay = site.enter_context(contextlib.closing(Relay(server.url)))
        session = make_table(site.enter_context(sw.connect(relay.url))).session(timeout=1)
        relay.cut_after("up", 0)
        session._cluster.driver.start(session._membership.query(0))
        rivals = []

        def take_the_place():
            with contextlib.suppress(sw.StepwireError):
                rivals.append(site.connect())
            return rivals

        until(take_the_place)
        with raises("unreachable", "limit connections is 1") as caught:
            session.commit([1], np.ones((1, 5)))
        waiting = in_thread(caught.value.pending.wait, PATIENCE)
        rivals[0].close()
        assert waiting.result() == 0


def test_opens_that_gave_up_waiting_are_forgotten():
    def requests():
        gc.collect()
        return sum(type(each) is Request for each in gc.get_objects())

    with sw.Server("tcp://127.0.0.1:0") as server, sw.connect(server.urls) as client:
        table = make_table(client)
        with rank_0_has_closed(table):
            before = requests()
            for _ in range(5):
                with raises("timeout", "rank 1 to close"):
                    table.session(0, 2, timeout=0.05)
            until(lambda: requests() <= before)


def test_a_full_grpc_listener():
    with (
        sw.Server("grpc://127.0.0.1:0?connections=1") as server,
        sw.connect(server.urls),
        raises("limit_exceeded", r"\?connections=N"),
    ):
        sw.connect(server.urls, timeout=float("inf"))


@pytest.mark.parametrize(
    ("within", "past", "says"),
    [
        (lambda c: c.table("é" * 255, 1), lambda c: c.table("é" * 256, 1), "255 characters"),
        (lambda c: c.table("t", 65_536), lambda c: c.table("u", 65_537), "65,536"),
        (
            lambda c: c.table("t", 1).session(65_535, 65_536, job="j" * 255),
            lambda c: c.table("t").session(0, 65_537),
            "65,536",
        ),
        (lambda _: sw.Limits(tables=65_536), lambda _: sw.Limits(tables=65_537), "65,536"),
        (
            lambda _: sw.Limits(frame_bytes=2**32 - 1),
            lambda _: sw.Limits(frame_bytes=2**32),
            "4,294,967,295",
        ),
    ],
)
def test_what_the_format_fixes(client, within, past, says):
    within(client)
    with pytest.raises(ValueError, match=says):
        past(client)


def test_too_many_keys_for_one_call(client):
    with mmap.mmap(-1, 8 << 32, mmap.MAP_PRIVATE, mmap.PROT_READ) as zeros:
        keys = np.frombuffer(zeros, np.int64)
        try:
            client.table("t", 1).pull(keys)
        except sw.StepwireError as refusal:
            message = str(refusal)
        del keys
    assert message.endswith("fewer than 4,294,967,295 keys [limit_exceeded]")
