"""`dial`. A name lookup or a plug-in can outlast any timeout, so the attempts run on a thread."""

import contextlib
import threading
import time
from concurrent.futures import Future, InvalidStateError

from stepwire._waits import wait_for_any
from stepwire.transports._registry import find_endpoint
from stepwire.transports._urls import check_url
from stepwire.transports.hello._hello import find_token
from stepwire.transports.messages._connection import Connection, cannot_reach, dialled
from stepwire.wire import _checks
from stepwire.wire._errors import StepwireError

_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.005, 0.25
# However short the timeout is, one attempt gets this long to succeed, or to say why not.
_ATTEMPT_SECONDS_MIN = 0.15
# After this long an attempt starts again, and a caller who has given up is noticed.
_ATTEMPT_SECONDS_MAX = 10.0
# An attempt that has just run out gets this long to say why.
_GRACE_SECONDS = 0.05


def dial(url: str, timeout: float = 60.0, *, token: str | None = None) -> Connection:
    """Connects to a listener for messages, trying until `timeout` seconds have passed.

    `token` defaults to `STEPWIRE_TOKEN`. `timeout` is also the default of later waits.
    """
    dialling = _Dialling(check_url(url), _checks.seconds(timeout), find_token(token))
    return dialling.result()


class _Dialling:
    def __init__(self, url: str, timeout: float, token: bytes | None) -> None:
        self._url, self._timeout, self._token = url, timeout, token
        self._endpoint = find_endpoint(url)
        self._deadline = time.monotonic() + timeout
        self._attempts_end = max(self._deadline, time.monotonic() + _ATTEMPT_SECONDS_MIN)
        self._why = "its name has not resolved, or it has not taken the connection"
        self._outcome = Future[Connection | None]()

    def result(self) -> Connection:
        threading.Thread(target=self._run, name="stepwire-dialler", daemon=True).start()
        try:
            wait_for_any([self._outcome], self._attempts_end + _GRACE_SECONDS)
        finally:
            gave_up = self._outcome.cancel()
        if gave_up or (connection := self._outcome.result()) is None:
            raise cannot_reach(self._url, self._timeout, self._why)
        return connection

    def _run(self) -> None:
        connection = None
        try:
            self._outcome.set_result(connection := self._keep_trying())
        except InvalidStateError:  # The caller has given up.
            if connection is not None:
                connection.close(0)
        except BaseException as failure:
            with contextlib.suppress(InvalidStateError):
                self._outcome.set_exception(failure)

    def _keep_trying(self) -> Connection | None:
        pause = _PAUSE_SECONDS_MIN
        while True:
            try:
                link = self._endpoint.dial(self._seconds_left())
                return dialled(link, self._token, self._seconds_left(), self._timeout)
            except OSError as failure:
                self._why = failure.strerror or str(failure)
            except StepwireError as refusal:
                refusal.message = f"cannot connect to {self._url}: {refusal.message}"
                raise
            time.sleep(min(pause, max(self._deadline - time.monotonic(), 0)))
            pause = min(2 * pause, _PAUSE_SECONDS_MAX)
            if self._outcome.cancelled() or time.monotonic() >= self._deadline:
                return None

    def _seconds_left(self) -> float:
        return min(max(self._attempts_end - time.monotonic(), 0), _ATTEMPT_SECONDS_MAX)
