"""`stepwire import`."""

import argparse
import json
from pathlib import Path
from typing import Any

import stepwire as sw
from stepwire._disk._progress import progress
from stepwire.cli import _moving
from stepwire.cli._moving import counted
from stepwire.cli._terminal import say
from stepwire.formats._initializers import moved
from stepwire.formats._registry import format_of, open_rows, stamp
from stepwire.formats._rows import BadFile, Incoming, about
from stepwire.store._settings import TableSettings

_EXAMPLE = '{"optimizer": {"type": "Adagrad", "lr": 0.05}}'
_SETTINGS = ("optimizer", "initializer", "admission", "evict_after", "partition")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Checks a whole file, and then assigns its rows to a table on running servers. The "
        "table's other rows and its settings stay. A new table gets the initializer that an export "
        "states, and otherwise Zeros."
    )
    parser.add_argument("table", metavar="TABLE", help="created if it is missing")
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="or a directory of parts; for TensorFlow, the prefix",
    )
    _moving.add_reading_flags(parser)
    _moving.add_server_flags(parser)
    parser.add_argument("--settings", metavar="JSON", help=f"of the table, such as '{_EXAMPLE}'")


def run(options: argparse.Namespace) -> None:
    _moving.end_on_sigterm_as_on_ctrl_c()
    name, path, wanted = options.table, options.file, _parse_settings(options.settings)
    with about(path):
        kind = options.format or format_of(path)
        before = stamp(path, kind)
        rows = open_rows(path, kind, _moving.choice_of(options))
    with about(path), _moving.connect(options) as client:
        # Whatever is quick to refuse comes before the long check.
        if (table := _moving.attach(client, name)) is not None:
            if rows.dim not in (0, table.dim):
                raise BadFile(f"its rows have dim {rows.dim}, but table {name!r} has {table.dim}")
            if wanted:
                client.table(name, table.dim, **{"initializer": table.initializer, **wanted})
        elif not rows.dim:
            raise BadFile(f"it has no rows, so it does not say what dim table {name!r} should have")
        count = _moving.checked_count(path, rows)
        if stamp(path, kind) != before:
            raise BadFile("it changed while it was being checked; import it once it is complete")
        initializer = moved(rows.initializer, name, name)
        if table is None:
            table = client.table(name, rows.dim, **{"initializer": initializer, **wanted})
            say(f"created table {name!r} with {table.optimizer!r} and {table.initializer!r}")
        elif initializer != moved(table.initializer, name, name):
            say(f"table {name!r} keeps {table.initializer!r}; a new one would get {initializer!r}")
        _assign(table, rows, count)
        if stamp(path, kind) != before:
            raise BadFile("it changed while its rows were being assigned; import it again")
    origin = f": {rows.origin}" if rows.origin else ""
    say(f"imported {counted(count, 'row')} of dim {table.dim} into {name!r}{origin}")


def _parse_settings(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or not fields.keys() <= set(_SETTINGS):
            raise ValueError(f"it may have only {', '.join(_SETTINGS)}")
        settings = TableSettings.from_json({"dim": 1, **fields})
    except (ValueError, RecursionError) as fault:
        raise ValueError(f"--settings takes JSON such as '{_EXAMPLE}': {fault}") from None
    return {name: getattr(settings, name) for name in fields}


def _assign(table: sw.Table, rows: Incoming, count: int) -> None:
    done = 0
    try:
        with progress("importing", count) as advance:
            for keys, values, _ in rows.batches():
                table.assign(keys, values)
                done += len(keys)
                advance(len(keys))
    except (sw.StepwireError, OSError, BadFile, KeyboardInterrupt) as failure:
        kind = KeyboardInterrupt if isinstance(failure, KeyboardInterrupt) else ValueError
        raise kind(
            f"{str(failure) or 'interrupted'}. Table {table.name!r} has at least {done:,} of the "
            f"file's {count:,} rows; importing it again is safe"
        ) from None
