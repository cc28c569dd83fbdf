"""Each target has run(data, folder), which raises at a finding, and seeds(folder).

run() returns whether the input was accepted, as every seed must be.
"""

import contextlib
import importlib
import logging
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

# The Python files whose coverage counts, as instrumenting is slow. Every compiled module's does.
COVERED = {
    "payload": ["wire/*", "coordinator/*"],
    "frame": ["wire/*", "coordinator/*", "server/*", "store/*", "log/*", "checkpoint/*"],
    "hello": ["wire/*"],
    "library": [],
    "replies": ["wire/*", "client/*", "cli/_stats", "checkpoint/_part", "store/_settings"],
    "log": ["server/journal/*", "server/shard/*", "coordinator/*", "log/*", "cli/_inspect_log"],
    "imports": ["formats/*"],
    "checkpoint": ["checkpoint/*", "cli/_inspect"],
}
NAMES = list(COVERED)


def load(name):
    return importlib.import_module(f"{__name__}.{name}")


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="stepwire-fuzz-") as folder:
        yield Path(folder)


def run(target, data):
    """Also raises for what would pass in silence: a warning, or an error printed or logged."""
    faults, log = [], logging.getLogger("stepwire")
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: faults.append(handler.format(record))
    with (
        scratch() as folder,
        warnings.catch_warnings(action="error"),
        mock.patch.object(log, "handlers", [handler]),
        mock.patch.object(sys, "unraisablehook", lambda lost: faults.append(repr(lost.exc_value))),
    ):
        try:
            return target.run(data, folder)
        finally:
            assert not faults, faults[0]
