"""The version 1 commit payload: a 56-byte header, then keys, then gradients."""

from stepwire.wire._codec import pack, unpack
from stepwire.wire._header import Header, Kind

__all__ = ["Header", "Kind", "pack", "unpack"]
