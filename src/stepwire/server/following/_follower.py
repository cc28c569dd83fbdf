"""Takes change sets from a leader while the server runs, whatever becomes of the leader."""

import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from stepwire.checkpoint._transfer_messages import TABLE_BITS, ChangeSet, Follow, NextPart
from stepwire.client.rpc._call import Call
from stepwire.client.rpc._cluster import Cluster
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._driver import Outcome
from stepwire.server.following._replica import Replica
from stepwire.server.net._scheduler import Scheduler
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._stats_messages import Stoppage

log = logging.getLogger("stepwire")

# A leader with nothing to tell answers after this long, which bounds the lag at rest.
_HEARTBEAT_SECONDS = 0.25
_DIAL_SECONDS, _ANSWER_SECONDS = 0.5, 30.0
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.05, 2.0


class Subscription:
    """A subscription starts with the tables that differ, whole. After a failure, begin another."""

    def __init__(
        self, cluster: Cluster, replica: Replica, on_loop: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self._cluster, self._replica, self._on_loop = cluster, replica, on_loop
        self._transfer_id = (1 + secrets.randbits(63 - TABLE_BITS)) << TABLE_BITS
        self._is_first = True

    def take_changes(self, wait_seconds: float) -> Stoppage | None:
        """Returns why the copy is not up to date, if it is not."""
        replica = self._replica
        has, self._is_first = self._on_loop(replica.tables) if self._is_first else None, False
        changes = self._cluster.reply(self._ask(Op.FOLLOW, Follow(has, wait_seconds)), 0, ChangeSet)
        if changes.refusal is not None:
            return Stoppage("state_lost", changes.refusal)
        self._on_loop(partial(replica.begin, changes))
        while changes.tables and (data := (call := self._ask(Op.NEXT_PART, NextPart())).reply(0)):
            self._on_loop(partial(replica.add, call.tag(0), data))
        self._on_loop(partial(replica.commit, changes.stoppage))
        return changes.stoppage

    def _ask(self, op: Op, message: Follow | NextPart) -> Call:
        cluster, deadline = self._cluster, self._cluster.deadline()
        call = cluster.call(op, message, tag=self._transfer_id)
        # The subscription ends with its connection, so a new one is not worth a long wait.
        if cluster.driver.wait(call, deadline.at) not in (Outcome.REACHED, Outcome.WAITING):
            deadline = Deadline.after(_DIAL_SECONDS)
        return cluster.finish(call, "a follower's request", deadline)


class Follower:
    """Give run() a thread, which calls `on_ready` once, when the first snapshot is whole."""

    def __init__(
        self,
        url: str,
        token: bytes | None,
        scheduler: Scheduler,
        replica: Replica,
        on_ready: Callable[[], object],
    ) -> None:
        self._url, self._token, self._scheduler, self._replica = url, token, scheduler, replica
        self._on_ready: Callable[[], object] | None = on_ready
        self._stopped, self._lock = Future[None](), threading.Lock()
        self._cluster: Cluster | None = None
        self._trouble: str | None = None
        self._pause = _PAUSE_SECONDS_MIN

    def run(self) -> None:
        while not self._stopped.done():
            try:
                self._follow()
            except StepwireError as failure:
                self._stop_following(Stoppage(failure.code, failure.message))
            except Exception as fault:
                code = "out_of_memory" if isinstance(fault, MemoryError) else "internal"
                self._stop_following(Stoppage(code, repr(fault)))
            self._hang_up()
            wait([self._stopped], self._pause)
            self._pause = min(2 * self._pause, _PAUSE_SECONDS_MAX)

    def stop(self) -> None:
        self._stopped.set_result(None)
        self._hang_up()

    def _follow(self) -> None:
        cluster = Cluster([self._url], self._token, _DIAL_SECONDS)
        with self._lock:
            self._cluster, cluster.timeout = cluster, _ANSWER_SECONDS
        subscription = Subscription(cluster, self._replica, self._on_loop)
        while not self._stopped.done():
            why = subscription.take_changes(0 if self._on_ready else _HEARTBEAT_SECONDS)
            # Only a follower that has tables is refused, so a first answer is a whole state.
            if (on_ready := self._on_ready) is not None:
                self._on_ready = None
                on_ready()
            if why is not None:
                self._stop_following(why)
            elif self._trouble is not None:
                log.warning("following %s now", self._url)
                self._trouble = None
            self._pause = _PAUSE_SECONDS_MIN

    def _stop_following(self, why: Stoppage) -> None:
        self._scheduler.post(partial(self._replica.stop, why))
        if not self._stopped.done() and why.code != self._trouble:
            doing = (
                "cannot follow"
                if self._on_ready
                else "serves its last state, and has stopped following"
            )
            log.warning(
                "this server %s %s, but will keep trying: %s", doing, self._url, why.message
            )
        self._trouble = why.code

    def _hang_up(self) -> None:
        with self._lock:
            cluster, self._cluster = self._cluster, None
        if cluster is not None:
            cluster.dialler.close(0)

    def _on_loop(self, work: Callable[[], Any]) -> Any:
        def run() -> None:
            try:
                done.set_result(work())
            except Exception as failure:
                done.set_exception(failure)

        done = Future[Any]()
        self._scheduler.post(run)
        if done not in wait([done, self._stopped], return_when=FIRST_COMPLETED).done:
            raise error(Code.CLOSED, "the server is closing")
        return done.result()
