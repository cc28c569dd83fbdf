"""A table's gradient on this rank, as two arrays that become a tensor only on demand."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwire.torch.modules._lookup import Layout, Lookup
from stepwire.torch.modules._tracing import uncompiled

Arrays = tuple[NDArray[np.int64], NDArray[np.float32]]

# These functions give another result for a rank's share than for the ranks' joint gradient.
_NOT_LINEAR = ("norm", "clamp", "clip", "sign")
_BY_POSITION = ("__getitem__", "__setitem__", "index_fill_", "index_select", "index_add_", "narrow")


def host_floats(shape: tuple[int, ...], pinned: bool) -> Tensor:
    """Returns float32 on the CPU, whatever torch's default device and dtype are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=pinned)


def on_host(values: Tensor) -> Tensor:
    """Returns the values as float32 that the client can send."""
    if values.is_cuda:
        return host_floats(values.shape, pinned=True).copy_(values)
    return values.to("cpu", torch.float32)


def merged(keys: NDArray[np.int64], rows: NDArray[np.float32]) -> Arrays:
    """Returns each key once, with the sum of its rows."""
    layout = Layout([("", rows.shape[1])], [(0, 0, False)])
    lookup = Lookup(layout, keys, np.array([0, len(keys)]), lambda n: np.empty(n, np.float32))
    return lookup.by_table(lookup.unpool(rows, None, None))[0]


def name_of(function: Any) -> str:
    """Returns the name of a torch function, or of the property that it reads."""
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


class Gradient:
    """One row for each key. There is none until a backward reaches the table, even with no id."""

    def __init__(self, table: str, dim: int) -> None:
        self.table, self.dim = table, dim
        self.hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]] = OrderedDict()
        self.is_share = False  # Whether DDP averages the model's other gradients.
        # An optimizer that steps in backward sets this callback, and leaves no gradient to see.
        self.before_backward: Callable[[], None] | None = None
        self._arrays: Arrays | None = None
        self._tensor: _Rows | None = None  # While the tensor exists, it has the true rows.
        self._version = 0
        self._is_spread = False  # There is a row for every id, and those of zeros are absent.
        self._unhooked: tuple[int, Gradient] | None = None  # The running backward's id and sum.

    def get(self) -> Arrays | None:
        if self._tensor is None or self._arrays is None:
            return self._arrays
        keys, rows = self._arrays[0], self._tensor.as_subclass(Tensor).detach()
        # Rows that zero_grad(set_to_none=False) has wiped are absent, or Adam would move them.
        may_be_edited = self._version < 0 or rows._version != self._version
        if not len(keys) or (may_be_edited and not rows.any()):
            return self.nothing()
        values = on_host(rows).numpy()
        return (keys[(kept := values.any(1))], values[kept]) if self._is_spread else (keys, values)

    def spread(self, size: int, is_needed: bool = False) -> "Gradient":
        """Gives the gradient the shape of a weight, if there is one or it `is_needed`."""
        if (
            self._is_spread
            or self.before_backward
            or ((held := self.get()) is None and not is_needed)
        ):
            return self
        keys, rows = held or self.nothing()
        if len(keys) and not 0 <= keys.min() <= keys.max() < size:
            raise RuntimeError(
                f"the gradient of table {self.table!r} has ids past the weight's {size:,} rows; "
                "use the gradients of module.parameters(), which have the batch's rows"
            )
        self._arrays, self._tensor = (np.arange(size), np.zeros((size, self.dim), np.float32)), None
        self._arrays[1][keys], self._is_spread = rows, True
        return self

    def clear(self, set_to_none: bool = True) -> None:
        self._arrays = None if set_to_none or self._arrays is None else self.nothing()
        self._tensor, self._is_spread = None, False

    def detach(self) -> None:
        """Copies the rows, so that what get() has given out no longer changes."""
        if (held := self.get()) is not None:
            self._arrays, self._tensor, self._is_spread = (held[0], held[1].copy()), None, False

    def record(self, arrays: Arrays, slot: Tensor) -> None:
        """Takes over what a backward has found for one lookup."""
        if self.before_backward is not None:
            self.before_backward()
        if not self.hooks:
            self._add(arrays)
            return
        task = torch._C._current_graph_task_id()
        if self._unhooked is None or self._unhooked[0] != task:
            whole = Gradient(self.table, self.dim)
            self._unhooked, engine = (task, whole), torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._add_hooked(whole, slot))
        self._unhooked[1]._add(arrays)

    def as_tensor(self, slot: Tensor) -> Tensor | None:
        if self._arrays is None or self.before_backward is not None:
            return None
        if self._tensor is None:
            keys, rows = self._arrays
            # Some norms cannot be taken of an empty tensor.
            rows = rows if len(keys) else np.zeros((1, self.dim), np.float32)
            with torch.inference_mode(False):  # An inference tensor would not count its edits.
                values = torch.from_numpy(rows).to(slot.device, slot.dtype)
                self._tensor = _Rows.of(values, self, keys)
            self._version = self._tensor._version
        return self._tensor

    def set_tensor(self, given: Tensor | None) -> None:
        if self.before_backward is not None:
            return
        if given is None:
            self.clear()
            return
        is_known = isinstance(given, _Rows) and given.source.table == self.table
        keys = given.ids if is_known else (self._arrays or self.nothing())[0]  # type: ignore[attr-defined]
        if given.shape == (max(len(keys), 1), self.dim):
            self._is_spread &= len(keys) == len((self._arrays or self.nothing())[0])
            self._arrays = keys, self.nothing()[1]
            self._tensor, self._version = _Rows.of(given, self, keys), -1
        elif not given.any():
            self._arrays, self._tensor, self._is_spread = self.nothing(), None, False
        else:
            raise _other_ids(self.table)

    def nothing(self) -> Arrays:
        return np.empty(0, np.int64), np.empty((0, self.dim), np.float32)

    def _add(self, arrays: Arrays) -> None:
        if self._arrays is not None and (held := self.get()) is not None and len(held[0]):
            arrays = merged(np.append(held[0], arrays[0]), np.concatenate([held[1], arrays[1]]))
        self._arrays, self._tensor, self._is_spread = arrays, None, False

    def _add_hooked(self, whole: "Gradient", slot: Tensor) -> None:
        """A hook sees what all the lookups of one backward add up to, as on a plain weight."""
        self._unhooked = None
        for hook in self.hooks.values():
            if (rows := whole.as_tensor(slot)) is not None and (new := hook(rows)) is not None:
                whole.set_tensor(new)
        self._add(whole.get() or self.nothing())


class _Rows(Tensor):
    """Rows know their ids, as does what is computed from them, so batches cannot be mixed."""

    source: Gradient
    ids: NDArray[np.int64]

    @classmethod
    def of(cls, values: Tensor, source: Gradient, ids: NDArray[np.int64]) -> "_Rows":
        with torch._C.DisableTorchFunctionSubclass():
            rows = values.as_subclass(cls)
        rows.source, rows.ids = source, ids
        return rows

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        operands = list(tensors_in((*args, *kwargs.values())))
        first, *others = (each for each in operands if isinstance(each, cls))
        if first.source.is_share and any(word in name for word in _NOT_LINEAR):
            raise RuntimeError(
                f"each rank holds only its share of a table's gradient, so {name} would not give "
                "what it does for the ranks' mean; use optimizer.clip_grad_norm_()"
            )
        if name == "all_reduce":
            raise RuntimeError(
                f"the servers reduce the gradient of table {first.source.table!r}; leave out the "
                "parameters with '_remote.' in their names"
            )
        if name in ("data", "numpy"):  # An edit through these leaves the tensor's version alone.
            first.source._version = -1
        if name in _BY_POSITION and args[0] is first and not first.source._is_spread:
            first._check_index(name, args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            first._check_operands(others, operands)
            result = func(*args, **kwargs)
            is_rows = type(result) is Tensor and result.shape == first.shape and name != "_base"
            return cls.of(result, first.source, first.ids) if is_rows else result

    def _check_index(self, name: str, given: Any) -> None:
        """A row's position here is not its id."""
        index = (
            given[0][0]
            if given and isinstance(given[0], tuple) and given[0]
            else given and given[0]
        )
        is_mask = isinstance(index, _Rows) or index is Ellipsis
        if not (
            name.endswith("item__")
            and (is_mask or (isinstance(index, slice) and index == slice(None)))
        ):
            raise RuntimeError(
                f"this gradient of table {self.source.table!r} has only the batch's rows, so it "
                "cannot be indexed by id; use module.weight.grad"
            )

    def _check_operands(self, rows: list["_Rows"], operands: list[Any]) -> None:
        table = self.source.table
        if any(
            each.source is self.source and not np.array_equal(each.ids, self.ids) for each in rows
        ):
            raise _other_ids(table)
        others = (each for each in operands if not isinstance(each, _Rows))
        if any(isinstance(each, Tensor) and each.shape == (0, self.source.dim) for each in others):
            raise RuntimeError(
                f"the gradient of table {table!r} cannot be combined with its weight, which is on "
                "the servers; give the table's optimizer a weight_decay, and use optimizer.step()"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _other_ids(table: str) -> RuntimeError:
    return RuntimeError(
        f"a gradient of table {table!r} has a row for each id of its own batches, and cannot be "
        "mixed with other rows; to add gradients up, call backward() again without zero_grad()"
    )
