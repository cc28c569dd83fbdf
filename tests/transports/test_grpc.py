"""What only gRPC can get wrong. The shared suite covers the rest."""

import ast
import contextlib
import datetime
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

import stepwire as sw
import stepwire.transports.grpc
from stepwire.testing._reference import assert_rows, expected_rows, make_table, train
from tests.support.certificates import issue, tls_url
from tests.support.sites import PATIENCE, fresh_url, in_thread, raises, unavailable, until

URL = "grpc://127.0.0.1:0"


def run(program):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, text=True, timeout=PATIENCE)


@pytest.fixture
def paths(tmp_path):
    return issue(tmp_path, "127.0.0.1")


def test_it_imports_only_public_names():
    public = {"stepwire": sw.__all__, "stepwire.transports": stepwire.transports.__all__}
    used = set()
    for path in Path(stepwire.transports.grpc.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("stepwire") for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("stepwire"):
                used |= {(node.module, alias.name) for alias in node.names}
    assert ("stepwire.transports", "Transport") in used
    for module, name in used:
        assert module.startswith("stepwire.transports.grpc.") or name in public[module]


def test_without_grpcio_the_rest_works_and_the_error_names_the_extra():
    output = run("""
import sys
sys.modules["grpc"] = None  # Python's own way to make a module absent.
import stepwire as sw
print(sw.connect("local://").table("t", 1).step)
try:
    sw.connect("grpc://127.0.0.1:7000")
except sw.StepwireError as error:
    print(error)
""")
    assert output.startswith("0\n")
    assert output.endswith("pip install grpcio [transport_unavailable]\n")


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("grpc://localhost", "grpc://HOST:PORT"),
        ("grpcs://localhost:70000", "grpcs://HOST:PORT"),
        ("grpc://[::1:7000", "brackets"),
        ("grpc://localhost:7000/path", "grpc://HOST:PORT"),
        ("grpc://localhost:7000?ca=x", "use grpcs://"),
        ("grpcs://localhost:7000?x=1", "it takes ca, cert, connections, key"),
        ("grpc://localhost:7000?connections=0", "from 1 to 999999"),
        ("grpc://localhost:0", "server.urls"),
        ("grpcs://localhost:7000?ca=/no/such.pem", "cannot read ca=/no/such.pem"),
        (f"grpcs://localhost:7000?ca={__file__}", "holds no certificate"),
    ],
)
def test_a_mistyped_url_says_what_was_expected(url, says):
    with pytest.raises(ValueError, match=says):
        sw.connect(url)


def test_one_step_takes_ranks_from_four_transports(paths):
    with contextlib.ExitStack() as stack:
        urls = [fresh_url("shm"), fresh_url("tcp"), URL, tls_url(paths)]
        server = stack.enter_context(sw.Server(urls))
        clients = [stack.enter_context(sw.connect(url)) for url in server.urls]
        table = make_table(clients[0])
        want = expected_rows(table, (5,) * 4)
        for rank in [in_thread(train, each, rank, 4, 5) for rank, each in enumerate(clients)]:
            rank.result()
        assert_rows(table, want)


def test_a_certificate_for_a_host_name_in_an_oddly_named_folder(tmp_path):
    paths = issue(tmp_path / "a+b c", "localhost")
    with sw.Server(tls_url(paths, "localhost")) as server, sw.connect(server.urls) as client:
        assert "key=" not in server.urls[0]
        assert make_table(client).step == 0


def test_a_listener_without_a_usable_certificate(paths, tmp_path):
    other = issue(tmp_path / "other", "127.0.0.1")
    key = serialization.load_pem_private_key(paths["key"].read_bytes(), None)
    (locked := tmp_path / "locked.pem").write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"passphrase"),
        )
    )
    for given, says in [
        (paths | {"key": locked}, "is encrypted"),
        ({"cert": paths["cert"]}, r"add \?cert=FILE&key=FILE"),
        (paths | {"key": "/no/such.key"}, r"cannot read key=/no/such.key \(No such file"),
        (paths | {"key": other["key"]}, "KEY_VALUES_MISMATCH"),
        (paths | {"cert": __file__}, "not a certificate and its own private key"),
    ]:
        with pytest.raises(ValueError, match=says):
            sw.Server(tls_url(given))


@pytest.mark.parametrize(
    ("name", "validity", "trusted", "says"),
    [
        ("127.0.0.1", {}, None, r"not trusted; add \?ca=FILE"),
        ("127.0.0.1", {}, "another", r"not trusted; add \?ca=FILE"),
        ("127.0.0.1", {"not_after": datetime.datetime(2020, 1, 1)}, "own", "not trusted.*expired"),
        ("elsewhere.invalid", {}, "own", "is not for 127.0.0.1"),
    ],
)
def test_a_bad_certificate_is_refused_at_once(tmp_path, name, validity, trusted, says):
    issued = {each: issue(tmp_path / each, name, **validity) for each in ("own", "another")}
    with sw.Server(tls_url(issued["own"])) as server, raises("unauthorized", says):
        sw.connect(
            server.urls[0].partition("?")[0] + (f"?ca={issued[trusted]['ca']}" if trusted else "")
        )


def test_neither_side_falls_back_to_plain_text(paths):
    with sw.Server([URL, tls_url(paths)]) as server:
        plain, secure = (url.partition("?")[0] for url in server.urls)
        for url in (plain.replace("grpc:", "grpcs:"), secure.replace("grpcs:", "grpc:")):
            with raises("unreachable"):
                sw.connect(url, timeout=0.5)


def test_tls_is_no_substitute_for_the_token(paths):
    for url in ("grpc://0.0.0.0:0", tls_url(paths, "0.0.0.0")):
        with pytest.raises(ValueError, match="needs a token"):
            sw.Server(url)
        with sw.Server(url, token="secret", advertise="127.0.0.1") as server:
            sw.connect(server.urls, token="secret").close()


def test_ipv6():
    if not socket.has_dualstack_ipv6():
        unavailable("needs IPv6 on the loopback interface")
    with sw.Server("grpc://[::1]:0") as server, sw.connect(server.urls) as client:
        assert server.urls[0].startswith("grpc://[::1]:")
        assert make_table(client).step == 0


def test_the_port_is_never_shared():
    with sw.Server(URL) as server, pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", int(server.urls[0].split(":")[2])), reuse_port=True)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken, raises("address_in_use"):
        sw.Server(f"grpc://127.0.0.1:{taken.getsockname()[1]}")


def test_a_proxy_in_the_environment_is_not_used(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy, sw.Server(URL) as server:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        sw.connect(server.urls, timeout=10).close()
        assert not select.select([proxy], [], [], 0)[0]


@pytest.fixture
def ends():
    """Both streams of one connection. Afterwards, none of their threads is left."""
    with contextlib.closing(stepwire.transports.grpc.GrpcTransport(URL).listen(None)) as listener:
        dialled = stepwire.transports.grpc.GrpcTransport(listener.url).dial(PATIENCE)
        with contextlib.closing(dialled), contextlib.closing(listener.accept()) as accepted:
            yield {"client": dialled, "server": accepted}
    until(lambda: all(thread.name != "stepwire-grpc" for thread in threading.enumerate()))


def fill(stream):
    """Writes until nothing more is taken, or far more than should be. Returns how much was."""
    written = 0
    while written < 64 << 20 and select.select([], [stream], [], 0.5)[1]:
        written += stream.write(bytes(1 << 16))
    return written


@pytest.mark.parametrize(("writer", "reader"), [("client", "server"), ("server", "client")])
def test_a_reader_that_stops_stops_the_writer_and_loses_nothing(ends, writer, reader):
    left = fill(ends[writer])
    assert 0 < left < 8 << 20
    while left:
        assert select.select([ends[reader]], [], [], PATIENCE)[0]
        data = ends[reader].read(1 << 20)
        assert data
        left -= len(data)


@pytest.mark.parametrize("writer", ["client", "server"])
def test_close_ends_a_call_whose_peer_reads_nothing(ends, writer):
    fill(ends[writer])
    ends[writer].close()
    assert ends[writer].ended.wait(PATIENCE)


def test_a_process_exits_with_its_server_and_client_open():
    program = f"""
import stepwire as sw
client = sw.connect(sw.Server("{URL}").urls)
print(client.table("t", 1).step)
"""
    assert run(program) == "0\n"


def test_a_forked_child_keeps_no_socket_or_thread_and_is_told_to_spawn(monkeypatch):
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT", raising=False)
    output = run(f"""
import os, sys, stepwire as sw
from stepwire.testing.test_faults import descriptors
def sockets():
    return {{link for link in descriptors() if link.startswith("socket:")}}
inherited = sockets()
with sw.Server("{URL}") as server, sw.connect(server.urls) as client:
    table, before = client.table("t", 1), sockets()
    if os.fork() == 0:
        print(sockets() - inherited, len(os.listdir("/proc/self/task")))
        try:
            sw.connect(server.urls)
        except sw.StepwireError as error:
            sys.exit(print(error.code, "'spawn'" in error.message))
    print(os.wait()[1], table.step, sockets() == before)
""")
    assert output == "set() 1\nforked True\n0 0 True\n"
