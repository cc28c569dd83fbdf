from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

def offsets_of(lengths: NDArray[np.int32] | NDArray[np.int64], ids: int) -> NDArray[np.int64]: ...

class Layout:
    def __init__(
        self, tables: Sequence[tuple[str, int]], features: Sequence[tuple[int, int, bool]]
    ) -> None: ...

class Lookup:
    keys: dict[str, NDArray[np.int64]]
    rows: dict[str, NDArray[np.float32]]
    all_rows: NDArray[np.float32]
    def __init__(
        self,
        layout: Layout,
        ids: NDArray[np.int64],
        starts: NDArray[np.int64],
        allocate: Callable[[int], NDArray[np.float32]],
    ) -> None: ...
    @property
    def places(self) -> NDArray[np.int32]: ...
    def spans(self) -> list[tuple[int, int]]: ...
    def pool(
        self, offsets: NDArray[np.int64] | None, weights: NDArray[np.float32] | None
    ) -> NDArray[np.float32]: ...
    def unpool(
        self,
        gradient: NDArray[np.float32],
        offsets: NDArray[np.int64] | None,
        weights: NDArray[np.float32] | None,
    ) -> NDArray[np.float32]: ...
    def by_table(
        self, floats: NDArray[np.float32]
    ) -> list[tuple[NDArray[np.int64], NDArray[np.float32]]]: ...
