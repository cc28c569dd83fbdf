"""Opens and closes a client's connections, on threads that its callers can stop waiting for.

A name lookup, a plug-in's dial and a closing stream's last bytes can each outlast a timeout.
"""

import contextlib
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from stepwire._waits import next_slice
from stepwire._waits._locks import Condition
from stepwire.client.rpc._driver import Driver
from stepwire.transports._links import Link
from stepwire.transports._registry import find_endpoint
from stepwire.transports.hello._hello import NO_ANSWER_TO_HELLO, say_hello
from stepwire.wire._messages import Welcome

# An attempt to dial and say hello has this long. One that outlasts its caller serves the next.
_DIAL_SECONDS_MIN, _DIAL_SECONDS_MAX = 1.0, 10.0

Dialled = tuple[Link, Welcome] | BaseException


class Dialler:
    """A shard has one attempt at a time, which lasts until its outcome has been taken."""

    def __init__(self, urls: Sequence[str], token: bytes | None) -> None:
        self._endpoints = [find_endpoint(url) for url in urls]
        self._token = token
        self._channel_ids = [1 + secrets.randbits(62) for _ in urls]
        self.driver = Driver(len(urls))
        self.changed = Condition()
        """Callers hold this for start() and wait(), and until a link from wait() is attached."""
        self._attempts: dict[int, Dialled | None] = {}
        self._in_hello: set[int] = set()
        self._closed = threading.Event()

    def start(self, shard: int, pause: float, deadline: float) -> bool:
        """Dials after `pause` seconds. False if the shard has an attempt already."""
        if shard in self._attempts:
            return False
        seconds = min(max(deadline - monotonic(), _DIAL_SECONDS_MIN), _DIAL_SECONDS_MAX)
        _in_background(partial(self._attempt, shard, pause, seconds))
        self._attempts.setdefault(shard, None)
        return True

    def wait(self, deadline: float) -> tuple[int, Dialled] | None:
        """Takes the outcome of some shard's attempt, but may give up well before the deadline."""
        if not any(self._attempts.values()):
            self.changed.wait(next_slice(deadline))
        for shard, outcome in self._attempts.items():
            if outcome:
                del self._attempts[shard]
                self.changed.notify_all()
                return shard, outcome
        return None

    def waits_for(self, shard: int) -> str:
        """What an attempt that has not ended is held up by."""
        if shard in self._in_hello:
            return NO_ANSWER_TO_HELLO
        return "its name has not resolved, or it has not taken the connection"

    def close(self, seconds: float) -> None:
        """Ends every connection, and waits for at most so long for their last bytes to arrive."""
        if self.driver.closed:
            return
        self._closed.set()
        links = self.driver.close()
        with self.changed:
            links += [each[0] for each in self._attempts.values() if isinstance(each, tuple)]
            self._attempts.clear()
            self.changed.notify_all()
        deadline, closers = monotonic() + seconds, []
        for link in links:
            if link.lingers:
                closers.append(_in_background(link.close))
            else:
                link.close()
        for closer in filter(None, closers):
            while closer.is_alive() and (left := next_slice(deadline)):
                closer.join(left)

    def _attempt(self, shard: int, pause: float, seconds: float) -> None:
        outcome: Dialled
        try:
            self.driver.hang_up(shard)
            if self._closed.wait(pause):
                return
            outcome = self._dial(shard, seconds)
        except BaseException as failure:
            outcome = failure
        with self.changed:
            if not self._closed.is_set():
                self._attempts[shard] = outcome
                self.changed.notify_all()
                return
        if isinstance(outcome, tuple):
            outcome[0].close()

    def _dial(self, shard: int, seconds: float) -> tuple[Link, Welcome]:
        end = monotonic() + seconds
        self._in_hello.discard(shard)
        link = self._endpoints[shard].dial(seconds)
        with contextlib.ExitStack() as undo:
            undo.callback(link.close)
            self._in_hello.add(shard)
            # After a slow name lookup, the hello must still have its chance.
            left = max(end - monotonic(), _DIAL_SECONDS_MIN)
            welcome = say_hello(link, self._token, self._channel_ids[shard], left)
            undo.pop_all()
        return link, welcome


def _in_background(work: Callable[[], None]) -> threading.Thread | None:
    thread = threading.Thread(target=work, name="stepwire-dialler", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # An interpreter that is exiting starts no threads, and may still flush.
        work()
        return None
    return thread
