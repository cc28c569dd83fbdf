from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Call:
    rows: NDArray[np.float32]
    done: bool
    refused_by: int
    def reply(self, shard: int) -> bytes: ...
    def status(self, shard: int) -> int: ...
    def unanswered(self) -> list[int]: ...

def call_with_bytes(
    op: int, bodies: list[bytes | None], tables: Sequence[int] | None = None, ticket: int = 0
) -> Call: ...
