"""The little of protocol buffers that a tensor's description needs, without the schemas."""

from collections import defaultdict
from io import BytesIO

from stepwire.formats._rows import BadFile

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
DAMAGED = "its description of a tensor is damaged; copy it again"


def varint(value: int) -> bytes:
    data = bytearray()
    while value > 0x7F:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3 | _VARINT) + varint(value)
    return varint(number << 3 | _BYTES) + varint(len(value)) + value


def fixed32_field(number: int, value: int) -> bytes:
    return varint(number << 3 | _FIXED32) + value.to_bytes(4, "little")


def take(stream: BytesIO, size: int) -> bytes:
    if size >= 2**63 or len(data := stream.read(size)) < size:
        raise BadFile(DAMAGED)
    return data


def take_varint(stream: BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = take(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise BadFile(DAMAGED)


class Message:
    """The values of each field, by its number."""

    def __init__(self, data: bytes) -> None:
        self.integers: defaultdict[int, list[int]] = defaultdict(list)
        self.strings: defaultdict[int, list[bytes]] = defaultdict(list)
        stream = BytesIO(data)
        while stream.tell() < len(data):
            number, kind = divmod(take_varint(stream), 8)
            if kind == _VARINT:
                self.integers[number].append(take_varint(stream))
            elif kind == _BYTES:
                self.strings[number].append(take(stream, take_varint(stream)))
            elif kind in (_FIXED32, _FIXED64):
                fixed = take(stream, 4 if kind == _FIXED32 else 8)
                self.integers[number].append(int.from_bytes(fixed, "little"))
            else:
                raise BadFile(DAMAGED)

    def integer(self, number: int) -> int:
        return (self.integers[number] or [0])[-1]

    def message(self, number: int) -> "Message":
        return Message(b"".join(self.strings[number]))
