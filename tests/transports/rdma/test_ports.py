"""The choice of device, port and GID, on tables as real machines have them."""

import ctypes
from pathlib import Path

import pytest

from stepwire.wire._errors import error
from tests.library.building import build_against_internals
from tests.support.sites import raises

IB, V1, V2 = range(3)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    source = Path(__file__).with_name("choose_port.cpp")
    return ctypes.CDLL(build_against_internals(source, tmp_path_factory.mktemp("probe")))


@pytest.fixture
def choose(probe):
    """Returns the device and the GID's index. A port that is worth waiting for is `unreachable`."""

    def choose(ports, host, *, guid=None, device=None, port=-1, gid_index=-1):
        for name, number, active, lid, entries in ports:
            probe.add_port(name.encode(), number, active, lid)
            for index, (address, kind) in entries.items():
                probe.add_gid(index, address.encode(), kind)
        out, host = ctypes.create_string_buffer(4096), host and host.encode()
        if status := probe.choose(host, guid, device and device.encode(), port, gid_index, out):
            raise error(status, out.value.decode())
        name, index = out.value.decode().split()
        return name, int(index)

    return choose


def port(entries, device="mlx5_0", number=1, active=True, lid=0):
    return device, number, active, lid, entries


LINK_LOCAL = {0: ("fe80::1", V1), 1: ("fe80::1", V2)}
USUAL = port(LINK_LOCAL | {2: ("10.0.0.1", V1), 3: ("10.0.0.1", V2)})
SOFT = port({0: ("fe80::1", V2), 1: ("10.0.0.1", V2)}, "rxe0")
IPV6_ONLY = port(LINK_LOCAL | {2: ("2001:db8::1", V1), 3: ("2001:db8::1", V2)})
GAPS = port({1: ("fe80::1", V2), 2: ("::", V2), 5: ("2001:db8::1", V2), 9: ("10.0.0.1", V2)})
V1_ONLY = port({0: ("fe80::1", V1), 1: ("10.0.0.1", V1)})
SECOND = port(LINK_LOCAL | {4: ("10.0.1.1", V1), 5: ("10.0.1.1", V2)}, "mlx5_1", 2)
INFINIBAND = port({0: ("fe80::7", IB)}, "ib0", lid=12)
DOWN = port({}, "mlx5_2", active=False)


@pytest.mark.parametrize(
    ("ports", "host", "wanted", "chosen"),
    [
        ([SOFT], "10.0.0.1", {}, ("rxe0", 1)),
        ([USUAL], "10.0.0.1", {}, ("mlx5_0", 3)),
        ([USUAL], "::ffff:10.0.0.1", {}, ("mlx5_0", 3)),  # From a dual-stack listener.
        ([USUAL], "fe80::1", {}, ("mlx5_0", 1)),
        ([IPV6_ONLY], "2001:db8::1", {}, ("mlx5_0", 3)),
        ([GAPS], "10.0.0.1", {}, ("mlx5_0", 9)),
        ([V1_ONLY], "10.0.0.1", {}, ("mlx5_0", 1)),
        ([DOWN, USUAL, SECOND], "10.0.1.1", {}, ("mlx5_1", 5)),
        ([USUAL, INFINIBAND], "172.16.0.1", {}, ("ib0", 0)),
        ([INFINIBAND, USUAL], "10.0.0.1", {}, ("mlx5_0", 3)),
        ([USUAL, SECOND], "10.0.0.1", {"device": "mlx5_1"}, ("mlx5_1", 5)),
        ([USUAL, SECOND], "10.0.0.1", {"port": 2}, ("mlx5_1", 5)),
        ([USUAL], "10.0.0.1", {"gid_index": 0}, ("mlx5_0", 0)),
        ([IPV6_ONLY, USUAL], "10.0.0.1", {"gid_index": 2}, ("mlx5_0", 2)),
        ([IPV6_ONLY], "127.0.0.1", {"device": "mlx5_0"}, ("mlx5_0", 3)),
        ([GAPS], "127.0.0.1", {"device": "mlx5_0"}, ("mlx5_0", 9)),
        ([GAPS], "::1", {"device": "mlx5_0"}, ("mlx5_0", 5)),
        ([USUAL], None, {}, ("mlx5_0", 3)),
    ],
)
def test_the_choice(choose, ports, host, wanted, chosen):
    assert choose(ports, host, **wanted) == chosen


@pytest.mark.parametrize(
    ("ports", "wanted", "says"),
    [
        ([], {}, "no RDMA device.*ibverbs-providers"),
        ([USUAL], {}, r"the address 10.9.9.9.*3 is 10.0.0.1 \(RoCE v2\).*\?device="),
        ([USUAL, DOWN], {}, r"the address 10.9.9.9.*mlx5_2 port 1 \(down\)"),
        ([USUAL, DOWN], {"device": "mlx9"}, "device=mlx9.*mlx5_0 port 1"),
        ([USUAL], {"port": 2}, "port=2"),
        ([GAPS], {"gid_index": 2}, "gid_index=2"),
        ([GAPS], {"gid_index": 3}, "gid_index=3"),
    ],
)
def test_no_fit_lists_what_there_is(choose, ports, wanted, says):
    with raises("transport_unavailable", says):
        choose(ports, "10.9.9.9", **wanted)


@pytest.mark.parametrize(
    ("ports", "wanted"),
    [
        ([DOWN], {}),
        ([USUAL, DOWN], {"device": "mlx5_2"}),
        ([INFINIBAND, USUAL, port({1: ("10.0.2.1", V2)}, "mlx5_2", active=False)], {}),
    ],
    ids=["it is the only one", "the URL names it", "it has the address"],
)
def test_a_port_that_is_down_is_worth_waiting_for(choose, ports, wanted):
    with raises("unreachable", r"mlx5_2 port 1 \(down\)"):
        choose(ports, "10.0.2.1", **wanted)


def test_the_infiniband_port_under_the_address_is_preferred(choose):
    ports = [INFINIBAND, port({0: ("fe80::8", IB)}, "ib1", lid=13)]
    assert choose(ports, "10.0.2.1", guid=bytes(7) + b"\x08") == ("ib1", 0)


@pytest.mark.parametrize(("has_worked", "code"), [(0, "transport_unavailable"), (1, "unreachable")])
def test_a_failed_device_is_waited_for_only_if_it_has_worked(probe, choose, has_worked, code):
    probe.add_failed_device(b"mlx5_0", has_worked)
    with raises(code, "mlx5_0 cannot be queried"):
        choose([], "10.0.0.1")


def test_which_gids_cross_routers(probe, choose):
    probe.add_port(b"mlx5_0", 1, 1, 0)
    gids = [(b"192.0.2.1", V2), (b"fe80::1", IB), (b"fe80::1", V2), (b"192.0.2.1", V1)]
    assert [probe.add_gid(0, *gid) for gid in gids] == [1, 1, 0, 0]
    assert choose([], None) == ("mlx5_0", 0)
