"""Real servers and real ranks, from the shared suite."""

import os

import pytest

from stepwire.testing._processes import RankProcess, ServerProcess, processes
from stepwire.testing._settings import PATIENCE
from stepwire.testing._sites import Site, fresh_url
from stepwire.testing._waits import in_thread, raises, until

__all__ = [
    "PATIENCE",
    "REMOTE",
    "RankProcess",
    "ServerProcess",
    "Site",
    "fresh_url",
    "in_thread",
    "processes",
    "raises",
    "unavailable",
    "until",
]

REMOTE = ["shm", "tcp"]


def unavailable(why):
    """Skips, saying why, except in CI, where nothing may be skipped."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)
