"""Wrong URLs, and strangers on the set-up's TCP port."""

import contextlib
import socket

import stepwire as sw
from stepwire.testing._peers import FRAME, frame
from stepwire.testing._reference import make_table
from stepwire.wire._codes import Code
from tests.support.sites import PATIENCE, fresh_url, raises
from tests.transports.rdma.guest.fabric import LISTEN, bytes_from_rxe1, pinned_bytes
from tests.transports.rdma.offers import OFFER, RING, Offer


@contextlib.contextmanager
def stranger(fabric, *frames):
    """Sends the frames over TCP, and gives a file of what comes back."""
    port = int(fabric.server.url.rpartition(":")[2])
    with socket.create_connection(("192.0.2.1", port), PATIENCE) as tcp, tcp.makefile("rb") as file:
        tcp.sendall(b"".join(frames))
        yield file


def reply(file):
    length, _, status, *_ = FRAME.unpack(file.read(FRAME.size))
    return status, file.read(length)


def test_a_stranger_without_rdma_pins_nothing_and_is_dropped(fabric):
    with stranger(fabric, frame(OFFER, Offer().pack()), frame(RING, bytes(12))) as file:
        status, offer = reply(file)
        assert (status, Offer.unpack(offer).ring_bytes) == (0, 256 << 10)
        assert pinned_bytes(fabric.server.pid) == 0
        assert file.read() == b""


def test_bad_offers_are_refused(fabric):
    with stranger(fabric, frame(OFFER, Offer(psn=1 << 24).pack())) as file:
        assert reply(file)[0] == Code.BAD_FRAME
    with stranger(fabric, frame(OFFER, Offer(lid=3).pack())) as file:
        assert reply(file)[0] == Code.TRANSPORT_UNAVAILABLE
    assert make_table(fabric.client).step == 0


def test_the_wrong_scheme_on_either_side(fabric):
    with raises("bad_frame", "only one side speaks rdma://"):
        sw.connect(fabric.server.url.replace("rdma", "tcp"), PATIENCE)
    with sw.Server(fresh_url("tcp")) as server, raises("bad_frame", "only one side speaks rdma://"):
        sw.connect(server.urls[0].replace("tcp", "rdma") + "?device=rxe0", PATIENCE)


def test_the_address_chooses_the_device_unless_the_url_does(fabric):
    fabric.serve(url="rdma://0.0.0.0:0?device=rxe0&port=1&gid_index=1")
    port = fabric.server.url.partition("?")[0].rpartition(":")[2]
    for host, crosses in [("192.0.2.1", False), ("192.0.2.2", True)]:
        before = bytes_from_rxe1()
        with sw.connect(f"rdma://{host}:{port}", PATIENCE) as client:
            make_table(client).pull(range(10_000))
        assert (bytes_from_rxe1() - before > 80_000) == crosses


def test_the_servers_traffic_class_marks_the_clients_packets(fabric):
    fabric.serve(url=f"{LISTEN}?traffic_class=104&service_level=3")
    every_ip_packet, roce_port = socket.htons(0x0800), (4791).to_bytes(2)
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, every_ip_packet) as tap:
        tap.bind(("roce0", 0x0800))
        tap.settimeout(PATIENCE)
        assert make_table(fabric.client).step == 0
        while (packet := tap.recv(64))[22:24] != roce_port:
            pass
    assert packet[1] == 104


def test_hardware_that_is_not_there(fabric):
    with raises("transport_unavailable", "device=mlx5_0.*rxe0 port 1.*1 is 192.0.2.1"):
        sw.connect(f"{fabric.server.url}?device=mlx5_0", PATIENCE)
    for url in (f"{LISTEN}?gid_index=9", f"{LISTEN}?port=2", "rdma://127.0.0.1:0"):
        with raises("transport_unavailable", "no RDMA port fits"):
            sw.Server(url, insecure=True)
    with raises("transport_unavailable", "pkey_index=100 is past the last"):
        sw.connect(f"{fabric.url}&pkey_index=100", PATIENCE)
