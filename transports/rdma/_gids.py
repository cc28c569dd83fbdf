"""Chooses the device, port and GID for a connection. It looks at nothing but its arguments."""

import enum
import errno
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address

from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error


class GidKind(enum.Enum):
    INFINIBAND = "InfiniBand"
    ROCE_V1 = "RoCE v1"
    ROCE_V2 = "RoCE v2"


@dataclass(frozen=True)
class Gid:
    index: int
    address: IPv6Address
    kind: GidKind

    def __str__(self) -> str:
        return f"{self.index} is {self.address.ipv4_mapped or self.address} ({self.kind.value})"


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    active: bool
    mtu_bytes: int
    lid: int
    """0 on Ethernet."""
    gids: Sequence[Gid]

    def __str__(self) -> str:
        gids = ", ".join(map(str, self.gids)) or "table is empty"
        return f"{self.device} port {self.number}{'' if self.active else ' (down)'}: GID {gids}"


@dataclass(frozen=True)
class Overrides:
    """What a URL asks for."""

    device: str | None = None
    port: int | None = None
    gid_index: int | None = None


def as_gid(host: str) -> IPv6Address:
    """The GID that RoCE gives to an IP address."""
    return IPv6Address(host.partition("%")[0] if ":" in host else f"::ffff:{host}")


def choose_gid(ports: Sequence[Port], host: str | None, wanted: Overrides) -> tuple[Port, Gid]:
    """`host` is the TCP socket's own address; None accepts any.

    Raises OSError if a port that is down might serve later, and StepwireError if none could.
    """
    address = as_gid(host) if host else None
    allowed = [
        port
        for port in ports
        if wanted.device in (None, port.device) and wanted.port in (None, port.number)
    ]
    # A guess among Ethernet ports could pick another network, so it takes the user's word.
    may_guess = address is None or wanted != Overrides()
    choices = [
        (port, gid)
        for port in allowed
        for gid in port.gids
        if port.active and wanted.gid_index in (None, gid.index) and not gid.address.is_unspecified
        if may_guess or gid.address == address or gid.kind is GidKind.INFINIBAND
    ]
    if choices:
        return min(choices, key=lambda choice: _rank(choice[1], address))
    if not ports:
        raise _no_device()
    known = "; ".join(map(str, ports))
    if not all(port.active for port in allowed):
        raise OSError(errno.ENETDOWN, f"no RDMA port that fits is up. There is {known}")
    asked = [f"{name}={value}" for name, value in vars(wanted).items() if value is not None]
    raise error(
        Code.TRANSPORT_UNAVAILABLE,
        f"no RDMA port fits {'&'.join(asked) or f'the address {host}'}. There is {known}. Use "
        "one of these addresses, or choose in the URL with ?device=NAME&port=N&gid_index=N",
    )


def _rank(gid: Gid, address: IPv6Address | None) -> tuple[int, ...]:
    """Lower is better. RoCE v1 and link-local addresses cross no router."""
    is_ipv4 = address is None or address.ipv4_mapped is not None
    is_roce = gid.kind is not GidKind.INFINIBAND
    return (
        gid.address != address,
        gid.kind is GidKind.ROCE_V1,
        is_roce and (gid.address.ipv4_mapped or gid.address).is_link_local,
        is_roce and (gid.address.ipv4_mapped is not None) != is_ipv4,
        gid.index,
    )


def _no_device() -> StepwireError:
    return error(
        Code.TRANSPORT_UNAVAILABLE,
        "there is no RDMA device that this process can open. Check `ibv_devinfo`: install the "
        "drivers (apt install ibverbs-providers), give a container /dev/infiniband, add soft-RoCE "
        "(rdma link add rxe0 type rxe netdev eth0), or use tcp://",
    )
