import contextlib
import threading

import pytest

import stepwire as sw
from stepwire.testing._peers import Relay
from tests.support.sites import PATIENCE, fresh_url, in_thread, raises


@pytest.fixture(params=["shm", "tcp"])
def serve(request):
    with contextlib.ExitStack() as stack:
        yield lambda **handlers: stack.enter_context(
            sw.Server(fresh_url(request.param), handlers=handlers)
        ).urls[0]


def test_bytes_go_to_the_chosen_shard_and_back(serve):
    urls = [serve(tag=lambda body, n=n: b"%d" % n + body, nothing=lambda _: None) for n in range(2)]
    large = b"\n\0\xff" * 3_000_000
    with sw.connect(urls) as client:
        assert client.call("tag", large) == b"0" + large
        assert client.call("tag", bytearray(b"x"), shard=1) == b"1x"
        assert client.call("nothing") == b""
        with pytest.raises(ValueError, match="shard"):
            client.call("tag", shard=2)
        with pytest.raises(TypeError, match="bytes"):
            client.call("tag", "text")


def test_failures_name_the_handler_and_leave_the_server_up(serve):
    with sw.connect(serve(divide=lambda _: 1 / 0, number=lambda _: 5, echo=bytes)) as client:
        with raises("handler_failed", "'divide' failed: ZeroDivisionError"):
            client.call("divide")
        with raises("handler_failed", "bytes-like"):
            client.call("number")
        with raises("unsupported", r"no handler 'eco'; it has \['divide', 'echo', 'number'\]"):
            client.call("eco")
        assert client.call("echo", b"still here") == b"still here"
    with pytest.raises(TypeError, match="functions"):
        serve(echo=b"")


def test_a_slow_handler_holds_up_nothing(serve):
    entered, release = threading.Event(), threading.Event()

    def slow(_):
        entered.set()
        return b"%r" % release.wait(PATIENCE)

    with sw.connect(serve(slow=slow, echo=bytes)) as client:
        call = in_thread(client.call, "slow")
        assert entered.wait(PATIENCE)
        assert client.table("items", 1).session().commit([1], [[1.0]]) == 0
        assert client.call("echo", b"x") == b"x"
        release.set()
        assert call.result() == b"True"


def test_a_call_whose_connection_is_cut_runs_once(serve):
    runs = []
    url = serve(count=lambda body: runs.append(body) or b"%4d" % len(runs))
    cuts = [("up", count) for count in range(1, 50, 4)] + [("down", count) for count in range(36)]
    with contextlib.closing(Relay(url)) as relay, sw.connect(relay.url) as client:
        for number, cut in enumerate(cuts, start=1):
            relay.cut_after(*cut)
            assert int(client.call("count")) == number
        assert relay.cuts == len(runs) == len(cuts)
