"""Optimizers, initializers and the other settings that a table is created with."""

import json
import math
from typing import Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from stepwire.wire import _checks
from stepwire.wire._codec import DIM_MAX

_FLOAT32_TINY = float(np.finfo(np.float32).tiny)
_EVICT_AFTER_MAX = 2**30  # The table keeps ages in 32 bits.
# A dense parameter is one numpy array, and one call pulls all its pieces.
_AXES_MAX = 64
_PIECES_MAX = 2**32 - 2
_OPTIONS_BYTES_MAX = 32 << 10  # The options take at most half of the smallest frame.


class _Setting(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    def _number(self, name: str, *limits: float) -> None:
        force_setattr(self, name, _checks.number(name, getattr(self, name), *limits))

    def _integer(self, name: str, *limits: int) -> None:
        force_setattr(self, name, _checks.integer(name, getattr(self, name), *limits))

    def _seed(self, seed: Any) -> None:
        is_pair = isinstance(seed, tuple | list) and len(seed) == 2
        number = _checks.integer("seed", seed[0] if is_pair else seed, 0, 2**64 - 1)
        checked = (number, _checks.label("the seed's name", seed[1])) if is_pair else number
        force_setattr(self, "seed", checked)

    def _not_negative(self, *others: str) -> None:
        for name in self.__struct_fields__:
            if name not in others:
                self._number(name, 0)


class SGD(_Setting, frozen=True):
    """`w -= lr * g`. The rows of a step have `weight_decay * w` added to their `g`."""

    lr: float
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._not_negative()


class _Accumulating(_Setting, frozen=True):
    lr: float
    initial_accumulator: float = 0.0
    eps: float = 1e-10

    def __post_init__(self) -> None:
        self._not_negative()
        if max(self.eps, self.initial_accumulator) < _FLOAT32_TINY:
            raise ValueError("eps or initial_accumulator must be above 0, or 0/0 would ruin rows")


class Adagrad(_Accumulating, frozen=True):
    """As `torch.optim.Adagrad`. Only the rows of a step decay."""

    weight_decay: float = 0.0


class GroupAdagrad(_Accumulating, frozen=True):
    """Adagrad with a sparse group lasso: `l1` zeroes single weights, and `l21` whole rows."""

    l1: float = 0.0
    l2: float = 0.0
    l21: float = 0.0


class RowwiseAdagrad(_Setting, frozen=True):
    """Adagrad with one accumulator for each row, as in FBGEMM."""

    lr: float
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._not_negative()
        self._number("eps", _FLOAT32_TINY)


class Ftrl(_Setting, frozen=True):
    """FTRL-Proximal (McMahan et al., KDD 2013), which `l1` makes sparse."""

    lr: float
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        self._not_negative()


class _WithMoments(_Setting, frozen=True):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        self._not_negative("betas", "late_eps")
        if not isinstance(getattr(self, "late_eps", False), bool):
            raise TypeError("late_eps must be True or False")
        self._number("eps", _FLOAT32_TINY)
        betas = tuple(_checks.number("each of betas", beta, 0, 1) for beta in self.betas)
        if len(betas) != 2 or 1 in betas:
            raise ValueError(f"betas must be two numbers below 1, not {self.betas}")
        force_setattr(self, "betas", betas)


class Adam(_WithMoments, frozen=True):
    """As `torch.optim.SparseAdam`: rows that are absent from a step do not move.

    With `late_eps` it adds `eps` after the correction of bias, as `torch.optim.Adam` does.
    """

    weight_decay: float = 0.0
    late_eps: bool = False


class AdamW(_WithMoments, frozen=True):
    """As `torch.optim.AdamW`, except that rows that are absent from a step do not move."""

    weight_decay: float = 0.01


class GroupAdam(_WithMoments, frozen=True):
    """Adam with a sparse group lasso: `l1` zeroes single weights, and `l21` whole rows."""

    l1: float = 0.0
    l2: float = 0.0
    l21: float = 0.0


class StoreOptimizer(_Setting, frozen=True):
    """An optimizer that a plug-in store implements. The store gets `name` and `options` as JSON."""

    name: str
    lr: float
    options: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        _checks.label("name", self.name)
        self._number("lr", 0)
        try:
            text = json.dumps(dict(self.options), allow_nan=False, sort_keys=True)
        except (TypeError, ValueError, RecursionError) as cause:
            raise ValueError(f"options must be a dictionary that JSON can hold: {cause}") from None
        if len(text) > _OPTIONS_BYTES_MAX:
            raise ValueError(f"options take {len(text):,} bytes as JSON, of {_OPTIONS_BYTES_MAX:,}")
        # The options are kept as a server returns them, so that equal settings compare equal.
        force_setattr(self, "options", json.loads(text))

    def __hash__(self) -> int:
        return hash((self.name, self.lr))


class Zeros(_Setting, frozen=True):
    """Rows start at 0."""


class Constant(_Setting, frozen=True):
    """Rows start at `value`."""

    value: float

    def __post_init__(self) -> None:
        self._number("value")


class Uniform(_Setting, frozen=True):
    """Rows start in [low, high), as a function of the seed, the table's name and the key.

    With `seed=(n, name)`, they start as those of a table of that name with `seed=n`.
    """

    low: float
    high: float
    seed: int | tuple[int, str] = 0

    def __post_init__(self) -> None:
        self._number("low")
        self._number("high")
        self._seed(self.seed)
        _checks.number("high - low", self.high - self.low, 0)


class Normal(_Setting, frozen=True):
    """Rows start around 0, as a function of the seed, the table's name and the key.

    With `seed=(n, name)`, they start as those of a table of that name with `seed=n`.
    """

    std: float = 0.01
    seed: int | tuple[int, str] = 0

    def __post_init__(self) -> None:
        self._number("std", 0, _checks.FLOAT32_MAX / 8)  # Draws reach 5.8 times this.
        self._seed(self.seed)


class MinCount(_Setting, frozen=True):
    """A key gets its row in the `n`-th step that carries it, and trains from that step on."""

    n: int

    def __post_init__(self) -> None:
        self._integer("n", 1, 2**31)


class Probability(_Setting, frozen=True):
    """A key without a row gets one with chance `p`, in each step that carries it."""

    p: float
    seed: int = 0

    def __post_init__(self) -> None:
        self._number("p", 0, 1)
        self._integer("seed", 0, 2**64 - 1)
        if self.p == 0:
            raise ValueError("p must be above 0, or no key would ever get a row")


Optimizer = (
    SGD | Adagrad | RowwiseAdagrad | Adam | AdamW | Ftrl | GroupAdagrad | GroupAdam | StoreOptimizer
)
Admission = MinCount | Probability
Initializer = Zeros | Constant | Uniform | Normal
Partition = Literal["hash", "mod"]
DEFAULT_OPTIMIZER = SGD(lr=0.01)


def seed_of(initializer: Initializer, table: str) -> tuple[int, str]:
    """The number and the name from which a table's initial rows are drawn."""
    seed: int | tuple[int, str] = getattr(initializer, "seed", 0)
    return seed if isinstance(seed, tuple) else (seed, table)


def _check_kind(name: str, value: object, union: Any) -> None:
    if not isinstance(value, union):
        choices = ", ".join(f"{kind.__name__}(...)" for kind in union.__args__)
        raise TypeError(f"{name} must be one of stepwire's {choices}, not {value!r}")


class TableSettings(Struct, frozen=True, forbid_unknown_fields=True):
    dim: int
    optimizer: Optimizer = DEFAULT_OPTIMIZER
    initializer: Initializer = Normal()
    partition: Partition = "hash"
    admission: Admission | None = None
    evict_after: int | None = None
    shape: tuple[int, ...] | None = None  # A dense parameter's pieces are rows 0, 1, ...

    def __post_init__(self) -> None:
        force_setattr(self, "dim", _checks.integer("dim", self.dim, 1, DIM_MAX))
        _check_kind("optimizer", self.optimizer, Optimizer)
        _check_kind("initializer", self.initializer, Initializer)
        if self.admission is not None:
            _check_kind("admission", self.admission, Admission)
        if self.evict_after is not None:
            steps = _checks.integer("evict_after", self.evict_after, 1, _EVICT_AFTER_MAX)
            force_setattr(self, "evict_after", steps)
        for size in self.shape or ():
            _checks.integer("each size in a dense parameter's shape", size, 1)
        if self.shape and (
            len(self.shape) > _AXES_MAX or math.prod(self.shape) > _PIECES_MAX * self.dim
        ):
            raise ValueError(
                f"a dense parameter has at most {_AXES_MAX} axes and {_PIECES_MAX:,} pieces"
            )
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
