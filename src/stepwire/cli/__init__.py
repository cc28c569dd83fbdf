"""The `stepwire` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from stepwire import StepwireError
from stepwire.cli import (
    _abort,
    _bench,
    _config,
    _doctor,
    _drop,
    _export,
    _import,
    _inspect,
    _load,
    _save,
    _serve,
    _stats,
)
from stepwire.cli._terminal import complain, plain

_COMMANDS = {
    "serve": (_serve, "run one shard until SIGTERM or Ctrl-C"),
    "stats": (_stats, "show servers' tables, sessions and step latency"),
    "abort": (_abort, "end a table's session"),
    "drop": (_drop, "remove a table, and free its memory"),
    "doctor": (_doctor, "check this machine, and say how to mend what is wrong"),
    "bench": (_bench, "time training steps on running servers"),
    "save": (_save, "write a checkpoint of running servers"),
    "load": (_load, "read a checkpoint into running servers"),
    "export": (_export, "write a table's weights to a file"),
    "import": (_import, "read a table's weights from a file"),
    "inspect": (_inspect, "describe and check a saved file"),
    "config": (_config, "print the flags that link libstepwire"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {plain(message)}; see `{self.prog} --help`\n")


class _CommandParser(_Parser):
    """Takes flags between the other arguments too, where argparse would end a list of URLs."""

    _is_intermixing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # The plain way comes first, since the other loses a leading `--` in older Pythons.
        options, left_over = super().parse_known_args(args, namespace)
        if self._is_intermixing or not left_over:
            return options, left_over
        self._is_intermixing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_intermixing = False


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="stepwire", description="A parameter server for sparse embedding tables.")
    parser.add_argument("--version", action="version", version=f"stepwire {version('stepwire')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)
    for name, (module, summary) in _COMMANDS.items():
        module.configure(command := commands.add_parser(name, help=summary))
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            options = _parser().parse_args(arguments)
            status: int | None = options.run(options)
        finally:
            _flush()
    except BrokenPipeError:  # A reader such as `head` has what it wanted.
        return 128 + signal.SIGPIPE
    except (StepwireError, ValueError) as failure:
        return _fail(str(failure))
    except OSError as failure:
        return _fail(
            f"{failure.filename}: {failure.strerror}" if failure.filename else str(failure)
        )
    except MemoryError:
        return _fail("this command has run out of memory; free some, or raise `ulimit -v`")
    except KeyboardInterrupt as interrupt:
        return _fail(str(interrupt) or "interrupted", 128 + signal.SIGINT)
    return status or 0


def _flush() -> None:
    try:
        print(end="", flush=True)  # print() also allows for there being no standard output.
    except OSError:
        # Python flushes again as it exits, and would print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _fail(message: str, status: int = 1) -> int:
    complain(message)
    return status
