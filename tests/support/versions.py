"""What peers with other versions of the frames say. The JSON was recorded from release 0.2.0."""

import importlib.metadata
import struct

from stepwire.testing._peers import FRAME
from stepwire.wire._codes import Code, Op

EARLIER = "1 or 2 (stepwire 0.2.0 or earlier)"
OURS = f"6 (stepwire {importlib.metadata.version('stepwire')})"
# A later version keeps the magic and the version's place, and nothing else.
LATER_BODY = struct.pack("<8sI", b"stepwire", 7) + bytes(range(100))

JSON_HELLO = b'{"versions":[1,2]}'
JSON_HELLO_FOR_MESSAGES = b'{"versions":[1],"service":"messages"}'
JSON_OFFER = (
    b'{"qp":1,"psn":15834688,"lid":0,"gid":"00000000000000000000ffff7f000001","mtu":4096,'
    b'"ring_bytes":262144,"grh":false,"traffic_class":null,"service_level":null}'
)


def refusal(status: int, text: bytes) -> bytes:
    return FRAME.pack(len(text), Op.HELLO, status, 0, 0, 0) + text


JSON_HELLO_REFUSAL = refusal(
    Code.BAD_REQUEST, b"not a valid Hello message: its JSON is malformed at byte 0"
)
JSON_OFFER_REFUSAL = refusal(
    Code.BAD_REQUEST, b"on the server, not a valid Offer message: its JSON is malformed at byte 0"
)


def mismatch(client: str = OURS, server: str = OURS) -> str:
    return (
        f"the client has frames of version {client} and the server of version {server}; "
        "upgrade them together"
    )
