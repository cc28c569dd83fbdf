"""Runs the user's functions for `client.call`, on other threads, at most once for each call."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from stepwire.server.net._limits import Limits
from stepwire.server.net._request import Reply, Request
from stepwire.server.net._scheduler import Scheduler
from stepwire.wire import _checks
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import HandlerCall, decode_with

if TYPE_CHECKING:
    from typing_extensions import Buffer

log = logging.getLogger("stepwire")

Handler = Callable[[bytes], "Buffer | None"]
Outcome = bytes | StepwireError

_THREADS = 4
# A client whose connection fails sends its call again, and gets the outcome that was kept.
_REMEMBERED_CALLS_MAX = 1 << 16
_REMEMBERED_BYTES_MAX = 64 << 20


def check_handlers(handlers: Mapping[str, Handler]) -> dict[str, Handler]:
    if not isinstance(handlers, Mapping) or not all(map(callable, handlers.values())):
        raise TypeError(f"handlers must map names to functions, not {handlers!r}")
    return {_checks.label("a handler's name", name): each for name, each in handlers.items()}


class Handlers:
    """A call is known by its id, which is its frame's tag."""

    def __init__(self, functions: dict[str, Handler], scheduler: Scheduler, limits: Limits) -> None:
        self._functions, self._scheduler, self._limits = functions, scheduler, limits
        self._threads = ThreadPoolExecutor(_THREADS, "stepwire-handler")
        self._running: dict[int, Request] = {}  # The newest copy of each call.
        self._running_bytes = 0
        self._finished: OrderedDict[int, None] = OrderedDict()
        self._outcomes: OrderedDict[int, Outcome] = OrderedDict()
        self._outcome_bytes = 0

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def call(self, request: Request) -> Reply:
        message, argument = decode_with(request.body, HandlerCall)
        call_id = request.tag
        if message.name not in self._functions:
            raise error(
                Code.UNSUPPORTED,
                f"the server has no handler {message.name!r}; it has {sorted(self._functions)}",
            )
        if not call_id:
            raise error(Code.BAD_REQUEST, "a call needs an id as its frame's tag")
        if call_id in self._finished:
            return self._outcome(call_id)
        if call_id not in self._running:
            self._check_room()
            work = self._threads.submit(self._run, message.name, argument)
            work.add_done_callback(
                lambda _: self._scheduler.post(lambda: self._finish(call_id, work))
            )
        else:
            self._running_bytes -= len(self._running[call_id].body)
        self._running[call_id] = request
        self._running_bytes += len(request.body)
        return None

    def _check_room(self) -> None:
        if len(self._running) >= self._limits.calls:
            waiting, limit = f"{len(self._running):,} calls", "calls"
        elif self._running_bytes > self._limits.backlog_bytes:
            waiting, limit = f"{self._running_bytes:,} bytes of calls", "backlog_bytes"
        else:
            return
        raise error(
            Code.LIMIT_EXCEEDED,
            f"{waiting} wait for handlers; try again later, or raise the server's limit {limit}",
        )

    def _run(self, name: str, argument: bytes) -> Outcome:
        try:
            returned = self._functions[name](argument)
            reply = b"" if returned is None else bytes(memoryview(returned))
        except BaseException as failure:
            log.exception("handler %r failed", name)
            return error(Code.HANDLER_FAILED, f"handler {name!r} failed: {failure!r}")
        if len(reply) > self._limits.frame_bytes:
            return error(
                Code.LIMIT_EXCEEDED,
                f"handler {name!r} returned {len(reply):,} bytes, and the server's limit "
                f"frame_bytes is {self._limits.frame_bytes:,}",
            )
        return reply

    def _finish(self, call_id: int, work: Future[Outcome]) -> None:
        self._finished[call_id], self._outcomes[call_id] = None, work.result()
        self._outcome_bytes += _size(work.result())
        request = self._running.pop(call_id)
        self._running_bytes -= len(request.body)
        request.respond(lambda: self._outcome(call_id))
        if len(self._finished) > _REMEMBERED_CALLS_MAX:
            self._finished.popitem(last=False)
        while self._outcome_bytes > _REMEMBERED_BYTES_MAX:
            self._outcome_bytes -= _size(self._outcomes.popitem(last=False)[1])

    def _outcome(self, call_id: int) -> bytes:
        outcome = self._outcomes.get(call_id)
        if outcome is None:
            raise error(
                Code.HANDLER_FAILED,
                "the handler has run, but its reply was lost with the connection and not kept",
            )
        if isinstance(outcome, StepwireError):
            raise outcome
        return outcome


def _size(outcome: Outcome) -> int:
    """The size has enough overhead that no more outcomes than calls are kept."""
    overhead = _REMEMBERED_BYTES_MAX // _REMEMBERED_CALLS_MAX
    return overhead + len(outcome if isinstance(outcome, bytes) else outcome.message)
