"""The forms in which modules are given ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import stepwire as sw
from stepwire.torch.modules._lookup import offsets_of
from stepwire.torch.modules._stand_ins import Switch


def as_ids(input: Any, switcher: Switch) -> Tensor:
    """Ids that are not on a device yet go to that of the switch."""
    if not isinstance(input, Tensor):
        return torch.tensor(sw.as_keys(input).view(np.int64), device=switcher.tensor.device)
    if input.is_floating_point() or input.is_complex() or input.dtype == torch.bool:
        raise TypeError(f"ids must be integers or strings, not {input.dtype}")
    if input.is_nested and input.layout != torch.jagged:
        raise TypeError("nested ids must have layout=torch.jagged")
    return input.values() if input.is_nested else input


def flat_ids(ids: Tensor) -> NDArray[np.int64]:
    return np.ascontiguousarray(ids.numpy(force=True).reshape(-1), np.int64)


class Features(NamedTuple):
    """A batch's columns, one after another."""

    names: tuple[str, ...]
    ids: Tensor
    values: NDArray[np.int64]  # The ids, on the host.
    starts: NDArray[np.int64]
    lengths: Any  # The bags' lengths are in one tensor, or in one for each column.
    offsets: NDArray[np.int64] | None  # The bags have offsets only if every column has as many.
    weights: Tensor | None
    shapes: list[tuple[int, ...]] | None = None  # Columns that came apart have shapes.

    @property
    def device(self) -> torch.device:
        return self.ids.device


def check_has(given: Sequence[str], wanted: Sequence[str]) -> None:
    if missing := set(wanted).difference(given):
        raise KeyError(f"the batch has no feature {min(missing)!r}; it has {list(given)}")


def read_features(given: Any, wanted: Sequence[str], switcher: Switch) -> Features:
    if hasattr(given, "variable_stride_per_key"):
        if not given.variable_stride_per_key():
            return _read_keyed(given, switcher)
        given = given.to_dict()
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a dict of features or a KeyedJaggedTensor, not {type(given)}")
    check_has(list(given), wanted)
    ids, lengths, weights = zip(*(_read_column(given[n], switcher) for n in wanted), strict=True)
    values = flat_ids(all_ids := torch.cat([each.reshape(-1) for each in ids]))
    starts, offsets = np.cumsum([0, *(each.numel() for each in ids)]), None
    if len({len(each) for each in lengths}) == 1:
        offsets = offsets_of(flat_ids(torch.cat(lengths)), len(values))
    joined = None
    if any(each is not None for each in weights):
        ones = (torch.ones(each.numel(), device=each.device) for each in ids)
        joined = torch.cat(
            [o if w is None else w.reshape(-1) for w, o in zip(weights, ones, strict=True)]
        )
    shapes = [tuple(each.shape) for each in ids]
    return Features(tuple(wanted), all_ids, values, starts, lengths, offsets, joined, shapes)


def _read_keyed(given: Any, switcher: Switch) -> Features:
    names, ids, lengths = tuple(given.keys()), as_ids(given.values(), switcher), given.lengths()
    values, sizes = flat_ids(ids), lengths.contiguous().numpy(force=True)
    offsets = offsets_of(sizes if sizes.dtype == np.int32 else sizes.astype(np.int64), len(values))
    starts = offsets[np.arange(len(names) + 1) * (len(sizes) // max(len(names), 1))]
    return Features(names, ids, values, starts, lengths, offsets, given.weights_or_none())


def _read_column(given: Any, switcher: Switch) -> tuple[Tensor, Tensor, Tensor | None]:
    if hasattr(given, "weights_or_none"):
        given = given.values(), given.lengths(), given.weights_or_none()
    if isinstance(given, tuple):
        if len(given) not in (2, 3):
            raise ValueError("a feature in a tuple is (ids, lengths) or (ids, lengths, weights)")
        ids = as_ids(given[0], switcher)
        lengths = torch.as_tensor(given[1], device=ids.device).reshape(-1)
        if lengths.is_floating_point() or lengths.sum() != ids.numel():
            raise ValueError(f"lengths must be integers that add up to the {ids.numel():,} ids")
        return ids, lengths, given[2] if len(given) == 3 else None
    ids = as_ids(given, switcher)
    if isinstance(given, Tensor) and given.is_nested:
        return ids, given.offsets().diff(), None  # type: ignore[attr-defined]
    if not ids.dim():
        raise ValueError("a feature needs an axis for the batch")
    return ids, torch.full((len(ids),), ids.shape[1:].numel(), device=ids.device), None
