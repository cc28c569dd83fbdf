"""`stepwire inspect`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepwire._disk._progress import progress
from stepwire.checkpoint._manifest import FILE_NAME, TableEntry
from stepwire.checkpoint._share import Share, open_share, read_ahead
from stepwire.cli import _moving
from stepwire.cli._inspect_log import inspect_log, inspect_logs, is_log
from stepwire.cli._moving import counted
from stepwire.cli._terminal import say
from stepwire.formats._registry import format_of, open_rows, parts_in
from stepwire.formats._rows import about
from stepwire.formats._tensors import NoChoice

_SHOWN_ROWS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Describes a checkpoint, a delta, a server's share, log or data directory, or an "
        "exported file, and reads all of it to see that it is whole. It changes nothing."
    )
    parser.add_argument("path", type=Path, metavar="PATH", help="for TensorFlow, the prefix")
    parser.add_argument("--quick", action="store_true", help="describe it without checking it")
    _moving.add_reading_flags(parser)


def run(options: argparse.Namespace) -> None:
    path = options.path.parent if options.path.name == FILE_NAME else options.path
    if (path / FILE_NAME).is_file():
        _inspect_share(open_share(path), options.quick)
    elif is_log(path):
        inspect_log(path, options.quick)
    elif path.is_dir() and not any(path.glob("*.index")) and not parts_in(path):
        for share in (shares := sorted(_shares_in(path))):
            _inspect_share(open_share(share), options.quick)
        if not inspect_logs(path, options.quick) and not shares:
            raise ValueError(f"{path} is a directory with no checkpoint in it, and no server's log")
    else:
        with about(path):
            _inspect_export(path, options)


def _shares_in(directory: Path) -> Iterator[Path]:
    """A data directory keeps its shares one or two levels down."""
    for pattern in (f"*/{FILE_NAME}", f"*/*/{FILE_NAME}"):
        for manifest in directory.glob(pattern):
            unfinished = (".", "parts-")
            if not any(n.startswith(unfinished) for n in manifest.relative_to(directory).parts):
                yield manifest.parent


def _inspect_share(share: Share, quick: bool) -> None:
    manifest = share.manifest
    kind = "checkpoint" if manifest.base is None else "delta"
    whose = f", the share of shard {manifest.shard} of {manifest.shards}"
    say(f"{share.directory}: {kind} {manifest.id}{whose if manifest.shards > 1 else ''}")
    if manifest.base is not None:
        say(f"  base: {manifest.base.id}, at {', '.join(map(repr, manifest.base.paths))}")
    for table in manifest.tables:
        for line in _describe_table(table, manifest.shards == 1):
            say(line)
    files = [file for table in manifest.tables for file in share.files(table)]
    size = f"{counted(len(files), 'part')}, {sum(file.entry.bytes for file in files):,} bytes"
    if not quick:
        with progress("checking", sum(file.entry.rows for file in files)) as advance:
            for part in read_ahead(files):
                advance(len(part.keys))
    say(f"  {size}: {'not checked' if quick else 'every checksum matches'}")


def _describe_table(table: TableEntry, is_whole: bool) -> Iterator[str]:
    settings = table.settings
    if settings.shape is None:
        what = f"table {table.name!r}: {counted(table.rows, 'row')} of dim {settings.dim}"
    else:
        what = f"dense {table.name!r}: shape {settings.shape}"
    skipped = f" ({table.skipped:,} skipped)" if table.skipped else ""
    yield f"  {what}, step {table.clock:,}{skipped}"
    if is_whole:
        yield f"    version {table.version}"
    if table.delta:
        changed = counted(sum(part.rows for part in table.parts), "row")
        deleted = counted(sum(part.deleted for part in table.parts), "key")
        yield f"    since the base: {changed} changed, {deleted} deleted"
    if counters := sum(part.counters for part in table.parts):
        yield f"    {counted(counters, 'admission counter')}"
    for name in ("optimizer", "initializer", "admission", "evict_after", "partition"):
        if (value := getattr(settings, name)) is not None:
            yield f"    {name}={value!r}"


def _inspect_export(path: Path, options: argparse.Namespace) -> None:
    kind = options.format or format_of(path)
    try:
        rows = open_rows(path, kind, _moving.choice_of(options))
    except NoChoice as several:
        say(f"{path}: {kind}, {counted(len(several.tensors), 'tensor')}")
        for tensor in several.tensors:
            say(f"  {tensor}")
        say("  not checked: name a table's tensors with --values and --keys")
        return
    count = rows.count if options.quick else _moving.checked_count(path, rows)
    size = "rows" if count is None else counted(count, "row")
    say(f"{path}: {kind}, {f'{size} of dim {rows.dim}' if rows.dim else 'no rows'}")
    if rows.origin:
        say(f"  {rows.origin}")
    if first := next(rows.batches(), None):
        for key, row in zip(first.keys[:_SHOWN_ROWS], first.values, strict=False):
            say(f"  {key}: {np.array2string(row, 200, precision=4, threshold=8)}")
    say("  not checked" if options.quick else "  every value is finite, and no id repeats")
