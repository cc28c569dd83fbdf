"""Accepts connections and answers their hellos, so that strangers never reach the loop."""

import logging
import resource
import select
import socket
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from stepwire.server._limits import Limits
from stepwire.server._loop import Loop
from stepwire.transports._forks import close_in_children
from stepwire.transports._handshake import answer_hello
from stepwire.transports._link import Link
from stepwire.transports._transport import Listener
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Welcome

log = logging.getLogger("stepwire")

# Kept from clients, for the log and checkpoints, and for telling the next client why not.
_SPARE_DESCRIPTORS = 32
_GREETINGS_WHEN_SHORT_MAX = 4
# With no descriptor left, a listener stays readable and accept() would be tried without a break.
_PAUSE_SECONDS = 0.1
_SECONDS_BETWEEN_WARNINGS = 10
# poll() takes its milliseconds as a C int.
_SLEEP_SECONDS_MAX = 3600


@dataclass
class _Greeting:
    link: Link
    conversation: Generator[None, None, None]
    deadline: float


class Greeter:
    def __init__(
        self,
        listeners: Sequence[Listener],
        loop: Loop,
        token: bytes | None,
        welcome: Welcome,
        limits: Limits,
    ) -> None:
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._loop, self._token, self._welcome, self._limits = loop, token, welcome, limits
        self._quiet_until = 0.0
        self._greetings: dict[int, _Greeting] = {}  # Oldest first.
        self._stopper, self._stopped = map(close_in_children, socket.socketpair())
        self._poll = select.poll()
        for fd in (*self._listeners, self._stopped.fileno()):
            self._poll.register(fd, select.POLLIN)

    def stop(self) -> None:
        self._stopper.shutdown(socket.SHUT_RDWR)
        self._stopper.close()

    def run(self) -> None:
        with self._stopped:
            while self._greet_once():
                pass
        while self._greetings:
            self._drop_oldest()

    def _greet_once(self) -> bool:
        for fd, _ in self._poll.poll(self._expire()):
            if fd == self._stopped.fileno():
                return False
            if fd in self._listeners:
                self._accept(self._listeners[fd])
            elif fd in self._greetings:
                self._greetings[fd].link.stream.woke()
                self._advance(fd)
        return True

    def _expire(self) -> float | None:
        """Drops the greetings that are overdue. Returns the milliseconds until the next one is."""
        while self._greetings:
            left = next(iter(self._greetings.values())).deadline - time.monotonic()
            if left > 0 and len(self._greetings) <= self._limits.hellos:
                return min(left, _SLEEP_SECONDS_MAX) * 1000
            self._drop_oldest()
        return None

    def _accept(self, listener: Listener) -> None:
        try:
            stream = listener.accept()
            if stream is None:
                return
            link = Link(stream)
        except (OSError, MemoryError) as cause:
            self._warn(f"cannot accept on {listener.url}: {cause!r}; check ulimit -n")
            time.sleep(_PAUSE_SECONDS)
            return
        if _is_spare(stream.fd) and len(self._greetings) >= _GREETINGS_WHEN_SHORT_MAX:
            # Strangers may hold the descriptors. A real client dials again, and gets one of theirs.
            stream.close()
            self._drop_oldest()
            return
        conversation = answer_hello(link, self._token, lambda: self._welcome_if_room(stream.fd))
        deadline = time.monotonic() + self._limits.hello_seconds
        self._greetings[stream.fd] = _Greeting(link, conversation, deadline)
        self._poll.register(stream.fd, select.POLLIN)
        self._advance(stream.fd)

    def _welcome_if_room(self, fd: int) -> Welcome:
        if self._loop.connection_count >= self._limits.connections:
            limit = f"its limit connections is {self._limits.connections:,}"
        elif _is_spare(fd):
            limit = f"its limit on descriptors (ulimit -n) is {_descriptors_max():,}"
        else:
            return self._welcome
        message = (
            f"the server has {self._loop.connection_count:,} clients, and {limit}; close those "
            "that are not in use, or raise that limit"
        )
        self._warn(f"refused a client: {message}")
        raise error(Code.LIMIT_EXCEEDED, message)

    def _warn(self, message: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _SECONDS_BETWEEN_WARNINGS
            log.warning("%s", message)

    def _advance(self, fd: int) -> None:
        greeting = self._greetings[fd]
        try:
            next(greeting.conversation)
            while not (events := greeting.link.events()):
                if time.monotonic() > greeting.deadline:
                    raise TimeoutError("its stream never sleeps, and the hello is overdue")
                next(greeting.conversation)
            self._poll.modify(fd, events)
        except StopIteration:
            self._loop.admit(self._forget(fd))
        except (OSError, StepwireError, MemoryError) as cause:
            log.info("refused a connection: %r", cause)
            self._forget(fd).stream.close()

    def _drop_oldest(self) -> None:
        self._forget(next(iter(self._greetings))).stream.close()

    def _forget(self, fd: int) -> Link:
        self._poll.unregister(fd)
        return self._greetings.pop(fd).link


def _descriptors_max() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _is_spare(fd: int) -> bool:
    """A new descriptor takes the lowest free number, so all those below it were in use."""
    most = _descriptors_max()
    return fd >= most - min(_SPARE_DESCRIPTORS, most // 4)
