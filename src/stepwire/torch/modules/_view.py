"""`module.weight`, for a table that was a real weight.

The view has no rows. Each operation pulls those that it needs, and runs on a plain tensor. A result
that shares that tensor's memory is an excerpt, whose edits go back to the table.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from stepwire.torch.modules._backward import backward_into, no_autograd_grad, recorded
from stepwire.torch.modules._gradient import name_of, on_host
from stepwire.torch.modules._reading import trained_of
from stepwire.torch.modules._tracing import check_not_traced, stop_capture, uncompiled
from stepwire.torch.modules._weight import Keys, Weight

NEEDS_NO_ROWS = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"),
    *("dtype", "device", "layout", "element_size", "nbytes", "get_device"),
    *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_floating_point"),
    *("is_complex", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
}
OF_THE_OBJECT = {"__hash__", "grad_fn", "is_leaf", "stride", "is_contiguous"}


class _Storage:
    """What aliases of a weight share. After `weight.data = other` they keep its old values."""

    rows: Tensor | None = None

    @staticmethod
    def in_use(weight: Weight) -> "_Storage | None":
        return _STORAGES[weight]() if weight in _STORAGES else None

    @classmethod
    def of(cls, weight: Weight) -> "_Storage":
        _STORAGES[weight] = weakref.ref(storage := cls.in_use(weight) or cls())
        return storage


_STORAGES = weakref.WeakKeyDictionary[Weight, weakref.ref[_Storage]]()


class _Pulled:
    """Some of a table's rows in a plain tensor, which follows this process's changes to them."""

    def __init__(self, weight: Weight, keys: Keys, is_trained: bool) -> None:
        self.weight, self._keys, self.storage = weight, keys, _Storage.of(weight)
        switch = weight.switcher.tensor
        if is_trained and weight.trainer is not None:
            weight.trainer.is_step_due = True
        with torch.inference_mode(False):  # An inference tensor would not count its edits.
            pulled = torch.from_numpy(weight.pull(keys, is_trained))
            self.rows = pulled.to(switch.device, switch.dtype)
        self._as_of: tuple[int, int] | None = self._now()
        if is_trained:
            [self.rows] = recorded(
                [weight], [True], switch, [self.rows], lambda g: [(keys, on_host(g).numpy().copy())]
            )

    def _now(self) -> tuple[int, int]:
        return self.weight.changes_seen, self.weight.own_edits

    def refresh(self) -> None:
        if (old := self.storage.rows) is not None:
            self.rows.data.copy_(old[self._keys])
        elif self._as_of != self._now():
            self.rows.data.copy_(torch.from_numpy(self.weight.pull(self._keys)))
            self._as_of = self._now()

    def write_back(self) -> None:
        if (old := self.storage.rows) is not None:
            old[self._keys] = self.rows.detach()
            return
        self._as_of = None  # If the edit is refused, the next use undoes it here too.
        edit(self.weight, self._keys, self.rows)
        self._as_of = self._now()

    def shares_memory_with(self, result: Tensor) -> bool:
        is_dense = result.layout == torch.strided and not result.is_nested
        return is_dense and torch._C._is_alias_of(result, self.rows)  # type: ignore[attr-defined]


def edit(weight: Weight, keys: Keys, values: Tensor) -> None:
    if weight.trainer is not None and weight.trainer.world > 1:
        raise RuntimeError(
            f"each rank would edit the one table {weight.name!r}; edit the weight before "
            "distribute(), use load_state_dict(), or have one rank call module.table.assign()"
        )
    weight.write(keys, values)


class _Remote(Tensor):
    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = name_of(func), args[0] if args else None
        if func is torch.autograd.grad and any(type(each) is WeightView for each in args[1]):
            raise no_autograd_grad()
        if func is Tensor.backward and kwargs["inputs"] is not None:
            # The inputs must stay views, since a pull of their rows is in no graph.
            return torch.autograd.backward(args, kwargs.pop("gradient"), **kwargs)
        if func is torch.autograd.backward and kwargs["inputs"]:
            return backward_into(*args, **kwargs)
        if type(first) is WeightView:
            if name in OF_THE_OBJECT:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs or {})
            if name in NEEDS_NO_ROWS and not any(isinstance(a, _Remote) for a in args[1:]):
                return func(first.like, *args[1:], **kwargs or {})
            if name in ("__getitem__", "__setitem__"):
                args = (*first.narrowed(args[1]), *args[2:])
        return _call(func, args, kwargs or {})

    def plain(self) -> Tensor:
        with torch.no_grad():
            return torch.clone(self)

    def numpy(self, *, force: bool = False) -> Any:
        """The array is read-only, since no edit of it would be noticed."""
        array = _call(Tensor.numpy, (self,), {"force": force})
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return (
            np.array(self.numpy(), dtype, copy=copy or None)
            if copy
            else np.asarray(self.numpy(), dtype)
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class Excerpt(_Remote):
    pulled: _Pulled
    viewed: Tensor

    @classmethod
    def of(cls, pulled: _Pulled, inner: Tensor) -> "Excerpt":
        excerpt = inner.as_subclass(cls)
        excerpt.pulled, excerpt.viewed = pulled, inner
        return excerpt


class WeightView(_Remote):
    weight: Weight
    is_detached: bool
    like: Tensor
    """A tensor with the weight's shape, dtype and device, and one element."""
    aliased: _Storage | None

    @classmethod
    def of(cls, weight: Weight, is_detached: bool = False) -> "WeightView":
        _watch_registrations()
        switch, shape = weight.switcher.tensor, (weight.size or 0, weight.dim)
        with torch.inference_mode(False):
            view: WeightView = Tensor._make_wrapper_subclass(
                # On any other device, `other.data = view` would leave `other` a null pointer.
                cls,
                shape,
                dtype=switch.dtype,
                device=torch.device("meta"),
                requires_grad=not is_detached,
            )
        view.weight, view.is_detached, view.like = (
            weight,
            is_detached,
            switch.detach().expand(shape),
        )
        view.aliased = _Storage.of(weight) if is_detached else None
        if not is_detached:
            view._is_param = True
            with torch._C.DisableTorchFunctionSubclass():
                view._backward_hooks = OrderedDict(
                    {0: functools.partial(_refuse_as_leaf, weight.name)}
                )
        return view

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Native code comes here, past `__torch_function__`."""
        with torch.no_grad():
            return _call(func, args, kwargs or {}, wraps=False)

    @property
    def slot(self) -> Tensor:
        return self.weight.slot

    def pull(self, keys: Keys | None = None) -> Excerpt:
        weight = self.weight
        check_not_traced(weight.name)
        weight.check_whole()
        is_trained = not self.is_detached and trained_of([weight])[0]
        pulled = _Pulled(weight, np.arange(len(self)) if keys is None else keys, is_trained)
        pulled.storage = self.aliased or pulled.storage
        return Excerpt.of(pulled, pulled.rows)

    def narrowed(self, index: Any) -> tuple[Excerpt, Any]:
        """The rows that an index can reach, and the same index into those."""
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, slice) and (first.step is None or first.step > 0):
            return self.pull(np.arange(*first.indices(len(self)))), (slice(None), *rest)
        is_ids = isinstance(first, Tensor) and first.dtype in (torch.int32, torch.int64)
        if not (is_ids or type(first) is int or isinstance(first, np.integer)):
            return self.pull(), index
        ids = np.asarray(first.numpy(force=True) if is_ids else first, np.int64)
        if ids.size and not -len(self) <= ids.min() <= ids.max() < len(self):
            raise IndexError(f"an index is out of range for a weight of {len(self):,} rows")
        keys, places = np.unique(ids % len(self), return_inverse=True)
        inner = torch.from_numpy(places.reshape(ids.shape)).to(first.device) if is_ids else 0
        return self.pull(keys), (inner, *rest)

    def detach(self) -> Tensor:
        view = WeightView.of(self.weight, is_detached=True)
        view.aliased = self.aliased or view.aliased
        return view

    def _set_data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise RuntimeError(
                f"table {self.weight.name!r} cannot take a weight of shape {tuple(values.shape)}; "
                "resize the module before distribute()"
            )
        self.weight.check_whole()
        storage = _Storage.in_use(self.weight)
        is_own = isinstance(values, Excerpt) and values.pulled.storage is storage
        old = None if is_own or storage is None else self.plain()
        edit(self.weight, np.arange(len(self)), values.detach().to(self.dtype, copy=True))
        if storage is not None and old is not None:
            storage.rows = old
            del _STORAGES[self.weight]

    data = property(detach, _set_data)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if not self.is_detached:
            self.weight.requires_grad_(mode)
        elif mode:
            raise _not_a_parameter(self.weight.name)
        return self

    requires_grad = property(
        lambda self: not self.is_detached and trained_of([self.weight], True)[0],
        lambda self, mode: self.requires_grad_(mode),
    )

    def _get_grad(self) -> Tensor | None:
        slot = self.weight.slot
        stop_capture(self.weight.name)
        return None if self.is_detached else slot.gradient.spread(len(self)).as_tensor(slot)

    def _set_grad(self, given: Tensor | None) -> None:
        self.weight.slot.gradient.spread(len(self), given is not None).set_tensor(given)

    grad = property(_get_grad, _set_grad)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        slot, size = self.weight.slot, len(self)
        return slot.register_hook(lambda rows: hook(rows.source.spread(size).as_tensor(slot)))  # type: ignore[attr-defined]

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        self.weight.slot.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self.weight) in memo:  # The whole model is being copied.
            return WeightView.of(memo[id(self.weight)], self.is_detached)
        return self.plain() if self.is_detached else nn.Parameter(self.plain(), self.requires_grad)


def view_of(weight: Weight) -> WeightView:
    view: WeightView | None = weight.view
    switch = weight.switcher.tensor
    if view is None or (view.dtype, view.device) != (switch.dtype, switch.device):
        vars(weight)["view"] = view = WeightView.of(weight)
    return view


def _call(func: Any, args: Any, kwargs: Any, wraps: bool = True) -> Any:
    used: list[tuple[Excerpt, int]] = []

    def opened(given: Any) -> Tensor:
        excerpt = given.pull() if isinstance(given, WeightView) else given
        excerpt.pulled.refresh()
        used.append((excerpt, _edits(excerpt.viewed)))
        return excerpt.viewed

    def closed(result: Tensor) -> Tensor:
        for excerpt, _ in used:
            if result is excerpt.viewed:
                return excerpt
            if type(result) is Tensor and excerpt.pulled.shares_memory_with(result):
                return Excerpt.of(excerpt.pulled, result)
        return result

    args, kwargs = tree_map_only(_Remote, opened, (args, kwargs))
    result = func(*args, **kwargs)
    for excerpt, edits in used:
        if _edits(excerpt.viewed) != edits:
            excerpt.pulled.write_back()
    is_wrapped = wraps and isinstance(result, Tensor | tuple)
    return (
        tree_map_only(Tensor, closed, result)
        if is_wrapped and type(result) is not torch.Size
        else result
    )


def _edits(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _refuse_as_leaf(table: str, _: Tensor) -> None:
    raise RuntimeError(
        f"the weight of table {table!r} has been given to a function with a backward of its own, "
        "whose gradient cannot reach the table; give it weight.clone()"
    )


def _not_a_parameter(table: str) -> RuntimeError:
    return RuntimeError(
        f"the rows of table {table!r} cannot become another parameter; tie the modules before "
        "distribute(), or copy them with weight.detach().clone() or copy.deepcopy(state)"
    )


@functools.cache
def _watch_registrations() -> None:
    def refuse(module: nn.Module, name: str, parameter: Any) -> None:
        if isinstance(parameter, WeightView):
            raise _not_a_parameter(parameter.weight.name)
        if isinstance(parameter, Excerpt):
            raise _not_a_parameter(parameter.pulled.weight.name)

    register_module_parameter_registration_hook(refuse)
