"""Without a token, a listener on this machine is for its own user."""

import contextlib
import http.client
import json
import os
import socket
import struct
import subprocess
import sys

import pytest

import stepwire as sw
from stepwire.transports import listen, tcp_peer_user
from tests.support.preloading import FAULTY_NETWORK, preloading, variable
from tests.support.sites import PATIENCE, fresh_url, raises, unavailable
from tests.support.streams import SocketStream
from tests.support.users import STRANGER, making_sockets_as, require_root

# It tries each address as the server's user, which also imports all that it needs, and then as
# the other one.
VISITOR = f"""
import functools, json, os, sys, stepwire as sw
from stepwire.transports import dial
from stepwire.transports.plugins import _endpoint

_endpoint.list_plugins = functools.cache(_endpoint.list_plugins)  # Their folders may be private.
kept = []  # A gRPC connection that nobody has accepted is slow to close.

def visit(how, url, token):
    try:
        kept.append((dial if how == "dial" else sw.connect)(url, {PATIENCE}, token=token))
    except sw.StepwireError as refusal:
        return str(refusal)

visits = json.loads(sys.argv[1])
own = [visit(*each) for each in visits]
os.setuid({STRANGER})
print(json.dumps([own, [visit(*each) for each in visits]]), flush=True)
os._exit(0)
"""


@pytest.fixture
def ipv6():
    if not socket.has_dualstack_ipv6():
        unavailable("needs IPv6 on the loopback interface")


def test_another_user_needs_a_token_or_an_insecure_listener(unix, ipv6):
    require_root()
    likes = [
        f"{scheme}://{host}:0" for scheme in ("tcp", "grpc") for host in ("127.0.0.1", "[::1]")
    ]
    likes += ["tcp://127.0.0.2:0", "unix://test"]
    visits, guarded = [], []
    with contextlib.ExitStack() as stack:
        for options in ({}, {"insecure": True}, {"token": "ours"}):
            server = stack.enter_context(sw.Server(map(fresh_url, likes), **options))
            found = [("connect", url) for url in server.urls]
            for like in ("tcp", "grpc://127.0.0.1:0", "unix://test"):
                found.append(("dial", stack.enter_context(listen(fresh_url(like), **options)).url))
            visits += [(*each, options.get("token")) for each in found]
            guarded += [not options] * len(found)
        command = [sys.executable, "-c", VISITOR, json.dumps(visits)]
        own, other = json.loads(subprocess.check_output(command, timeout=PATIENCE))
    assert own == [None] * len(visits)
    assert [refusal is not None for refusal in other] == guarded, other
    for refusal in filter(None, other):
        for says in ("[unauthorized]", f"as user {STRANGER}", "STEPWIRE_TOKEN", "--insecure"):
            assert says in refusal


def test_a_plugin_that_cannot_tell_the_user_admits_nobody_unless_it_is_insecure(unix, monkeypatch):
    monkeypatch.setattr(unix.UnixStream, "peer_user", lambda _: None)
    with (
        sw.Server(fresh_url("unix://test")) as server,
        raises("unauthorized", "cannot tell the client's; .*STEPWIRE_TOKEN.*insecure"),
    ):
        sw.connect(server.urls, PATIENCE)
    with sw.Server(fresh_url("unix://test"), insecure=True) as server:
        sw.connect(server.urls, PATIENCE).close()


@pytest.mark.parametrize("answer", [False, -1, 2**32, "0"])
def test_a_plugins_bad_word_on_the_user_loses_the_connection(unix, monkeypatch, caplog, answer):
    answers = [os.geteuid(), answer]
    monkeypatch.setattr(unix.UnixStream, "peer_user", lambda _: answers.pop())
    with sw.Server(fresh_url("unix://test")) as server:
        sw.connect(server.urls, PATIENCE).close()
    assert not answers
    assert "must return a user's id or None" in caplog.text


def test_a_socket_pair_or_a_file_says_nothing_of_the_user():
    near, far = socket.socketpair()
    with near, far:
        stream = SocketStream(near)
        assert stream.peer_user() is None
    with open(os.devnull) as null:
        stream.fileno = null.fileno
        assert stream.peer_user() is None


def family_of(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextlib.contextmanager
def connection(listened, dialled, user):
    """Gives the dialling socket, the accepted one, and the ends as the second sees them."""
    with socket.socket(family_of(listened)) as listener:
        listener.bind((listened, 0))
        listener.listen()
        with making_sockets_as(user):
            peer = socket.socket(family_of(dialled))
        # A port that connect() picks may be shared with other connections, and cannot be reused.
        peer.bind((dialled, 0))
        peer.connect((dialled, listener.getsockname()[1]))
        with peer, listener.accept()[0] as accepted:
            yield peer, accepted, (accepted.getsockname(), accepted.getpeername())


@preloading(FAULTY_NETWORK)
def look_users_up(no_netlink):
    variable("no_netlink").value = no_netlink
    user = os.geteuid() or STRANGER
    for hosts in [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ]:
        with connection(*hosts, user) as (peer, accepted, ends):
            assert tcp_peer_user(*ends) == SocketStream(accepted).peer_user() == user
            peer.shutdown(socket.SHUT_WR)
            assert tcp_peer_user(*ends) == user
            peer.close()  # What is left of the socket is nobody's, and shows as root's.
            assert tcp_peer_user(*ends) is SocketStream(accepted).peer_user() is None

        with connection(*hosts, user) as (peer, accepted, ends):
            family, address = peer.family, peer.getsockname()
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            peer.close()
            with socket.socket(family) as successor:  # It has the port of the peer that has gone.
                successor.bind(address)
                successor.listen()
                assert tcp_peer_user(*ends) is SocketStream(accepted).peer_user() is None


@pytest.mark.parametrize("no_netlink", [False, True])
def test_only_an_open_socket_has_a_user(ipv6, no_netlink):
    look_users_up(no_netlink=no_netlink)


@pytest.mark.parametrize("end", [("localhost", 1), ("127.0.0.1", 65536), ("127.0.0.1", -1), ()])
def test_an_end_is_an_address_and_a_port(end):
    with pytest.raises(ValueError, match=r"address|port|values"):
        tcp_peer_user(("127.0.0.1", 1), end)


def test_a_server_that_looks_like_every_unmapped_user_cannot_tell_its_own(private):
    program = "import stepwire as sw; sw.connect(sw.Server('tcp://127.0.0.1:0').urls)"
    command = [*private("ip link set lo up"), "unshare", "--user", sys.executable, "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert "cannot tell the client's" in ended.stderr


@pytest.mark.parametrize(
    ("options", "metrics_token", "status"),
    [({}, "", 403), ({"token": "ours"}, "", 403), ({"insecure": True}, "", 200), ({}, "look", 200)],
)
def test_another_user_may_ask_only_whether_the_server_is_ready(
    monkeypatch, options, metrics_token, status
):
    require_root()
    monkeypatch.setenv("STEPWIRE_METRICS_TOKEN", metrics_token)

    def get(path, user):
        with making_sockets_as(user):
            web.request("GET", path, headers={"Authorization": "Bearer look"})
        with web.getresponse() as response:
            assert response.status == 200 or b"STEPWIRE_METRICS_TOKEN" in response.read()
            return response.status

    with sw.Server(fresh_url("shm"), metrics="127.0.0.1:0", **options) as server:
        web = http.client.HTTPConnection(server.metrics_url.split("/")[2], timeout=PATIENCE)
        assert get("/metrics", 0) == get("/ready", STRANGER) == 200
        assert get("/metrics", STRANGER) == status
