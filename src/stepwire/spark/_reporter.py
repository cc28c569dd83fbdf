"""A rank's reports to the driver."""

import contextlib
import threading
import time
from collections.abc import Iterator

import msgspec

import stepwire as sw
from stepwire.spark._meter import Meter
from stepwire.spark._tracker import HANDLER, Orders, Report


class Reporter:
    """Reports to the driver, and closes the rank's client when the driver says to stop."""

    def __init__(self, driver: sw.Client, report: Report, meter: Meter, may_retry: bool) -> None:
        self.report, self.orders = report, Orders()
        self.client: sw.Client | None = None
        self._driver, self._meter, self._may_retry = driver, meter, may_retry
        self._sending = threading.Lock()

    def send(self) -> None:
        with self._sending:
            self.report.sums = self._meter.sums()
            answer = self._driver.call(HANDLER, msgspec.json.encode(self.report))
            if self.orders.stop is None:
                self.orders = msgspec.json.decode(answer, type=Orders)

    def check(self) -> None:
        if self.orders.stop is not None:
            raise sw.SessionFailed("session_failed", f"the run has stopped: {self.orders.stop}")

    def wait_for_all(self) -> None:
        """No rank's timeouts start to run while another is still reading its rows."""
        self.send()
        while not self.orders.go:
            self.check()
            time.sleep(0.01)

    def opening(self, tables: list[str], mode: object) -> None:
        if self._may_retry and isinstance(mode, sw.Async | sw.HalfAsync | sw.Geo):
            raise ValueError(
                f"retries needs Sync, since in {type(mode).__name__} the ranks have no one step to "
                "go on from; leave retries out, and load a checkpoint after a failure"
            )
        if fresh := [name for name in tables if name not in self.report.first_steps]:
            self.report.first_steps |= dict.fromkeys(fresh)
            self.send()
        self.check()

    def opened(self, tables: list[str], step: int) -> None:
        if self._may_retry and (fresh := [n for n in tables if self.report.first_steps[n] is None]):
            self.report.first_steps |= dict.fromkeys(fresh, step)
            self.send()

    @contextlib.contextmanager
    def kept_up(self, seconds: float) -> Iterator[None]:
        done = threading.Event()

        def keep_up() -> None:
            while self.orders.stop is None and not done.wait(seconds):
                try:
                    self.send()
                except sw.StepwireError as failure:
                    self.orders = Orders(stop=f"the driver does not answer: {failure}")
            if self.orders.stop is not None and self.client is not None:
                # Every call that waits raises. A close() would count the rank as finished.
                stop = sw.SessionFailed("session_failed", self.orders.stop)
                self.client.__exit__(type(stop), stop, None)

        thread = threading.Thread(target=keep_up, name="stepwire-spark", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
