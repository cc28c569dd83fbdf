"""The offer of the set-up, from docs/internals/protocol.md."""

import struct
from typing import NamedTuple, Self

OFFER, RING = 256, 257
UNSET = 0xFFFF
_LAYOUT = struct.Struct("<8s5I16s4H")


class Offer(NamedTuple):
    """The defaults are valid, for a RoCE port at 192.0.2.2."""

    magic: bytes = b"stepwire"
    version: int = 6
    qp: int = 9999
    psn: int = 1
    mtu: int = 1024
    ring_bytes: int = 1 << 20
    gid: bytes = bytes.fromhex("00000000000000000000ffffc0000202")
    lid: int = 0
    grh: int = 0
    traffic_class: int = UNSET
    service_level: int = UNSET

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        return cls(*_LAYOUT.unpack(body))

    def pack(self) -> bytes:
        return _LAYOUT.pack(*self)
