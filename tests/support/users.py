"""Another user of this machine."""

import contextlib
import ctypes
import os

from tests.support.sites import unavailable

STRANGER = 12345


def require_root():
    if os.geteuid() != 0:
        unavailable("needs root, to connect as another user")


@contextlib.contextmanager
def making_sockets_as(user):
    """TCP sockets are that user's if this thread makes them, or one that it starts meanwhile."""
    libc = ctypes.CDLL(None)
    before = libc.setfsuid(user)
    try:
        yield
    finally:
        libc.setfsuid(before)
