"""`listen`, whose thread greets peers so that they can dial before anyone calls `accept`."""

import contextlib
import os
import time
import weakref
from collections import deque
from typing import Self

from stepwire._waits import next_slice
from stepwire._waits._locks import Condition
from stepwire.transports._forks import StopStack, close_in_children
from stepwire.transports._links import Link
from stepwire.transports._registry import find_endpoint
from stepwire.transports._urls import resolve_local
from stepwire.transports.hello._accepting import AcceptorThread, check_reach
from stepwire.transports.hello._hello import Acceptor, find_token
from stepwire.transports.messages._connection import (
    MESSAGE_BYTES_DEFAULT,
    Connection,
    accepted,
    nobody_connected,
)
from stepwire.wire import _checks
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import FRAME_BYTES_MIN

# So many peers may wait for accept() after their hello, which is enough for the largest world.
_BACKLOG_MAX = 1 << 16


class _Backlog:
    """The links that wait for accept(). `fd` is readable while there is one."""

    def __init__(self) -> None:
        self._links: deque[Link] = deque()
        self._changed = Condition()
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        self._is_inherited = False
        close_in_children(self)

    def __len__(self) -> int:
        return len(self._links)

    def put(self, link: Link) -> None:
        with self._changed:
            self._links.append(link)
            os.eventfd_write(self.fd, 1)
            self._changed.notify_all()

    def take(self, seconds: float) -> Link | None:
        if self._is_inherited:
            raise error(
                Code.FORKED, "this listener belongs to the parent process; listen in the child"
            )
        with self._changed:
            self._changed.wait_for(lambda: self._links or self.fd < 0, seconds)
            if self.fd < 0:
                raise error(Code.CLOSED, "the listener is closed; call listen() for a new one")
            if not self._links:
                return None
            os.eventfd_read(self.fd)
            return self._links.popleft()

    def close(self) -> None:
        with self._changed:
            self._close_descriptor()
            self._changed.notify_all()
        while self._links:
            self._links.pop().close()

    def abandon(self) -> None:
        self._is_inherited = True
        self._close_descriptor()

    def _close_descriptor(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


class MessageListener:
    """An address that peers `dial`. Get one from `listen`. Threads may share it."""

    url: str
    """What a peer would dial, with the real port."""

    def __init__(
        self, url: str, backlog: _Backlog, running: StopStack, message_bytes: int, timeout: float
    ) -> None:
        self.url, self._backlog = url, backlog
        self._message_bytes, self._timeout = message_bytes, timeout
        self._stop = weakref.finalize(self, running.close)

    def accept(self, timeout: float | None = None) -> Connection:
        """The next peer that has been admitted. Raises `StepTimeout` if none comes in time."""
        seconds = self._timeout if timeout is None else _checks.seconds(timeout)
        deadline = time.monotonic() + seconds
        while (link := self._backlog.take(next_slice(deadline))) is None:
            if time.monotonic() >= deadline:
                raise nobody_connected(self.url, seconds)
        return accepted(link, self._message_bytes, self._timeout)

    def fileno(self) -> int:
        """A descriptor for your own loop. It is readable while `accept` would not have to wait."""
        return self._backlog.fd

    def close(self) -> None:
        """Frees the address. Connections that were accepted go on, unless a plug-in ends them."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<MessageListener on {self.url!r}>"


def listen(
    url: str,
    timeout: float = 60.0,
    *,
    token: str | None = None,
    insecure: bool = False,
    advertise: str | None = None,
    message_bytes: int = MESSAGE_BYTES_DEFAULT,
    catch_sigbus: bool = False,
) -> MessageListener:
    """Listens for peers that `dial`, in Python or through libstepwire, on any transport's URL.

    `token`, `insecure` and `advertise` are as for `stepwire.Server`. `timeout` is the default of
    later waits, and `message_bytes` the longest message in either direction. `catch_sigbus`
    installs the signal handler that lets us outlive a `shm://` peer that shrinks its segment.
    """
    timeout, secret = _checks.seconds(timeout), find_token(token)
    message_bytes = _checks.integer("message_bytes", message_bytes, FRAME_BYTES_MIN, 2**32 - 1)
    if advertise is not None:
        _checks.label("advertise", advertise)
    endpoint = find_endpoint(resolve_local(url))
    with StopStack() as running:
        listener = endpoint.listen(advertise, bool(catch_sigbus))
        running.callback(listener.close)
        check_reach(listener, url, secret, insecure)
        backlog = running.enter_context(contextlib.closing(_Backlog()))
        acceptor = Acceptor.for_messages(listener, secret, insecure, message_bytes, _BACKLOG_MAX)
        running.callback(AcceptorThread(acceptor, backlog.put, backlog.__len__).close)
        stack = close_in_children(running.pop_all())
    return MessageListener(listener.url, backlog, stack, message_bytes, timeout)
