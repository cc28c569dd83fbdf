"""An input is a list of pieces: payloads, frames, records or files. Most start with some flags."""

import struct
from unittest import mock

import msgspec

_CUT = b"<cut>"
# The rest of a longer input is ignored, so that every run is short.
_PIECES_MAX = 64
_ROWS_AT = 28


def split(data):
    return data.split(_CUT)[:_PIECES_MAX]


def join(pieces):
    return _CUT.join(pieces)


def heads(layout, pieces):
    """For each piece that is long enough, the fields that it starts with, and then the rest."""
    size = struct.calcsize(layout)
    return [(*struct.unpack_from(layout, p), p[size:]) for p in pieces if len(p) >= size]


def any_checksum(*_):
    """In place of a function that computes one. It equals whatever the input has."""
    return mock.ANY


def json(**fields):
    return msgspec.json.encode(fields)


def with_whole_rows(payload):
    """The payload with `rows` set to what it carries, which chance alone would seldom do."""
    if len(payload) < 56:
        return payload
    row_bytes = 8 + 4 * int.from_bytes(payload[_ROWS_AT - 4 : _ROWS_AT], "little")
    rows = (len(payload) - 56) // row_bytes
    rest = payload[_ROWS_AT + 4 : 56 + rows * row_bytes]
    return payload[:_ROWS_AT] + rows.to_bytes(4, "little") + rest
