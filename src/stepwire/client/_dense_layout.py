"""Cuts a dense parameter's array into the rows of a table, and joins them again."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwire.client.rpc._route import name_table
from stepwire.wire._arrays import as_floats

Rows = dict[str, NDArray[np.float32]]


class DenseLayout:
    """Turns an array into rows, with zeros after its end, and back."""

    def __init__(self, shape: tuple[int, ...], dim: int) -> None:
        self.shape, self._size, self._dim = shape, math.prod(shape), dim
        self.pieces = -(-self._size // dim)

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        """The keys are made late, as a server may have given a shape that its rows do not fill."""
        return np.arange(self.pieces, dtype=np.uint64)

    def cut(self, name: str, values: ArrayLike) -> NDArray[np.float32]:
        array = as_floats(values)
        if array.shape != self.shape:
            raise ValueError(f"{name} must have shape {self.shape}, not {array.shape}")
        padding = -self._size % self._dim
        return (np.pad(array.ravel(), (0, padding)) if padding else array).reshape(-1, self._dim)

    def join(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return rows.ravel()[: self._size].reshape(self.shape)


class DenseNames:
    """Puts the keys and rows of dense parameters in place of their whole arrays, and back."""

    def __init__(self, layouts: dict[str, DenseLayout]) -> None:
        self._layouts = layouts

    def keys(self, given: Any, out: Any) -> tuple[Any, Any]:
        """Returns the keys to pull, and the `out` for that pull."""
        if not (dense := self._among(given)):
            return given, out
        for name, layout in dense.items():
            if given[name] is not None:
                raise ValueError(f"{name!r} is dense, and is pulled whole; give None for its keys")
            target = out.get(name) if isinstance(out, Mapping) else None
            if target is not None and not _can_hold(target, layout.shape):
                raise ValueError(
                    f"out[{name!r}] must be a writable float32 array of shape {layout.shape}"
                )
        if isinstance(out, Mapping):
            out = {name: array for name, array in out.items() if name not in dense}
        return {**given, **{name: layout.keys for name, layout in dense.items()}}, out

    def rows(self, pulled: Rows, out: Mapping[str, Any] | None) -> Rows:
        if not (dense := self._among(pulled)):
            return pulled
        whole = {name: layout.join(pulled[name]) for name, layout in dense.items()}
        for name in whole:
            if out and (target := out.get(name)) is not None:
                np.copyto(target := np.asarray(target), whole[name])
                whole[name] = target
        return pulled | whole

    def batches(self, given: Any) -> Any:
        cut = {}
        for name, layout in self._among(given).items():
            try:
                if _is_a_pair(given[name], layout.shape):
                    raise TypeError("it is dense, so give its gradient alone, with no keys")
                cut[name] = layout.keys, layout.cut("grad", given[name])
            except (TypeError, ValueError) as fault:
                name_table(fault, name)
                raise
        return {**given, **cut} if cut else given

    def _among(self, given: Any) -> dict[str, DenseLayout]:
        if not self._layouts or not isinstance(given, Mapping):
            return {}
        return {name: self._layouts[name] for name in given if name in self._layouts}


def _is_a_pair(given: Any, shape: tuple[int, ...]) -> bool:
    """Whether `given` looks like keys and gradients, and not like an array typed as a tuple."""
    return isinstance(given, tuple) and len(given) == 2 and np.shape(given[1]) != shape[1:]


def _can_hold(target: Any, shape: tuple[int, ...]) -> bool:
    array = np.asarray(target) if hasattr(target, "__array__") else np.empty(0, bool)
    return array.dtype == np.float32 and array.shape == shape and array.flags.writeable
