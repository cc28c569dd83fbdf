"""The choice of device, port and GID, on tables as real machines have them."""

import pytest

from stepwire.transports.rdma._gids import Gid, GidKind, Overrides, Port, as_gid, choose_gid
from tests.support.sites import raises

V1, V2, IB = GidKind.ROCE_V1, GidKind.ROCE_V2, GidKind.INFINIBAND


def port(entries, device="mlx5_0", number=1, active=True, lid=0):
    gids = [Gid(index, as_gid(host), kind) for index, (host, kind) in entries.items()]
    return Port(device, number, active, 4096, lid, gids)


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
        ([USUAL], "fe80::1%eth0", {}, ("mlx5_0", 1)),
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
def test_the_choice(ports, host, wanted, chosen):
    found, gid = choose_gid(ports, host, Overrides(**wanted))
    assert (found.device, gid.index) == chosen


@pytest.mark.parametrize(
    ("ports", "wanted", "says"),
    [
        ([], {}, "no RDMA device.*ibverbs-providers"),
        ([USUAL], {}, r"the address 10.9.9.9.*3 is 10.0.0.1 \(RoCE v2\).*\?device="),
        ([USUAL, DOWN], {"device": "mlx9"}, "device=mlx9.*mlx5_0 port 1"),
        ([USUAL], {"port": 2}, "port=2"),
        ([GAPS], {"gid_index": 2}, "gid_index=2"),
        ([GAPS], {"gid_index": 3}, "gid_index=3"),
    ],
)
def test_no_fit_lists_what_there_is(ports, wanted, says):
    with raises("transport_unavailable", says):
        choose_gid(ports, "10.9.9.9", Overrides(**wanted))


def test_a_port_that_is_down_is_worth_waiting_for():
    with pytest.raises(OSError, match=r"mlx5_2 port 1 \(down\)"):
        choose_gid([USUAL, DOWN], "10.0.2.1", Overrides())
