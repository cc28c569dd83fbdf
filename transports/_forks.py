"""Makes a forked child let go of the descriptors that Python owns, as the library does of its own.

Otherwise a DataLoader worker would keep a dead trainer's connection, or a stopped server's port,
open for as long as it lives.
"""

import contextlib
import os
import weakref
from typing import Any, TypeVar

Owner = TypeVar("Owner")
_owners: weakref.WeakSet[Any] = weakref.WeakSet()


def close_in_children(owner: Owner) -> Owner:
    """A child calls `owner.abandon()`, or `owner.close()` if it has no such method."""
    _owners.add(owner)
    return owner


class StopStack(contextlib.ExitStack):
    """What has to be stopped. Given to close_in_children(), it stops nothing in a forked child."""

    def abandon(self) -> None:
        self.pop_all()


def _let_go() -> None:
    for owner in list(_owners):
        (getattr(owner, "abandon", None) or owner.close)()
    _owners.clear()


os.register_at_fork(after_in_child=_let_go)
