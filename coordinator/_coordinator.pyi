from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

from stepwire.wire import Header

class Coordinator:
    def __init__(
        self,
        apply: Callable[[str, NDArray[np.uint64], NDArray[np.float32], Header], object],
        *,
        held_bytes: int = ...,
    ) -> None: ...
    def exchange(self, table: str, payload: Buffer) -> int: ...
