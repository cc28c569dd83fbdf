"""A save that goes on beside training."""

import concurrent.futures.thread  # noqa: F401
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from time import monotonic

from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.rpc._cluster import Cluster
from stepwire.wire import _checks
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

log = logging.getLogger("stepwire")

# A signal that goes to another thread does not interrupt a wait, so waits are this short.
_SLICE_SECONDS = 0.1
_running: set["PendingSave"] = set()


class PendingSave:
    """A save or checkpoint whose step is fixed, and whose files are still being written."""

    def __init__(self, cluster: Cluster, what: str, run: Callable[[Transfer], None]) -> None:
        self._cluster, self._what, self._outcome = cluster, what, Future[None]()
        # A save's parts would hold up the steps behind them, so it has connections of its own.
        transfer, fixed = Transfer(cluster.twin(), what), Future[None]()
        transfer.on_fixed = lambda: fixed.set_result(None)
        _running.add(self)
        threading.Thread(target=self._run, args=(run, transfer), name="stepwire-saver").start()
        while not wait([fixed, self._outcome], _SLICE_SECONDS, FIRST_COMPLETED).done:
            pass
        if not fixed.done():
            self._outcome.result()

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the files are whole, or raises as the save would have.

        With no `timeout`, it waits for as long as the servers go on answering.
        """
        seconds = float("inf") if timeout is None else _checks.seconds(timeout)
        end = monotonic() + seconds
        while not wait([self._outcome], max(min(end - monotonic(), _SLICE_SECONDS), 0)).done:
            if monotonic() >= end:
                late = error(
                    Code.TIMEOUT, f"{self._what} is still running after {seconds:g} s; wait again"
                )
                late.pending = self
                raise late
        self._outcome.result()

    def _run(self, run: Callable[[Transfer], None], transfer: Transfer) -> None:
        try:
            try:
                run(transfer)
            finally:
                transfer.cluster.dialler.close(transfer.cluster.timeout)
        except BaseException as failure:
            if transfer.is_fixed:  # The save's caller may never ask.
                log.warning("%s that ran in the background has failed: %s", self._what, failure)
            self._outcome.set_exception(failure)
        else:
            self._outcome.set_result(None)
        finally:
            _running.discard(self)


def await_saves(cluster: Cluster | None = None) -> None:
    """Waits for the saves of one client, or of all."""
    wait([each._outcome for each in _running.copy() if cluster in (None, each._cluster)])


# Thread pools write the files. This hook runs before the one with which their module, imported
# above, has them refuse new work. A hook of atexit would come too late.
threading._register_atexit(await_saves)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_running.clear)
