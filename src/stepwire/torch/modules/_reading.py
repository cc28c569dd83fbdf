"""How a module reads its tables in a forward."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwire.torch.modules import _fetching
from stepwire.torch.modules._backward import recorded
from stepwire.torch.modules._fetching import Ids, Prefetch
from stepwire.torch.modules._gradient import Arrays, host_floats, on_host
from stepwire.torch.modules._lookup import Lookup
from stepwire.torch.modules._stand_ins import Switch
from stepwire.torch.modules._weight import Weight


class Read:
    """The rows of one forward. `trained` says for which of the weights it keeps a gradient."""

    def __init__(
        self, lookup: Lookup, weights: Sequence[Weight], trained: list[bool], switch: Tensor
    ) -> None:
        self.lookup, self._weights, self._trained, self._switch = lookup, weights, trained, switch

    def pooled(
        self,
        offsets: NDArray[np.int64] | None,
        weights: NDArray[np.float32] | None,
        shape: tuple[int, ...] | None = None,
    ) -> Tensor:
        """Pools the rows on the CPU, as `Lookup.pool` does."""
        lookup = self.lookup

        def by_table(gradient: Tensor) -> list[Arrays]:
            return lookup.by_table(lookup.unpool(gradient.numpy(force=True), offsets, weights))

        result = lookup.pool(offsets, weights)
        shaped = torch.from_numpy(result if shape is None else result.reshape(shape))
        return self._recorded([shaped], by_table)[0]

    def gathered(self, dims: list[int]) -> Sequence[Tensor]:
        """Returns, for each feature, the row of each of its ids, on the CPU."""
        lookup = self.lookup

        def by_table(*gradients: Tensor) -> list[Arrays]:
            return lookup.by_table(lookup.unpool(_joined(gradients).numpy(), None, None))

        shapes = [(count, dim) for (_, count), dim in zip(lookup.spans(), dims, strict=True)]
        pieces = _pieces(lookup.pool(None, None), shapes)
        return self._recorded(list(map(torch.from_numpy, pieces)), by_table)

    def rows(
        self, device: torch.device, dtype: torch.dtype, untrained: int | None = None
    ) -> Sequence[Tensor]:
        """Returns each table's rows, for torch's operations. Row `untrained` gets no gradient."""
        lookup = self.lookup

        def by_table(*gradients: Tensor) -> list[Arrays]:
            found = lookup.by_table(on_host(_joined(gradients)).numpy())
            if untrained is None:
                return found
            return [(np.delete(k, untrained), np.delete(rows, untrained, 0)) for k, rows in found]

        whole = torch.from_numpy(lookup.all_rows).to(device, dtype)
        return self._recorded(_pieces(whole, [r.shape for r in lookup.rows.values()]), by_table)

    def places(self, device: torch.device) -> list[Tensor]:
        """Returns, for each feature, where its ids are among its table's rows."""
        places = torch.from_numpy(self.lookup.places).to(device, torch.int64)
        return [places[start : start + count] for start, count in self.lookup.spans()]

    def _recorded(
        self, results: list[Tensor], by_table: Callable[..., list[Arrays]]
    ) -> Sequence[Tensor]:
        return recorded(self._weights, self._trained, self._switch, results, by_table)


def _pieces(flat: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return [flat[a:b].reshape(shape) for (a, b), shape in zip(bounds, shapes, strict=True)]


def _joined(gradients: Sequence[Tensor]) -> Tensor:
    """Copies even a single gradient, since autograd may go on to use that tensor."""
    return torch.cat([each.detach().reshape(-1) for each in gradients])


class Reader:
    """Reads one module's tables, and keeps that module's prefetches."""

    def __init__(self) -> None:
        self._waiting: list[Prefetch] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)()

    def read(self, weights: Sequence[Weight], switcher: Switch, ids: Ids, pinned: bool) -> Read:
        trained = trained_of(weights)
        is_training = True in trained
        for trainer in {weight.trainer for weight in weights}:
            if trainer is None:
                for weight in weights:
                    weight.check_current()
            else:
                weights[0].check_current()
                trainer.catch_up()
                trainer.is_step_due |= is_training
        for ahead in self._waiting:
            if ahead.is_training == is_training and ahead.ids.is_like(ids):
                return Read(ahead.take(), weights, trained, switcher.tensor)
        lookup = _look_up(weights, ids, pinned)
        _fetching.pull(_fetching.sources(weights, lookup, is_training))
        return Read(lookup, weights, trained, switcher.tensor)

    def expect(self, weights: Sequence[Weight], ids: Ids, pinned: bool) -> Prefetch:
        ids = Ids(ids.layout, ids.values.copy(), ids.starts)
        lookup = _look_up(weights, ids, pinned)
        return Prefetch(self._waiting, weights, ids, lookup, True in trained_of(weights))


def trained_of(weights: Sequence[Weight], in_any_mode: bool = False) -> list[bool]:
    if not (in_any_mode or torch.is_grad_enabled()):
        return [False] * len(weights)
    with torch._C.DisableTorchFunctionSubclass():
        return [
            each.slot.requires_grad and (each.switcher is not each or each.tensor.requires_grad)
            for each in weights
        ]


def _look_up(weights: Sequence[Weight], ids: Ids, pinned: bool) -> Lookup:
    if pinned:
        return Lookup(*ids, lambda floats: host_floats((floats,), True).numpy())
    # A few rows are copied anyway, and a plain array is quicker to make.
    empty = weights[0].client.empty
    return Lookup(*ids, lambda n: np.empty(n, np.float32) if n < 2048 else empty(n))
