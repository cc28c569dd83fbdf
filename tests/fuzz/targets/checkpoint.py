"""A checkpoint, read as a client and as a server would.

The pieces are the manifest's body, and then each part's header and tensors. Lengths are set here,
with "size N" in the manifest standing for that of part N, and any checksum passes.

A table that loads must be one that can be saved again.
"""

import contextlib
import io
from pathlib import Path
from unittest import mock

import msgspec

from stepwire import StepwireError
from stepwire.checkpoint import _manifest
from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.checkpoint._columns import fingerprints
from stepwire.checkpoint._share import open_share
from stepwire.cli._inspect import _inspect_share
from tests.fuzz import pieces
from tests.support.shares import parts_of, read_share

_PARTS = f"parts-{'0' * 16}"
_TESTS = Path(__file__).parents[2]


def _lay_out(data, folder):
    body, *rest = pieces.split(data)
    (folder / _PARTS).mkdir()
    for number, (header, tensors) in enumerate(zip(rest[::2], rest[1::2], strict=False)):
        header += b" " * (-len(header) % 8)
        part = len(header).to_bytes(8, "little") + header + tensors
        (folder / _PARTS / f"{number}.safetensors").write_bytes(part)
        body = body.replace(b'"size %d"' % number, b"%d" % len(part))
    envelope = b'{"format":"stepwire-checkpoint","version":3,"xxh3":"","checkpoint":%s}'
    (folder / _manifest.FILE_NAME).write_bytes(envelope % body)


def _as_client(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        _inspect_share(open_share(folder), quick=True)
    for table in Checkpoint(folder).tables.values():
        for part in table.parts():
            fingerprints(part)


def _as_server(folder):
    for table in read_share(folder)[1]:
        table.store.digest()
        assert sum(len(part.keys) for part in parts_of(table.store)) == table.store.rows


def run(data, folder):
    _lay_out(data, folder)
    accepted = False
    with mock.patch.object(_manifest, "checksum", pieces.any_checksum):
        for read in (_as_client, _as_server):
            try:
                read(folder)
                accepted = True
            except StepwireError as refusal:
                if refusal.code not in ("bad_checkpoint", "newer_format", "file_error"):
                    raise
    return accepted


def seeds(folder):
    saved = sorted(_TESTS.glob("stored/checkpoint_1_44e2c46/share*"))
    for directory in [*saved, *_TESTS.glob("stored/log_1_e34e811/state-*")]:
        manifest = msgspec.to_builtins(_manifest.read(directory))
        for table in manifest["tables"]:
            parts = []
            for number, entry in enumerate(table["parts"]):
                part = (directory / entry["file"]).read_bytes()
                middle = 8 + int.from_bytes(part[:8], "little")
                parts += [part[8:middle], part[middle:]]
                entry.update(file=f"{_PARTS}/{number}.safetensors", bytes=f"size {number}")
            alone = manifest | {"tables": [table], "shard": 0, "shards": 1}
            yield pieces.join([pieces.json(**alone), *parts])
