"""What the layer does outside TensorFlow's graph: it reads rows, and collects their gradients."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwire as sw
from stepwire._runs._versions import is_followed, mixed, model_id
from stepwire.keras._step_collector import StepCollector

Floats = NDArray[np.float32]
LearningRate = float | Callable[[int], Any] | None


def _mark_of(number: int) -> np.float32:
    """A mark is never 0, is exact in a float32, and does not show in a norm of the weights."""
    return np.float32((1 + number % 2**23) * 2.0**-60)


class Rows:
    """TensorFlow calls these methods from its own threads.

    The layer's weight has a mark of the table's model and step, so that weights which are set
    from elsewhere show. It is 0 until the layer has trained.
    """

    def __init__(self, table: sw.Table, options: dict[str, Any]) -> None:
        self.table, self.options = table, options
        self.learning_rate: LearningRate = None
        self.mark = np.float32(0)
        """What the layer's weight was when it was last known to belong with the rows."""
        self.collector = StepCollector([self], options)
        self._model: tuple[object, int] = None, 0  # A load can come between two sessions.

    def pull(self, keys: NDArray[Any], mark: np.float32, training: bool) -> Floats:
        self.check_mark(mark)
        if training:
            return self.collector.pull(self.table.name, keys)
        return self.table.pull(keys)

    def record(self, keys: NDArray[Any], gradients: Floats) -> np.float32:
        # The arrays are TensorFlow's, which uses their memory again.
        self.collector.record(self.table.name, sw.as_keys(keys).copy(), gradients.copy())
        return np.float32(0)

    def commit(self) -> np.float32:
        """Returns the weight's new value."""
        session, step = self.collector.apply(self.table, self._rate)
        if session is not self._model[0]:
            self._model = session, self._hash_of_model()
        self.mark = -_mark_of(self._model[1] + step)
        return self.mark

    def _hash_of_model(self) -> int:
        return zlib.crc32(model_id(self.table).encode())

    def check_mark(self, mark: np.float32) -> None:
        if mark == self.mark:
            return
        if not is_followed(self.table):
            step = self.table.step
            # The marks that 0.2.0 saved are positive, and have the step alone.
            fitting = (
                -_mark_of(self._hash_of_model() + step),
                _mark_of(step),
                *([] if step else [0]),
            )
            if mark not in fitting:
                raise mixed(self.table, f"the weights are not those of its step {step}")
        self.mark = mark

    def _rate(self, step: int) -> float:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        return self.table.optimizer.lr if rate is None else float(rate)

    def share_session_with(self, others: Iterable["Rows"]) -> None:
        """A session is on the tables of one client, and has one set of options."""
        alike = (
            each.collector
            for each in others
            if each.table.client is self.table.client and each.options == self.options
        )
        collectors = list(dict.fromkeys([self.collector, *alike]))
        if len(collectors) > 1 and not any(each.is_fixed for each in collectors):
            StepCollector.join(collectors)
