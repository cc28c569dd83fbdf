"""The `stepwire` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from stepwire import StepwireError
from stepwire.cli import _bench, _export, _import, _inspect, _serve


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="stepwire", description="A parameter server for sparse embedding tables."
    )
    parser.add_argument("--version", action="version", version=f"stepwire {version('stepwire')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _serve.configure(commands.add_parser("serve", help="run one shard until SIGTERM or Ctrl-C"))
    _bench.configure(commands.add_parser("bench", help="time training steps on running servers"))
    _export.configure(commands.add_parser("export", help="write a table's weights to a file"))
    _import.configure(commands.add_parser("import", help="read a table's weights from a file"))
    _inspect.configure(commands.add_parser("inspect", help="describe and check a saved file"))
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`, which has what it wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (StepwireError, ValueError) as failure:
        return _fail(str(failure))
    except OSError as failure:
        return _fail(
            f"{failure.filename}: {failure.strerror}" if failure.filename else str(failure)
        )
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)
    return 0


def _fail(message: str, status: int = 1) -> int:
    # A file's name may hold a line break, or a terminal's escape.
    line = "".join(each if each.isprintable() else repr(each)[1:-1] for each in message)
    print(f"stepwire: {line}", file=sys.stderr)
    return status
