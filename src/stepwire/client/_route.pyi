from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwire.client._call import Call
from stepwire.wire._messages import Terms, Welcome

class Route:
    def __init__(
        self, dim: int, by_hash: bool, tables: Sequence[int], welcomes: Sequence[Welcome]
    ) -> None: ...
    def take_seat(self, sessions: Sequence[int], ticket: int, rank: int, terms: Terms) -> None: ...
    def bare_payload(self, shard: int, kind: int, step: int) -> bytes: ...
    def pull(self, keys: Any, out: Any, op: int, step: int = 0, own_keys: bool = False) -> Call: ...
    def submit(
        self, keys: Any, grads: Any, step: int, learning_rate: float, merged: int = 0
    ) -> Call: ...
    def checked_batch(
        self, keys: Any, grads: Any
    ) -> tuple[NDArray[np.uint64], NDArray[np.float32]]: ...
    def checked_pull(
        self, keys: Any, out: Any
    ) -> tuple[NDArray[np.uint64], NDArray[np.float32]]: ...
