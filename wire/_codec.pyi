import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Buffer

from stepwire.wire._header import Header

WORLD_MAX: int
DIM_MAX: int
CHUNKS_MAX: int

def pack(header: Header, keys: ArrayLike = (), grads: ArrayLike = ()) -> bytes: ...
def unpack(payload: Buffer) -> tuple[Header, NDArray[np.uint64], NDArray[np.float32]]: ...
def as_bytes(payload: Buffer) -> memoryview: ...
def read_answer(body: bytes) -> int: ...
