"""The parameter groups and state that the optimizer shows, over its dense optimizers and tables."""

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor

_Group = MutableMapping[str, Any]
_FLOAT32_MAX = torch.finfo(torch.float32).max
# A table is created with these, and only its learning rate can change.
FIXED = ("weight_decay", "eps", "betas", "momentum", "lr_decay", "maximize", "amsgrad")


def remove_parameters(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> None:
    """Removes their state too. Groups stay, even if empty, since a scheduler may count them."""
    gone = set(parameters)
    for group in optimizer.param_groups:
        kept = [place for place, each in enumerate(group["params"]) if each not in gone]
        for field in group.keys() & {"params", "param_names"}:
            group[field] = [group[field][place] for place in kept]
    for parameter in gone:
        optimizer.state.pop(parameter, None)


def refuse_regrouping(*_: object) -> NoReturn:
    raise RuntimeError(
        "groups that have tables cannot be rearranged after distribute(); use add_param_group(), "
        "or freeze a module with requires_grad_(False)"
    )


class _FixedList(list[Tensor]):
    append = extend = insert = remove = pop = clear = refuse_regrouping
    __setitem__ = __delitem__ = __iadd__ = refuse_regrouping

    def __reduce_ex__(self, protocol: object) -> Any:
        return list, (list(self),)


class SharedGroup(MutableMapping[str, Any]):
    """A local optimizer's group, whose `params` also has what the servers train at its rate."""

    def __init__(self, optimizer: torch.optim.Optimizer, place: int) -> None:
        self._optimizer, self._place = optimizer, place
        self.remote: list[Tensor] = []

    @property
    def local(self) -> dict[str, Any]:
        return self._optimizer.param_groups[self._place]  # A loaded state has new groups.

    def __getitem__(self, key: str) -> Any:
        return _FixedList(self.local[key] + self.remote) if key == "params" else self.local[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            refuse_regrouping()
        self.local[key] = value

    def __delitem__(self, key: str) -> None:
        del self.local[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.local)

    def __len__(self) -> int:
        return len(self.local)

    def __repr__(self) -> str:
        return repr(dict(self))


class Groups:
    """`of_table` has each table's group. At first each has one of its own."""

    def __init__(self, dense: list[torch.optim.Optimizer], own: dict[str, _Group]) -> None:
        self._dense, self.of_table = dense, own
        self._shared: dict[tuple[torch.optim.Optimizer, int], SharedGroup] = {}
        self._note_settings()

    def share(self, table: str, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
        """Moves a table from its own group to the one that its weight was in."""
        place = [each is group for each in optimizer.param_groups].index(True)
        shared = self._shared.setdefault((optimizer, place), SharedGroup(optimizer, place))
        shared.remote += self.of_table[table]["params"]
        self.of_table[table] = shared
        self._note_settings()

    def listed(self) -> list[Any]:
        """The groups of the dense optimizers, of those that step in backward, and of tables."""
        local = [
            self._shared.get((optimizer, place), group)
            for optimizer in self._dense
            for place, group in enumerate(optimizer.param_groups)
        ]
        in_backward = [
            each for (owner, _), each in self._shared.items() if owner not in self._dense
        ]
        return (
            local
            + in_backward
            + [each for each in self.of_table.values() if isinstance(each, dict)]
        )

    def rates(self) -> float | dict[str, float]:
        """Returns one rate if all tables agree, and checks that no other setting has changed."""
        rates = []
        for group, tables, settings in self._users:
            fields = group.local if isinstance(group, SharedGroup) else group
            if (now := [fields.get(name) for name in FIXED]) != settings:
                raise _changed(tables[0], settings, now)
            if not 0 <= (lr := float(fields["lr"])) <= _FLOAT32_MAX:
                raise ValueError(
                    f"table {tables[0]!r}: lr must be finite and not negative, not {lr}"
                )
            rates.append(lr)
        if len(set(rates)) == 1:
            return rates[0]
        return {
            name: lr for lr, (_, names, _) in zip(rates, self._users, strict=True) for name in names
        }

    def _note_settings(self) -> None:
        users: dict[int, tuple[_Group, list[str], list[Any]]] = {}
        for table, group in self.of_table.items():
            if id(group) not in users:
                users[id(group)] = group, [], [group.get(name) for name in FIXED]
            users[id(group)][1].append(table)
        self._users = list(users.values())


def _changed(table: str, settings: list[Any], now: list[Any]) -> ValueError:
    name = next(n for n, old, new in zip(FIXED, settings, now, strict=True) if old != new)
    return ValueError(
        f"{name} has been changed in the group of table {table!r}, but the servers keep the value "
        "that the table was created with; only lr can change, so give the table a group of its "
        "own, and change nothing else there"
    )


class State(MutableMapping[Tensor, Any]):
    """The dense optimizers' state. `extra` has what a wrapper, such as a warm-up, puts here."""

    def __init__(self, dense: list[torch.optim.Optimizer], has_slots: bool) -> None:
        self._dense, self._has_slots, self.extra = dense, has_slots, dict[Tensor, Any]()

    def clear(self) -> None:
        if self._has_slots:
            raise RuntimeError(
                "the tables keep their optimizer's state, which cannot be reset here; convert a "
                "copy from to_torch() under another prefix, with a new optimizer"
            )
        super().clear()

    def _home(self, key: Tensor) -> dict[Tensor, Any]:
        for optimizer in () if key in self.extra else self._dense:
            trained = (each is key for group in optimizer.param_groups for each in group["params"])
            if key in optimizer.state or any(trained):
                return optimizer.state
        return self.extra

    def __getitem__(self, key: Tensor) -> Any:
        return self._home(key).setdefault(key, {})

    def __setitem__(self, key: Tensor, value: Any) -> None:
        self._home(key)[key] = value

    def __delitem__(self, key: Tensor) -> None:
        del self._home(key)[key]

    def __contains__(self, key: object) -> bool:
        return key in self.extra or any(key in each.state for each in self._dense)

    def __iter__(self) -> Iterator[Tensor]:
        return iter([*(key for each in self._dense for key in each.state), *self.extra])

    def __len__(self) -> int:
        return len(self.extra) + sum(len(each.state) for each in self._dense)

    def __bool__(self) -> bool:
        return True  # torch.distributed.checkpoint would fill an empty state by taking a step.
