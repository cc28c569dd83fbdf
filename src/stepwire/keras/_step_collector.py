"""One rank's session on the tables of some layers, which opens when it is first needed."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import stepwire as sw

KeyedGradients = tuple[NDArray[np.uint64], NDArray[np.float32]]


class Member(Protocol):
    table: sw.Table
    collector: "StepCollector"


class StepCollector:
    """A step goes out once the optimizer has come to every layer that has gradients."""

    def __init__(self, members: Sequence[Member], options: dict[str, Any]) -> None:
        tables = [each.table for each in members]
        # The options are checked now, because the session opens much later.
        inspect.signature(sw.Client.session).bind(None, tables, **options)
        if isinstance(options.get("mode"), sw.HalfAsync):
            raise ValueError("HalfAsync counts threads, which TensorFlow chooses; use Async")
        self.options, self._members, self._tables = options, members, tables
        self.is_fixed = False
        """The program has chosen the members itself."""
        self._session: sw.ModelSession | None = None
        self._recorded: dict[str, list[KeyedGradients]] = {}
        self._applied: dict[str, tuple[KeyedGradients, Callable[[int], float]]] = {}
        self._lock = threading.RLock()
        self.expect()

    @classmethod
    def join(cls, collectors: Sequence["StepCollector"]) -> None:
        """Gives all their members one new collector, with the gradients not yet applied."""
        members = [member for each in collectors for member in each._members]
        joint = cls(members, collectors[0].options)
        for each in collectors:
            joint._recorded |= each._recorded
            each._is_expected = False
            each.end(None)
        for member in members:
            member.collector = joint

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def expect(self) -> None:
        """Until end(), other ranks count on this rank, even if it has no batches."""
        self._is_expected = self.options.get("world", 1) > 1

    def pull(self, name: str, keys: NDArray[Any]) -> NDArray[np.float32]:
        self._commit()  # A step waits no longer for gradients that the optimizer has passed over.
        return self._opened().pull({name: keys})[name]

    def record(self, name: str, keys: NDArray[np.uint64], gradients: NDArray[np.float32]) -> None:
        with self._lock:
            self._recorded.setdefault(name, []).append((keys, gradients))

    def apply(self, table: sw.Table, rate: Callable[[int], float]) -> tuple[object, int]:
        """Adds what has been recorded for the table to the step. `rate` is given that step.

        Returns the session, and how many steps that has after this one.
        """
        with self._lock:
            if table.name in self._applied:
                self._commit()
            recorded = self._recorded.pop(table.name, [])
            # TensorFlow's threads come in any order, which would change the sums.
            if len(recorded) > 1:
                recorded.sort(key=lambda pair: (pair[0].tobytes(), pair[1].tobytes()))
            nothing = np.empty(0, np.uint64), np.empty((0, table.dim), np.float32)
            keys, gradients = map(np.concatenate, zip(nothing, *recorded, strict=True))
            self._applied[table.name] = (keys, gradients), rate
            steps = (session := self._opened()).step + 1
            if not self._recorded:
                self._commit()
            return session, steps

    def flush(self) -> None:
        with self._lock:
            self._commit()
            if self._session is not None:
                self._session.flush()

    def end(self, cause: BaseException | None) -> None:
        """Closes the session, or with a cause aborts it."""
        with self._lock:
            if self._session is None and not self._is_expected and not self._applied:
                return
            if cause is None or (isinstance(cause, SystemExit) and cause.code in (None, 0)):
                self._commit()
                self._opened().close()
            else:
                with contextlib.suppress(sw.StepwireError):  # A failure must not hide the cause.
                    self._opened().__exit__(type(cause), cause, cause.__traceback__)
            self._session, self._recorded, self._applied, self._is_expected = None, {}, {}, False

    def _opened(self) -> sw.ModelSession:
        with self._lock:
            if self._session is None:
                self._session = self._tables[0].client.session(self._tables, **self.options)
            return self._session

    def _commit(self) -> None:
        with self._lock:
            applied, self._applied = self._applied, {}
            if applied:
                session = self._opened()
                session.commit(
                    {name: batch for name, (batch, _) in applied.items()},
                    {name: rate(session.step) for name, (_, rate) in applied.items()},
                )
