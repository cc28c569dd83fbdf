"""One rank's session on the tables of some layers, which opens when it is first needed."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwire as sw

KeyedGradients = tuple[NDArray[np.uint64], NDArray[np.float32]]


class StepCollector:
    """A step goes out once the optimizer has come to every layer that has gradients."""

    def __init__(self, tables: Sequence[sw.Table], options: dict[str, Any]) -> None:
        # The options are checked now, because the session opens much later.
        inspect.signature(sw.Client.session).bind(None, tables, **options)
        if isinstance(options.get("mode"), sw.HalfAsync):
            raise ValueError("HalfAsync counts threads, which TensorFlow chooses; use Async")
        self.options, self._tables = options, tables
        self._session: sw.ModelSession | None = None
        self._recorded: dict[str, list[KeyedGradients]] = {}
        self._applied: dict[str, tuple[KeyedGradients, Callable[[int], float]]] = {}
        self._lock = threading.RLock()
        self.expect()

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

    def apply(self, table: sw.Table, rate: Callable[[int], float]) -> int | None:
        """Adds what has been recorded for the table to the step. `rate` is given that step.

        In `Sync` it returns how many steps the table has after this one.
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
            steps = self._opened().step + 1
            if not self._recorded:
                self._commit()
            return steps if self.options.get("mode") in (None, sw.Sync()) else None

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
