"""Keeps a table in the parameter group that its weight came from."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor


class SharedGroup(MutableMapping[str, Any]):
    """A local optimizer's group, whose `params` also has what the servers train at its rate."""

    def __init__(self, optimizer: torch.optim.Optimizer, place: int) -> None:
        self._optimizer, self._place = optimizer, place
        self.remote: list[Tensor] = []

    @property
    def _local(self) -> dict[str, Any]:
        return self._optimizer.param_groups[self._place]  # Loading a state replaces it.

    def __getitem__(self, key: str) -> Any:
        return self._local[key] + self.remote if key == "params" else self._local[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._local[key] = value

    def __delitem__(self, key: str) -> None:
        del self._local[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._local)

    def __len__(self) -> int:
        return len(self._local)

    def __repr__(self) -> str:
        return repr(dict(self))
