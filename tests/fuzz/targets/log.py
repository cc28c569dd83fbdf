"""A data directory, through `stepwire inspect` and a recovery.

A piece is flags, a record's kind and its body. The record gets its lengths and checksums here, so
that they keep nothing from what reads the body.

A refusal must be `data_damaged`, `bad_checkpoint` or `newer_format`.
"""

import contextlib
import io
import shutil
import struct
from pathlib import Path

from stepwire import StepwireError
from stepwire._disk._crc32c import crc32c
from stepwire.cli._inspect_log import inspect_logs
from stepwire.log._records import records
from tests.fuzz import pieces
from tests.fuzz.server import serving
from tests.fuzz.targets import frame

RAW, NEXT_LOG, AFTER_STATE = 1, 2, 4
_FIXTURE = Path(__file__).parents[2] / "stored/log_1_e34e811"
_STATE_GENERATION = 3


def _record(kind, body):
    header = struct.pack("<4sIQI", b"swlg", kind, len(body), 0)
    return header + struct.pack("<I", crc32c(0, header)) + body + struct.pack("<I", crc32c(0, body))


def _lay_out(data, folder):
    logs, first = [b""], 1
    for flags, kind, body in pieces.heads("BB", pieces.split(data)):
        if flags & AFTER_STATE:
            first = _STATE_GENERATION
        if flags & NEXT_LOG:
            body = body.replace(b'"follows_bytes":0', b'"follows_bytes":%d' % len(logs[-1]))
            logs.append(b"")
        logs[-1] += body if flags & RAW else _record(kind, body)
    for generation, log in enumerate(logs, first):
        (folder / f"log-{generation:010}").write_bytes(log)
    if first == _STATE_GENERATION:
        shutil.copytree(_FIXTURE / f"state-{first:010}", folder / f"state-{first:010}")


def run(data, folder):
    _lay_out(data, folder)
    with contextlib.suppress(StepwireError), contextlib.redirect_stdout(io.StringIO()):
        inspect_logs(folder, quick=False)
    try:
        with serving(folder) as server:
            server.check_journal()
            for table in server.catalog.tables:
                table.steps.ranks()
    except StepwireError as refusal:
        if refusal.code not in ("data_damaged", "newer_format", "bad_checkpoint"):
            raise
        return False
    return True


def _pieces(path, flags=0):
    return [bytes([flags, record.kind]) + record.body for record in records(path)]


def seeds(folder):
    yield pieces.join(_pieces(_FIXTURE / f"log-{_STATE_GENERATION:010}", AFTER_STATE))
    for number, conversation in enumerate(frame.seeds(folder)):
        frame.run(conversation, served := folder / str(number))
        if (log := served / "log-0000000001").exists():
            yield pieces.join(first := _pieces(log))
    second = first[0][2:].replace(b'"generation":1', b'"generation":2')
    yield pieces.join([*first[:2], bytes([NEXT_LOG, 1]) + second, *first[2:]])
    yield bytes([RAW, 0]) + log.read_bytes()
