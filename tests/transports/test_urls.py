import socket

import pytest

import stepwire as sw
from tests.support.sites import fresh_url, raises, unavailable


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("localhost:7000", "shm://NAME"),
        ("http://localhost:7000", "tcp://HOST:PORT"),
        ("tcp://localhost", "tcp://HOST:PORT"),
        ("tcp://localhost:70000", "up to 65535"),
        ("tcp://::1:7000", "brackets"),
        ("tcp://[::1:7000", "brackets"),
        ("tcp://localhost:7000/path", "tcp://HOST:PORT"),
        ("tcp://localhost:7000?x=1", "unknown option 'x'"),
        ("tcp://localhost:0", "server.urls"),
        ("shm://", "shm://NAME"),
        ("shm://a b", "letters"),
        ("shm://" + "a" * 81, "up to 80"),
        ("shm://a?ring_bytes=1000", "power of two"),
        ("local://name", "shm://name"),
        ([], "at least one"),
        (None, "STEPWIRE_SERVERS"),
    ],
)
def test_a_mistyped_url_says_what_was_expected(url, says):
    with pytest.raises(ValueError, match=says):
        sw.connect(url)


def test_urls_from_the_environment_may_have_spaces_and_a_last_comma(monkeypatch):
    with sw.Server(fresh_url("shm")) as first, sw.Server(fresh_url("tcp")) as second:
        monkeypatch.setenv("STEPWIRE_SERVERS", f" {first.urls[0]} , {second.urls[0]},\n")
        with sw.connect() as client:
            assert repr(client) == f"<Client of {first.urls + second.urls}>"


def test_ipv6():
    if not socket.has_dualstack_ipv6():
        unavailable("needs IPv6 on the loopback interface")
    with sw.Server("tcp://[::1]:0") as server, sw.connect(server.urls) as client:
        assert server.urls[0].startswith("tcp://[::1]:")
        assert client.table("t", 1).step == 0


def test_a_listener_that_others_can_reach_needs_a_token():
    with pytest.raises(ValueError, match="needs a token"):
        sw.Server("tcp://0.0.0.0:0")
    for safety in ({"token": "secret"}, {"insecure": True}):
        with sw.Server("tcp://0.0.0.0:0", advertise="127.0.0.1", **safety) as server:
            assert server.urls[0].startswith("tcp://127.0.0.1:")
            sw.connect(server.urls, token=safety.get("token")).close()


def test_something_else_on_the_port():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with raises("unreachable", "did not answer the hello"):
            sw.connect(url, timeout=0.1)
