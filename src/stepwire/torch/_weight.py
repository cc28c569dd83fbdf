"""What stands in for an embedding's weight: it fetches a batch's rows and keeps their gradient."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire.torch._gradient import Gradient
from stepwire.torch._tracing import uncompiled


def _host_floats(shape: tuple[int, ...], pinned: bool) -> Tensor:
    """Whatever torch's default device and dtype are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=pinned)


def on_host(values: Tensor) -> Tensor:
    """As float32 that the client can send."""
    if values.is_cuda:
        return _host_floats(values.shape, pinned=True).copy_(values)
    return values.to("cpu", torch.float32)


def sharing_deepcopy(original: Any, memo: dict[int, Any], **fresh: Any) -> Any:
    """Shares the table. It has no session, unless an optimizer is copied along with it."""
    memo[id(original)] = twin = object.__new__(type(original))
    fresh |= {"table": original.table, "session": None}
    copied = {name: value for name, value in vars(original).items() if name not in fresh}
    vars(twin).update(copy.deepcopy(copied, memo), **fresh)
    return twin


def cannot_pickle(table: sw.Table | sw.Dense) -> TypeError:
    return TypeError(
        f"the model cannot be pickled, because {table.name!r} is on the servers; save its "
        "state_dict(), and the tables with client.save(), and build it anew in another process"
    )


class Lookup:
    """A batch of ids, as its distinct keys and each id's place among them."""

    def __init__(self, ids: Tensor) -> None:
        keys, self.places = torch.unique(ids, return_inverse=True)
        self.keys: Tensor = keys.cpu()

    def buffer(self, dim: int) -> Tensor:
        return _host_floats((len(self.keys), dim), pinned=self.places.is_cuda)


@dataclass(eq=False)
class _Prefetch:
    ids: Tensor
    lookup: Lookup
    sent: tuple[Tensor, sw.PendingPull] | None = None
    has_met_a_step: bool = False


class _Recorded(torch.autograd.Function):
    """Makes rows part of the graph, and hands their gradient to `record`."""

    @staticmethod
    def forward(
        context: Any, switch: Tensor, rows: list[Tensor], record: Callable[[Tensor], None]
    ) -> Tensor:
        context.switch, context.record = switch, record
        return rows.pop()

    @staticmethod
    @uncompiled
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        try:
            torch._C._will_engine_execute_node(context.next_functions[0][0])
        except RuntimeError:  # The engine is about to return the switch's gradient, not keep it.
            raise RuntimeError(
                "torch.autograd.grad cannot return a table's gradient; call backward(), or ask "
                "for that of the module's output, or of the other parameters"
            ) from None
        context.record(gradient.detach())
        return torch.zeros_like(context.switch), None, None


class Weight(nn.Module):
    """Modules that are tied share one."""

    def __init__(self, table: sw.Table) -> None:
        super().__init__()
        self.table = table
        # The weight as autograd and DDP see it. It has the rows' dtype, and can be frozen.
        self.switch = nn.Parameter(torch.zeros(1))
        self.gradient = Gradient(table.dim)
        self.session: Callable[[str], sw.Session] | None = None  # Given by the optimizer.
        self._prefetches: list[_Prefetch] = []
        self._step_is_due = False

    @property
    def is_recording(self) -> bool:
        return torch.is_grad_enabled() and self.switch.requires_grad

    def fetch(self, ids: Tensor) -> tuple[Lookup, Tensor]:
        """With one row for each of the lookup's keys, on the device of the ids."""
        if self.session is None or not self.is_recording:
            lookup = Lookup(ids)
            rows = lookup.buffer(self.table.dim)
            self.table.pull(lookup.keys.numpy(), rows.numpy(), missing="initial")
        else:
            lookup, rows = self._fetch_in_session(ids, self.session(self.table.name))
        return lookup, rows.to(ids.device, self.switch.dtype, non_blocking=True)

    def _fetch_in_session(self, ids: Tensor, session: sw.Session) -> tuple[Lookup, Tensor]:
        self._step_is_due = True
        ahead = next((each for each in self._prefetches if _same(each.ids, ids)), None)
        if ahead is not None:
            self._prefetches.remove(ahead)
            if ahead.sent is not None:
                ahead.sent[1].wait()
                return ahead.lookup, ahead.sent[0]
        lookup = Lookup(ids) if ahead is None else ahead.lookup
        rows = lookup.buffer(self.table.dim)
        session.pull(lookup.keys.numpy(), rows.numpy())
        return lookup, rows

    def recorded(self, keys: Tensor, rows: Tensor, padding: int | None) -> Tensor:
        """`rows`, whose gradient will be kept, except for the row at `padding`."""
        if not self.is_recording:
            return rows

        def record(gradient: Tensor) -> None:
            if padding is None:
                self.gradient.add(keys, gradient)
            else:
                self.gradient.add(_without(keys, padding), _without(gradient, padding))

        tracked: Tensor = _Recorded.apply(self.switch, [rows], record)  # type: ignore[no-untyped-call]
        return tracked

    def prefetch(self, ids: Tensor) -> None:
        if self.session is not None and self.is_recording:
            ahead = _Prefetch(ids.clone(), Lookup(ids))
            if not self._step_is_due:  # Or the rows would be out of date before they were used.
                self._send(ahead)
            self._prefetches.append(ahead)

    def _send(self, ahead: _Prefetch) -> None:
        assert self.session is not None
        rows, keys = ahead.lookup.buffer(self.table.dim), ahead.lookup.keys.numpy()
        ahead.sent = rows, self.session(self.table.name).prefetch(keys, rows.numpy())

    def follow_step(self) -> None:
        """Sends the prefetches behind the step that has just been submitted."""
        due = [each for each in self._prefetches if not each.has_met_a_step]
        self.forget_prefetches()
        for ahead in due:
            ahead.has_met_a_step = True
            self._send(ahead)
            self._prefetches.append(ahead)

    def forget_prefetches(self) -> None:
        self._prefetches, self._step_is_due = [], False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin: Self = sharing_deepcopy(self, memo, _prefetches=[], _step_is_due=False)
        return twin

    def __reduce__(self) -> NoReturn:
        raise cannot_pickle(self.table)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """The rows are saved by the client."""

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """And loaded by it."""


def _same(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)


def _without(values: Tensor, place: int) -> Tensor:
    return torch.cat([values[:place], values[place + 1 :]])
