"""Takes change sets from a leader while the server runs, whatever becomes of the leader."""

import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from stepwire.checkpoint._transfer_messages import TABLE_BITS, ChangeSet, Follow, NextPart
from stepwire.client.rpc._cluster import Cluster
from stepwire.server.following._replica import Replica
from stepwire.server.net._scheduler import Scheduler
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import StepwireError, error

log = logging.getLogger("stepwire")

# A leader with nothing to tell answers after this long, which bounds the lag at rest.
_HEARTBEAT_SECONDS = 0.25
_DIAL_SECONDS, _ANSWER_SECONDS = 0.5, 30.0
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.05, 2.0


class Subscription:
    """A subscription starts with every table whole. After any failure, begin another."""

    def __init__(
        self, cluster: Cluster, replica: Replica, on_loop: Callable[[Callable[[], object]], object]
    ) -> None:
        self._cluster, self._replica, self._on_loop = cluster, replica, on_loop
        self._transfer_id, self._is_first = (
            (1 + secrets.randbits(63 - TABLE_BITS)) << TABLE_BITS,
            True,
        )

    def take_changes(self, wait_seconds: float) -> None:
        cluster, replica, what = self._cluster, self._replica, "a follower's request"
        asked = cluster.call(Op.FOLLOW, Follow(self._is_first, wait_seconds), tag=self._transfer_id)
        changes = cluster.reply(cluster.finish(asked, what), 0, ChangeSet)
        self._on_loop(partial(replica.begin, changes, self._is_first))
        while changes.tables:
            call = cluster.finish(
                cluster.call(Op.NEXT_PART, NextPart(), tag=self._transfer_id), what
            )
            if not (data := call.reply(0)):
                break
            self._on_loop(partial(replica.add, call.tag(0), data))
        self._on_loop(replica.commit)
        self._is_first = False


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
            except Exception as failure:
                code = failure.code if isinstance(failure, StepwireError) else repr(failure)
                if not self._stopped.done() and code != self._trouble:
                    log.warning("cannot follow %s, and will keep trying: %s", self._url, failure)
                self._trouble = code
            self._hang_up()
            self._scheduler.post(self._replica.abandon)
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
            subscription.take_changes(0 if self._on_ready else _HEARTBEAT_SECONDS)
            if self._trouble is not None:
                log.warning("following %s now", self._url)
            self._trouble, self._pause = None, _PAUSE_SECONDS_MIN
            if (on_ready := self._on_ready) is not None:
                self._on_ready = None
                on_ready()

    def _hang_up(self) -> None:
        with self._lock:
            cluster, self._cluster = self._cluster, None
        if cluster is not None:
            cluster.dialler.close(0)

    def _on_loop(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
                done.set_result(None)
            except Exception as failure:
                done.set_exception(failure)

        done = Future[None]()
        self._scheduler.post(run)
        if done not in wait([done, self._stopped], return_when=FIRST_COMPLETED).done:
            raise error(Code.CLOSED, "the server is closing")
        done.result()
