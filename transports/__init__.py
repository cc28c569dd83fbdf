"""Byte streams between clients and servers, and the framing and handshake above them.

A plug-in subclasses the three classes here, and names its `Transport` in the entry point group
`stepwire.transports`. See docs/transports.md.
"""

from stepwire.transports._interface import Listener, Stream, Transport

__all__ = ["Listener", "Stream", "Transport"]
