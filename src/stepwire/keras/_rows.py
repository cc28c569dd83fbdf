"""What the layer does outside TensorFlow's graph: it reads rows, and collects and commits steps."""

import atexit
import contextlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwire as sw

Floats = NDArray[np.float32]
LearningRate = float | Callable[[int], Any] | None


class Rows:
    """TensorFlow calls it from its own threads."""

    def __init__(self, table: sw.Table, options: dict[str, Any]) -> None:
        inspect.signature(table.session).bind(**options)  # The session opens much later.
        self.table, self._options = table, options
        self.learning_rate: LearningRate = None
        self._session: sw.Session | None = None
        self._recorded: list[tuple[NDArray[np.uint64], Floats]] = []
        self._lock = threading.RLock()
        self.expect()

    def expect(self) -> None:
        """Until end(), other ranks count on this one, even if it has no batches."""
        self._is_expected = self._options.get("world", 1) > 1

    def session(self) -> sw.Session:
        with self._lock:
            if self._session is None:
                self._session = self.table.session(**self._options)
                if isinstance(self._options.get("mode"), sw.Async | sw.Geo):
                    atexit.register(self._session.flush)
            return self._session

    def pull(self, keys: NDArray[Any], training: bool) -> Floats:
        return self.session().pull(keys) if training else self.table.pull(keys, missing="initial")

    def record(self, keys: NDArray[Any], gradients: Floats) -> np.float32:
        with self._lock:  # The arrays are TensorFlow's, which uses their memory again.
            self._recorded.append((sw.as_keys(keys).copy(), gradients.copy()))
        return np.float32(0)

    def commit(self) -> np.float32:
        with self._lock:
            recorded, self._recorded = self._recorded, []
        # TensorFlow's threads come in any order, which would change the sums.
        if len(recorded) > 1:
            recorded.sort(key=lambda pair: (pair[0].tobytes(), pair[1].tobytes()))
        nothing = np.empty(0, np.uint64), np.empty((0, self.table.dim), np.float32)
        keys, gradients = map(np.concatenate, zip(nothing, *recorded, strict=True))
        session, rate = self.session(), self.learning_rate
        rate = rate(session.step) if callable(rate) else rate
        session.commit(keys, gradients, None if rate is None else float(rate))
        return np.float32(0)

    def end(self, cause: BaseException | None) -> None:
        """Closes the session, or with a cause aborts it."""
        with self._lock:
            if self._session is None and not self._is_expected:
                return
            if cause is None:
                self.session().close()
            else:
                with contextlib.suppress(sw.StepwireError):  # It must not hide the cause.
                    self.session().__exit__(type(cause), cause, cause.__traceback__)
            if self._session is not None:
                atexit.unregister(self._session.flush)
            self._session, self._recorded, self._is_expected = None, [], False
