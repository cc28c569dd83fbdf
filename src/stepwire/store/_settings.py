"""Optimizers, initializers and the other settings that a table is created with."""

from typing import Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from stepwire.wire import _checks
from stepwire.wire._codec import DIM_MAX

_FLOAT32_TINY = float(np.finfo(np.float32).tiny)


class _Setting(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    def _number(self, name: str, *limits: float) -> None:
        force_setattr(self, name, _checks.number(name, getattr(self, name), *limits))

    def _integer(self, name: str, *limits: int) -> None:
        force_setattr(self, name, _checks.integer(name, getattr(self, name), *limits))


class SGD(_Setting, frozen=True):
    """`w -= lr * g`."""

    lr: float

    def __post_init__(self) -> None:
        self._number("lr", 0)


class Adagrad(_Setting, frozen=True):
    """As `torch.optim.Adagrad`."""

    lr: float
    initial_accumulator: float = 0.0
    eps: float = 1e-10

    def __post_init__(self) -> None:
        for name in ("lr", "initial_accumulator", "eps"):
            self._number(name, 0)
        if max(self.eps, self.initial_accumulator) < _FLOAT32_TINY:
            raise ValueError("eps or initial_accumulator must be above 0, or 0/0 would ruin rows")


class Adam(_Setting, frozen=True):
    """As `torch.optim.SparseAdam`: rows that are absent from a step do not move."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        self._number("lr", 0)
        self._number("eps", _FLOAT32_TINY)
        betas = tuple(_checks.number("each of betas", beta, 0, 1) for beta in self.betas)
        if len(betas) != 2 or 1 in betas:
            raise ValueError(f"betas must be two numbers below 1, not {self.betas}")
        force_setattr(self, "betas", betas)


class Zeros(_Setting, frozen=True):
    """Rows start at 0."""


class Constant(_Setting, frozen=True):
    """Rows start at `value`."""

    value: float

    def __post_init__(self) -> None:
        self._number("value")


class Uniform(_Setting, frozen=True):
    """Rows start in [low, high), as a function of the seed, the table's name and the key."""

    low: float
    high: float
    seed: int = 0

    def __post_init__(self) -> None:
        self._number("low")
        self._number("high")
        self._integer("seed", 0, 2**64 - 1)
        _checks.number("high - low", self.high - self.low, 0)


class Normal(_Setting, frozen=True):
    """Rows start around 0, as a function of the seed, the table's name and the key."""

    std: float = 0.01
    seed: int = 0

    def __post_init__(self) -> None:
        self._number("std", 0, _checks.FLOAT32_MAX / 8)  # Draws reach 5.8 times this.
        self._integer("seed", 0, 2**64 - 1)


Optimizer = SGD | Adagrad | Adam
Initializer = Zeros | Constant | Uniform | Normal
Partition = Literal["hash", "mod"]


def _check_kind(name: str, value: object, union: Any) -> None:
    if not isinstance(value, union):
        choices = ", ".join(f"{kind.__name__}(...)" for kind in union.__args__)
        raise TypeError(f"{name} must be one of stepwire's {choices}, not {value!r}")


class TableSettings(Struct, frozen=True, forbid_unknown_fields=True):
    dim: int
    optimizer: Optimizer = SGD(lr=0.01)
    initializer: Initializer = Normal()
    partition: Partition = "hash"

    def __post_init__(self) -> None:
        force_setattr(self, "dim", _checks.integer("dim", self.dim, 1, DIM_MAX))
        _check_kind("optimizer", self.optimizer, Optimizer)
        _check_kind("initializer", self.initializer, Initializer)
        if self.partition not in ("hash", "mod"):
            raise ValueError(f"partition must be 'hash' or 'mod', not {self.partition!r}")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return msgspec.convert(fields, cls)

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields

    def differences(self, wanted: Self) -> list[str]:
        """How `wanted` differs. The learning rate does not count, as each step has its own."""
        same_rate = replace(wanted, optimizer=replace(wanted.optimizer, lr=self.optimizer.lr))
        return [
            f"{name}={getattr(self, name)!r}, not {getattr(wanted, name)!r}"
            for name in self.__struct_fields__
            if getattr(self, name) != getattr(same_rate, name)
        ]
