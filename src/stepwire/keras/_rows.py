"""What the layer does outside TensorFlow's graph: it reads rows, and collects their gradients."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwire as sw
from stepwire.keras._step_collector import StepCollector

Floats = NDArray[np.float32]
LearningRate = float | Callable[[int], Any] | None


def _mark_of(step: int) -> np.float32:
    """A mark is never 0, is exact in a float32, and does not show in a norm of the weights."""
    return np.float32((1 + step % 2**23) * 2.0**-60)


class Rows:
    """TensorFlow calls these methods from its own threads."""

    def __init__(self, table: sw.Table, options: dict[str, Any]) -> None:
        self.table = table
        self.learning_rate: LearningRate = None
        self._mark = np.float32(0)  # What the layer's weight was when it was last seen.
        self.collector = StepCollector([table], options)
        """The collector is the layer's own, unless the layers of a model share one."""

    def pull(self, keys: NDArray[Any], mark: np.float32, training: bool) -> Floats:
        if mark != self._mark:
            self._check_loaded(mark)
        if training:
            return self.collector.pull(self.table.name, keys)
        return self.table.pull(keys)

    def record(self, keys: NDArray[Any], gradients: Floats) -> np.float32:
        # The arrays are TensorFlow's, which uses their memory again.
        self.collector.record(self.table.name, sw.as_keys(keys).copy(), gradients.copy())
        return np.float32(0)

    def commit(self) -> np.float32:
        """Returns the weight's new value. That is 0 outside `Sync`, where it would tell nothing."""
        step = self.collector.apply(self.table, self._rate)
        self._mark = np.float32(0) if step is None else _mark_of(step)
        return self._mark

    def _check_loaded(self, mark: np.float32) -> None:
        self._mark = mark
        if mark and mark != _mark_of(step := self.table.step):
            warnings.warn(
                f"the model's weights have no rows, and are from another step than table "
                f"{self.table.name!r}, which is at step {step}; save the tables with client.save() "
                "when you save the weights, and load both",
                stacklevel=2,
            )

    def _rate(self, step: int) -> float:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        return self.table.optimizer.lr if rate is None else float(rate)
