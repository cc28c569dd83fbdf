"""Turns a record of the log into the change that it keeps. One that makes no sense is a ValueError.

docs/internals/formats.md has the layouts.
"""

import struct
from collections.abc import Callable

import msgspec

from stepwire.coordinator._events import Stepped, SteppedTable
from stepwire.log._changes import Change
from stepwire.log._records import Record
from stepwire.log._writer import Flag, Kind

_STEP, _TABLE = struct.Struct("<QQqQIIII"), struct.Struct("<QqIIfI")
_STEP_OF_FORMAT_1 = struct.Struct("<QQqqIIfI")
_NOTES: msgspec.json.Decoder[Change] = msgspec.json.Decoder(Change)


def decode(
    record: Record, dim_of: Callable[[int], int]
) -> tuple[Change | Stepped, bytes | memoryview]:
    """Returns the change and its data. Format 1 needs `dim_of` to give a table's dim by its id."""
    try:
        if record.kind == Kind.STEP:
            stepped, data = _step(record.body)
        elif record.kind == Kind.STEP_OF_FORMAT_1:
            stepped, data = _step_of_format_1(record.body, dim_of)
        elif record.kind == Kind.NOTE:
            line, _, rest = record.body.partition(b"\n")
            return _NOTES.decode(line), rest
        else:
            raise ValueError(f"there is no kind {record.kind}")
    except (struct.error, LookupError, RecursionError, msgspec.DecodeError) as cause:
        raise ValueError(repr(cause)) from None
    if len(data) != sum(table.rows * _row_bytes(table.dim) for table in stepped.tables):
        raise ValueError("a step's rows do not fill its record")
    return stepped, data


def _row_bytes(dim: int) -> int:
    return 8 + 4 * dim


def _step(body: bytes) -> tuple[Stepped, memoryview]:
    lead, session, step, stamp, rank, divisor, adds, count = _STEP.unpack_from(body)
    if (end := _STEP.size + count * _TABLE.size) > len(body):
        raise ValueError("a step's record is too short")
    tables = [
        SteppedTable(
            table, clock, rows, dim, rate, bool(flags & Flag.SKIPPED), bool(flags & Flag.UNDOABLE)
        )
        for table, clock, rows, dim, rate, flags in _TABLE.iter_unpack(body[_STEP.size : end])
    ]
    return Stepped(lead, session, step, stamp, rank, divisor, bool(adds), tables), memoryview(body)[
        end:
    ]


def _step_of_format_1(body: bytes, dim_of: Callable[[int], int]) -> tuple[Stepped, memoryview]:
    table, session, step, clock, rank, divisor, rate, adds = _STEP_OF_FORMAT_1.unpack_from(body)
    data, dim = memoryview(body)[_STEP_OF_FORMAT_1.size :], dim_of(table)
    only = SteppedTable(table, clock, len(data) // _row_bytes(dim), dim, rate, False, False)
    return Stepped(table, session, step, 0, rank, divisor, bool(adds), [only]), data
