"""`stepwire export`."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import stepwire as sw
from stepwire._disk._progress import progress
from stepwire.checkpoint._checkpoint import Checkpoint, SavedTable
from stepwire.cli import _moving
from stepwire.cli._moving import counted
from stepwire.cli._terminal import say
from stepwire.formats import _bundle
from stepwire.formats._registry import SUFFIXES, WRITERS
from stepwire.formats._rows import Keys, Outgoing, Values, spell
from stepwire.formats._spool import Spool
from stepwire.store._settings import Initializer

Batches = Iterator[tuple[Keys, Values]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Writes a table's keys and weights, without its optimizer's slots, from running servers "
        "or from a checkpoint. Its initializer goes along, for the keys that have no row."
    )
    parser.add_argument("table", nargs="?", metavar="TABLE", help="its name")
    parser.add_argument("file", type=Path, metavar="FILE", help="for TensorFlow, the prefix")
    parser.add_argument(
        "--all",
        action="store_true",
        help="write a whole model, all at one step, into FILE, which is then a new directory",
    )
    parser.add_argument(
        "--format", choices=WRITERS, help=f"default: by the suffix, one of {', '.join(SUFFIXES)}"
    )
    parser.add_argument(
        "--checkpoint",
        action="append",
        metavar="DIR",
        help="read this and no server; repeated for each server's share",
    )
    _moving.add_server_flags(parser)
    parser.add_argument(
        "--keep-zeros",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="write the rows that are all zeros, which only a table whose initializer is Zeros can "
        "do without (default: write them)",
    )


def run(options: argparse.Namespace) -> None:
    _moving.end_on_sigterm_as_on_ctrl_c()
    if options.all == (options.table is not None):
        raise ValueError("give a table's name or --all, and then where to write")
    if options.checkpoint and options.server:
        raise ValueError("give --server or --checkpoint, not both")
    if options.all:
        _export_all(options)
        return
    options.format = options.format or SUFFIXES.get(options.file.suffix.lower())
    if options.format is None:
        raise ValueError(
            f"{options.file} does not end in any of {', '.join(SUFFIXES)}; give --format, with "
            f"one of {', '.join(WRITERS)}"
        )
    if options.checkpoint is None:
        with _moving.connect(options) as client:
            if (table := _moving.attach(client, options.table)) is None:
                raise sw.StepwireError(
                    "unknown_table", f"there is no table {options.table!r}; check its name"
                )
            say(_export(options, table.dim, table.initializer, len(table), _listed(table)))
        return
    tables = Checkpoint(options.checkpoint).tables
    if (saved := tables.get(options.table)) is None:
        raise ValueError(f"the checkpoint has no table {options.table!r}; it has {list(tables)}")
    if saved.settings.shape is not None:
        raise _moving.is_dense(options.table)
    say(_export_saved(options, saved))


def _listed(table: sw.Table) -> Batches:
    """The rows, unless they may not belong with the initializer that the handle has."""
    initializer = table.initializer
    yield from table.batches()
    if table.client.table(table.name).initializer != initializer:
        raise ValueError(f"table {table.name!r} got another initializer meanwhile; export it again")


def _export_saved(options: argparse.Namespace, saved: SavedTable) -> str:
    batches = ((part.keys, part.values) for part in saved.parts())
    settings = saved.settings
    return _export(
        options, settings.dim, settings.initializer, saved.rows, batches, is_counted=True
    )


def _export_all(options: argparse.Namespace) -> None:
    kind = options.format or "safetensors"
    suffix = {name: suffix for suffix, name in SUFFIXES.items()}.get(kind, "")
    with _bundle.building(options.file) as bundle:
        if not (paths := options.checkpoint):
            with _moving.connect(options) as client:
                client.save(paths := bundle.scratch)
        checkpoint = Checkpoint(paths)
        for name, saved in checkpoint.tables.items():
            if saved.settings.shape is not None:
                bundle.add_dense(name, saved)
                continue
            file = bundle.place(name, suffix, step=saved.clock, dim=saved.settings.dim)
            own = {"table": name, "file": file, "format": kind, "keep_zeros": options.keep_zeros}
            _export_saved(argparse.Namespace(**own), saved)
        bundle.add_model_state(checkpoint.layers[-1][0].directory)
    say(f"exported {counted(len(checkpoint.tables), 'table')} to {options.file}")


def _export(
    options: argparse.Namespace,
    dim: int,
    initializer: Initializer,
    total: int,
    batches: Batches,
    is_counted: bool = False,
) -> str:
    """`total` is a guess unless `is_counted`, and a file's layout needs the exact count."""
    drops_zeros, count, zeroed = not options.keep_zeros, total, 0
    if drops_zeros and initializer not in (sw.Zeros(), sw.Constant(0)):
        raise ValueError(
            f"table {options.table!r} has the initializer {initializer!r}, so a row that is left "
            "out would not read as zeros; export without --no-keep-zeros, or first call "
            "table.alter(initializer=stepwire.Zeros())"
        )
    with contextlib.ExitStack() as stack:
        if drops_zeros or not is_counted:
            spool = stack.enter_context(Spool(options.file, dim))
            with progress("reading", total) as advance:
                for keys, values in batches:
                    wanted = values.any(axis=1) if drops_zeros else slice(None)
                    spool.add(keys[wanted], values[wanted])
                    zeroed += len(keys)
                    advance(len(keys))
            count, zeroed, batches = spool.rows, zeroed - spool.rows, spool.batches()
        advance = stack.enter_context(progress("exporting", count))
        rows = Outgoing(options.table, dim, count, _checked(batches, count, advance), initializer)
        WRITERS[options.format](options.file, rows)
    left_out = f", leaving out {counted(zeroed, 'zeroed row')}" if zeroed else ""
    return f"exported {counted(count, 'row')} of dim {dim} to {options.file}{left_out}"


def _checked(batches: Batches, count: int, advance: Callable[[int], object]) -> Batches:
    for keys, values in batches:
        if (count := count - len(keys)) < 0:
            break
        if not (finite := np.isfinite(values).all(axis=1)).all():
            key = spell(int(keys[finite.argmin()]))
            raise ValueError(f"the row of key {key} is not finite; assign or delete it first")
        yield keys, values
        advance(len(keys))
    if count:
        raise ValueError("the checkpoint has another number of rows than it says; use another copy")
