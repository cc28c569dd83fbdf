"""The `stepwire` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from stepwire import StepwireError
from stepwire.cli import _bench, _serve


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="stepwire", description="A parameter server for sparse embedding tables."
    )
    parser.add_argument("--version", action="version", version=f"stepwire {version('stepwire')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _serve.configure(commands.add_parser("serve", help="run one shard until SIGTERM or Ctrl-C"))
    _bench.configure(commands.add_parser("bench", help="time training steps on running servers"))
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (StepwireError, ValueError) as failure:
        print(f"stepwire: {failure}", file=sys.stderr)
        return 1
    return 0
