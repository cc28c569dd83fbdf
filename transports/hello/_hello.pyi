from collections.abc import Iterable
from typing import Any

from stepwire.transports._links import Link, Listener
from stepwire.wire._messages import Welcome

NO_ANSWER_TO_HELLO: str

def find_token(token: str | None) -> bytes | None: ...
def require_token(listener: Listener, token: bytes | None, insecure: bool) -> None: ...
def say_hello(link: Link, token: bytes | None, channel: int, seconds: float) -> Welcome: ...

class Acceptor:
    @staticmethod
    def for_tables(
        listeners: Iterable[Listener],
        token: bytes | None,
        welcome: Welcome,
        limits: Any,
        read_token: bytes | None = None,
        insecure: bool = False,
    ) -> Acceptor: ...
    @staticmethod
    def for_messages(
        listener: Listener,
        token: bytes | None,
        insecure: bool,
        message_bytes: int,
        connections: int,
    ) -> Acceptor: ...
    def fileno(self) -> int: ...
    def accept(self, open_connections: int) -> Link | None: ...
    def close(self) -> None: ...
