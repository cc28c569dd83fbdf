"""A save that goes on beside training."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic

from stepwire._waits import wait_for_any
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.rpc import _unfinished
from stepwire.client.rpc._cluster import Cluster
from stepwire.wire import _checks
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

log = logging.getLogger("stepwire")


class PendingSave:
    """A save or checkpoint whose step is fixed, and whose files are still being written."""

    def __init__(self, cluster: Cluster, what: str, run: Callable[[Transfer], None]) -> None:
        self._what, self._outcome = what, Future[None]()
        # A save's parts would hold up the steps behind them, so it has connections of its own.
        transfer, fixed = Transfer(cluster.twin(), what), Future[None]()
        transfer.on_fixed = lambda: fixed.set_result(None)
        threading.Thread(target=self._run, args=(run, transfer), name="stepwire-saver").start()
        _unfinished.add(cluster, self._finish)
        wait_for_any([fixed, self._outcome])
        if self._outcome.done() and not (fixed.done() and self._outcome.exception()):
            self.wait()

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the files are whole, or raises as the save would have.

        With no `timeout`, it waits for as long as the servers go on answering.
        """
        seconds = float("inf") if timeout is None else _checks.seconds(timeout)
        if not wait_for_any([self._outcome], monotonic() + seconds):
            late = error(
                Code.TIMEOUT, f"{self._what} is still running after {seconds:g} s; wait again"
            )
            late.pending = self
            raise late
        _unfinished.discard(self._finish)
        self._outcome.result()

    def _finish(self, _: _unfinished.Leaving) -> None:
        self.wait()

    def _run(self, run: Callable[[Transfer], None], transfer: Transfer) -> None:
        try:
            try:
                run(transfer)
            finally:
                transfer.cluster.dialler.close(transfer.cluster.timeout)
        except BaseException as failure:
            if transfer.is_fixed:  # The save's caller may not ask for hours.
                log.warning("%s that ran in the background has failed: %s", self._what, failure)
            self._outcome.set_exception(failure)
        else:
            self._outcome.set_result(None)
            _unfinished.discard(self._finish)
