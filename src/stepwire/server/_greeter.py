"""Accepts connections and answers their hellos, so that strangers never reach the loop."""

import logging
import select
import socket
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from stepwire.transports._forks import close_in_children
from stepwire.transports._link import Link
from stepwire.transports._transport import Listener
from stepwire.wire._errors import StepwireError

log = logging.getLogger("stepwire")

# Past this the oldest makes way. A real client whose hello is cut short dials again.
_GREETINGS_MAX = 256
# With no descriptor left, a listener stays readable and accept() would be tried without a break.
_PAUSE_SECONDS = 0.1


@dataclass
class _Greeting:
    link: Link
    conversation: Generator[None, None, None]
    deadline: float


class Greeter:
    def __init__(
        self,
        listeners: Sequence[Listener],
        answer: Callable[[Link], Generator[None, None, None]],
        admit: Callable[[Link], None],
        hello_seconds: float,
    ) -> None:
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._answer, self._admit, self._hello_seconds = answer, admit, hello_seconds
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
            self._forget(next(iter(self._greetings))).stream.close()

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
            fd, oldest = next(iter(self._greetings.items()))
            left = oldest.deadline - time.monotonic()
            if left > 0 and len(self._greetings) <= _GREETINGS_MAX:
                return left * 1000
            self._forget(fd).stream.close()
        return None

    def _accept(self, listener: Listener) -> None:
        try:
            stream = listener.accept()
        except OSError as cause:
            log.warning("cannot accept on %s: %s; check ulimit -n", listener.url, cause)
            time.sleep(_PAUSE_SECONDS)
            return
        if stream is not None:
            link = Link(stream)
            deadline = time.monotonic() + self._hello_seconds
            self._greetings[stream.fd] = _Greeting(link, self._answer(link), deadline)
            self._poll.register(stream.fd, select.POLLIN)
            self._advance(stream.fd)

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
            self._admit(self._forget(fd))
        except (OSError, StepwireError) as cause:
            log.info("refused a connection: %r", cause)
            self._forget(fd).stream.close()

    def _forget(self, fd: int) -> Link:
        self._poll.unregister(fd)
        return self._greetings.pop(fd).link
