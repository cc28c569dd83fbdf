"""The forms in which modules are given ids. Each part of a batch is used, checked or refused."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import stepwire as sw
from stepwire.torch.modules._lookup import offsets_of
from stepwire.torch.modules._stand_ins import Switch

Counts = NDArray[np.int64]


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
    starts: Counts  # Where each column's ids start, and the last ends.
    lengths: Tensor  # Each bag's.
    offsets: Counts  # Where each bag's ids start, and the last ends.
    first_bags: Counts  # Where each column's bags start, and the last ends.
    is_even: bool  # Every column has as many bags.
    weights: Tensor | None
    inverse: dict[str, Tensor] | None = None  # Which of a column's bags each sample has.
    shapes: list[tuple[int, ...]] | None = None  # Columns that came apart have shapes.

    @property
    def device(self) -> torch.device:
        return self.ids.device

    def spans(self, name: str) -> tuple[slice, slice]:
        """A column's ids, and its bags."""
        at = self.names.index(name)
        return slice(*self.starts[at : at + 2].tolist()), slice(
            *self.first_bags[at : at + 2].tolist()
        )


def check_has(given: Sequence[str], wanted: Sequence[str]) -> None:
    if missing := set(wanted).difference(given):
        raise KeyError(f"the batch has no feature {min(missing)!r}; it has {list(given)}")
    if len(set(given)) < len(given):
        raise ValueError(f"the batch has a feature twice, in {list(given)}; name each once")


def is_keyed(given: Any) -> bool:
    return hasattr(given, "variable_stride_per_key")


def read_features(given: Any, wanted: Sequence[str], switcher: Switch) -> Features:
    if is_keyed(given):
        return _read_keyed(given, switcher)
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a dict of features or a KeyedJaggedTensor, not {type(given)}")
    check_has(list(given.keys()), wanted)
    ids, lengths, weights = zip(*(_read_column(given[n], switcher) for n in wanted), strict=True)
    values = flat_ids(all_ids := torch.cat([each.reshape(-1) for each in ids]))
    offsets = _offsets(all_lengths := torch.cat(lengths), len(values))
    first_bags, is_even = np.cumsum([0, *map(len, lengths)]), len(set(map(len, lengths))) == 1
    joined = None
    if any(each is not None for each in weights):
        ones = (torch.ones(each.numel(), device=each.device) for each in ids)
        joined = torch.cat([o if w is None else w for w, o in zip(weights, ones, strict=True)])
    starts, shapes = offsets[first_bags], [tuple(each.shape) for each in ids]
    columns = all_ids, values, starts, all_lengths, offsets, first_bags, is_even, joined
    return Features(tuple(wanted), *columns, shapes=shapes)


def _offsets(lengths: Tensor, ids: int) -> Counts:
    sizes = lengths.contiguous().numpy(force=True)
    if sizes.dtype.kind not in "iu" and len(sizes):
        raise ValueError(f"lengths must be integers, not {lengths.dtype}")
    offsets = offsets_of(sizes if sizes.dtype == np.int32 else sizes.astype(np.int64), ids)
    if offsets[-1] != ids:
        raise ValueError(
            f"the lengths add up to {offsets[-1]:,}, and there are {ids:,} ids; cut the ids of a "
            "bag when you shorten its length"
        )
    return offsets


def _read_keyed(given: Any, switcher: Switch) -> Features:
    names, ids, lengths = tuple(given.keys()), as_ids(given.values(), switcher), given.lengths()
    values, lengths = flat_ids(ids), lengths if lengths.dim() == 1 else lengths.reshape(-1)
    offsets = _offsets(lengths, len(values))
    if given.variable_stride_per_key():
        first_bags, is_even = np.cumsum([0, *given.stride_per_key()]), False
    else:
        bags = given._stride_per_key[0] if given._stride_per_key else given.stride()
        first_bags, is_even = np.arange(len(names) + 1) * bags, True
    if len(first_bags) != len(names) + 1 or first_bags[-1] != len(offsets) - 1:
        raise ValueError(
            f"the batch has {len(offsets) - 1:,} lengths, which its stride does not share out "
            f"among its {len(names)} keys; give every key a length for each sample"
        )
    starts = offsets[first_bags]
    _check_agrees("offsets", given.offsets_or_none(), offsets)
    _check_agrees("offset_per_key", given.offset_per_key_or_none(), starts)
    if (stated := given.length_per_key_or_none()) is not None:
        _check_agrees("length_per_key", stated, starts[1:] - starts[:-1])
    inverse = None
    if (listed := given.inverse_indices_or_none()) is not None:
        inverse = dict(zip(listed[0], listed[1].long(), strict=True))
        for name, bags in zip(names, np.diff(first_bags).tolist(), strict=True):
            if len(own := inverse.get(name, ids[:0])) and not 0 <= own.min() <= own.max() < bags:
                raise ValueError(
                    f"the batch's inverse_indices must be below the {bags:,} bags of {name!r}; "
                    "give each sample the number of its bag"
                )
    weights = _checked_weights(given.weights_or_none(), len(values))
    return Features(
        names, ids, values, starts, lengths, offsets, first_bags, is_even, weights, inverse
    )


def _check_agrees(part: str, stated: Any, implied: Counts) -> None:
    if stated is None:
        return
    is_list = isinstance(stated, list)
    if not (stated == implied.tolist() if is_list else np.array_equal(flat_ids(stated), implied)):
        raise ValueError(
            f"the batch's {part} and its lengths describe different bags; build it anew from its "
            "values and lengths alone"
        )


def _checked_weights(weights: Any, ids: int) -> Tensor | None:
    if weights is not None and (weights := torch.as_tensor(weights).reshape(-1)).numel() != ids:
        raise ValueError(f"there are {len(weights):,} weights for {ids:,} ids; give one for each")
    return weights  # type: ignore[no-any-return]


def _read_column(given: Any, switcher: Switch) -> tuple[Tensor, Tensor, Tensor | None]:
    offsets = None
    if hasattr(given, "weights_or_none"):
        offsets = given.offsets_or_none()
        given = given.values(), given.lengths(), given.weights_or_none()
    # A DataLoader gives a batch of strings as a tuple.
    if isinstance(given, tuple) and given and not np.isscalar(given[0]):
        if len(given) not in (2, 3):
            raise ValueError("a feature in a tuple is (ids, lengths) or (ids, lengths, weights)")
        ids = as_ids(given[0], switcher)
        lengths = torch.as_tensor(given[1], device=ids.device).reshape(-1)
        _check_agrees("offsets", offsets, _offsets(lengths, ids.numel()))
        return ids, lengths, _checked_weights(given[2] if len(given) == 3 else None, ids.numel())
    ids = as_ids(given, switcher)
    if isinstance(given, Tensor) and given.is_nested:
        lengths = given.offsets().diff() if given.lengths() is None else given.lengths()  # type: ignore[attr-defined]
        _check_agrees("offsets", given.offsets(), _offsets(lengths, ids.numel()))  # type: ignore[attr-defined]
        return ids, lengths, None
    if not ids.dim():
        raise ValueError("a feature needs an axis for the batch")
    return ids, torch.full((len(ids),), ids.shape[1:].numel(), device=ids.device), None
