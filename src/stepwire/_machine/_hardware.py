"""RDMA hardware, as far as the checks need to know it."""

from typing import NamedTuple


class Port(NamedTuple):
    description: str
    active: bool
    has_gids: bool
    crosses_routers: bool


class UnusableDevice(NamedTuple):
    description: str
    has_failed: bool
    """A device that works, but is of another kind, has not failed."""
    remedy: str
