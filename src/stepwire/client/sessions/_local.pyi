import numpy as np
from numpy.typing import NDArray

from stepwire.store._native import NativeStore

def distinct(keys: NDArray[np.uint64]) -> NDArray[np.uint64]: ...

class Merger:
    def sum(
        self, keys: NDArray[np.uint64], grads: NDArray[np.float32]
    ) -> tuple[NDArray[np.uint64], NDArray[np.float32]]: ...

class LocalRows(Merger):
    store: NativeStore
    steps: int
    def __init__(self, store: NativeStore, dim: int) -> None: ...
    def locate(self, keys: NDArray[np.uint64]) -> NDArray[np.uint32]: ...
    def lacks(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]: ...
    def read(
        self,
        keys: NDArray[np.uint64],
        out: NDArray[np.float32] | None = None,
        located: NDArray[np.uint32] | None = None,
    ) -> NDArray[np.float32]: ...

class LocalSteps:
    count: int
    def train(
        self, batches: list[tuple[str, LocalRows, NDArray[np.uint64], NDArray[np.float32], float]]
    ) -> None: ...
