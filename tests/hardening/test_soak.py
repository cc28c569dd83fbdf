"""A few seconds of `make soak`, and proof that it can fail."""

import sys

import pytest

from tests.hardening.soak import Leak, Memory, Soak
from tests.support.sites import REMOTE

# In so short a run the pools are still filling.
GROWTH_MAX = Memory(16 << 20, 16 << 20)

LEAKY_SERVER = """
import mmap, os
from stepwire.server.requests._operations import Operations
from tests.hardening.weighed_server import main

kept, dropped = [], Operations.dropped
Operations.dropped = lambda *arguments: (kept.append({leak}), dropped(*arguments))
main()
"""


def test_a_short_soak():
    with Soak() as soak:
        soak.start(REMOTE).run(3, 3, GROWTH_MAX)
        assert soak.kills >= 15


@pytest.mark.parametrize(
    ("leak", "says"),
    [
        ("bytes(2 << 20)", "allocated memory grew"),
        ("mmap.mmap(-1, 2 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)", "resident memory grew"),
        ("os.dup(1)", "descriptors="),
    ],
    ids=["allocated", "resident", "descriptors"],
)
def test_a_server_that_leaks_with_each_connection_fails_it(leak, says):
    command = [sys.executable, "-c", LEAKY_SERVER.format(leak=leak), "serve"]
    with Soak() as soak, pytest.raises(Leak, match=says):
        soak.start(REMOTE, command, patience=1 if "dup" in leak else 60).run(0, 3, GROWTH_MAX)
