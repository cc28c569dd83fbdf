import numpy as np
from numpy.typing import NDArray

from stepwire.store._native import NativeStore

class Summer:
    def sum(
        self, keys: NDArray[np.uint64], grads: NDArray[np.float32]
    ) -> tuple[NDArray[np.uint64], NDArray[np.float32]]: ...

class LocalRows(Summer):
    store: NativeStore
    steps: int
    def __init__(self, store: NativeStore, dim: int) -> None: ...
    def lacks(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]: ...
    def read(
        self, keys: NDArray[np.uint64], out: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]: ...
    def train(self, keys: NDArray[np.uint64], grads: NDArray[np.float32], rate: float) -> None: ...
    def add(self, keys: NDArray[np.uint64], changes: NDArray[np.float32]) -> None: ...
