"""Messages over any URL, and the interface for transports of your own.

`listen` and `dial` carry messages for a server that has its own loop; see docs/guides/library.md.
A plug-in subclasses `Transport`, `Listener` and `Stream`, and names its `Transport` in the entry
point group `stepwire.transports`; see docs/reference/transports.md.
"""

from stepwire.transports._interface import Listener, Stream, Transport
from stepwire.transports.hello._users import tcp_peer_user
from stepwire.transports.messages._connection import Connection
from stepwire.transports.messages._dial import dial
from stepwire.transports.messages._listen import MessageListener, listen

__all__ = [
    "Connection",
    "Listener",
    "MessageListener",
    "Stream",
    "Transport",
    "dial",
    "listen",
    "tcp_peer_user",
]
