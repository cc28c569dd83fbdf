from collections.abc import Collection, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from stepwire.client.rpc._call import Call
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.wire._messages import Terms

_Flat = dict[str, tuple[NDArray[np.uint64], NDArray[np.float32]]]

@final
class Route:
    def __init__(self, tables: Sequence[RemoteTable]) -> None: ...
    def take_seat(self, sessions: Sequence[int], ticket: int, rank: int, terms: Terms) -> None: ...
    def bare_payload(self, shard: int, kind: int, step: int) -> bytes: ...
    def pull(
        self,
        keys: Any,
        out: Any,
        by_name: bool,
        step: int = 0,
        own_keys: bool = False,
        initial: bool = False,
        has_base: bool = False,
    ) -> Call: ...
    def submit(
        self,
        keys: Any,
        grads: Any,
        by_name: bool,
        step: int,
        rates: dict[str, float],
        earlier_steps: int = 0,
    ) -> Call: ...
    def copied_batches(self, keys: Any, grads: Any, by_name: bool) -> _Flat: ...
    def checked_pull(self, keys: Any, out: Any, by_name: bool) -> tuple[_Flat, Any]: ...

def not_in_session(name: object, names: Collection[str]) -> ValueError: ...
def name_table(fault: Exception, name: str) -> None: ...
