"""What stands in for the weight of one table."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import stepwire as sw
from stepwire._runs._binding import Binding
from stepwire._runs._versions import is_followed, mixed
from stepwire.torch.modules._gradient import Arrays, on_host
from stepwire.torch.modules._stand_ins import Slot, SlotHolder, Switch

Keys = NDArray[np.int64]
Rows = NDArray[np.float32]
SHARES_ROWS = -1  # A deep copy with this key in its memo takes no snapshots. No id is negative.


def rounded(rows: Rows) -> Rows:
    """The rows as a session with `wire="bfloat16"` gives them."""
    return torch.from_numpy(rows).bfloat16().float().numpy()


@dataclass(frozen=True)
class RoundingClient:
    """Reads with no session what one in bfloat16 would, so that a resumed run has the same bits."""

    client: sw.Client

    def pull(self, keys: Mapping[str, Keys], out: Mapping[str, Rows]) -> None:
        for rows in self.client.pull(keys, out).values():
            rows[:] = rounded(rows)


class Trainer(Protocol):
    """What a module needs of the optimizer that trains its table."""

    prefetches: dict[Any, None]
    """The dict serves as a set that keeps its order."""
    is_step_due: bool
    """A training forward has come since the last step."""
    stepped_batches: int
    """So many of the latest batches of `lookahead` have each come after a step."""
    is_synchronous: bool
    is_narrow: bool
    """Its session has `wire="bfloat16"`."""
    has_threads: bool
    """Copies of the model train its tables together."""
    world: int

    def source(self, binding: Binding[Any]) -> sw.ModelSession | sw.Client:
        """Where a training forward reads."""

    def catch_up(self) -> None:
        """Applies what an optimizer that steps in backward would have applied by now."""

    def settle(self) -> None:
        """Returns once the servers have all that this rank has stepped."""

    def before_edit(self, binding: Binding[Any]) -> None:
        """Raises if rows cannot be changed now."""


def sharing_deepcopy(original: Any, memo: dict[int, Any], **fresh: Any) -> Any:
    """The copy has no trainer, unless an optimizer is copied with it."""
    memo[id(original)] = twin = object.__new__(type(original))
    fresh |= {"trainer": None}
    copied = {name: value for name, value in vars(original).items() if name not in fresh}
    vars(twin).update(copy.deepcopy(copied, memo), **fresh)
    return twin


class Snapshot:
    """A deep copy's own rows, which it reads as it would a client."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def pull(self, keys: Mapping[str, Keys], out: Mapping[str, Rows]) -> None:
        [(name, ids)] = keys.items()
        if len(ids) and not 0 <= ids.min() <= ids.max() < len(self.rows):
            raise IndexError(f"this copy of table {name!r} has only ids below {len(self.rows):,}")
        self.rows.take(ids, 0, out[name])


class Weight(Switch):
    """Modules that are tied share one weight."""

    def __init__(self, binding: Binding[sw.Table]) -> None:
        super().__init__()
        self.binding, self.name, self.client = binding, binding.name, binding.client
        self.dim = binding.settings.dim
        self.gradient = SlotHolder(self.name, self.dim)
        self.trainer: Trainer | None = None
        self.size: int | None = None
        """The rows of the real weight that the table was made from."""
        self.snapshot: Snapshot | None = None
        self.changes = [0]
        """How often this process has changed the table. The weight's copies share the list."""
        self.changes_seen = self.own_edits = 0
        self.padding: set[int] = set()
        """A converted module's padding row is the table's if that has one, and otherwise zeros."""
        self._initial_padding: dict[int, Rows | None] = {}
        # The slot and the switcher stay out of torch's lists, where a lookup is slow.
        vars(self).update(slot=self.gradient.weight, switcher=self, view=None)

    slot: Slot
    switcher: Switch
    """The module that has this weight's switch."""
    view: Any
    """What `module.weight` last gave."""

    @property
    def table(self) -> sw.Table:
        return self.binding.table

    def use_switch_of(self, collection: Switch) -> None:
        """A collection's tables share a switch, as each costs autograd several microseconds."""
        if self.switcher is self:
            del self.switch
        vars(self)["switcher"] = collection

    def source(self, is_training: bool) -> sw.ModelSession | sw.Client | RoundingClient | Snapshot:
        if is_training and self.trainer is not None:
            source = self.trainer.source(self.binding)
            is_exact = isinstance(source, sw.Client)
            return RoundingClient(self.client) if is_exact and self.trainer.is_narrow else source
        return self.snapshot or self.binding.table.client

    @property
    def is_current(self) -> bool:
        """False once another copy of the model has changed the table."""
        return self.changes_seen == self.changes[0] or bool(
            self.trainer and self.trainer.has_threads
        )

    def check_current(self) -> None:
        if self.changes_seen != self.changes[0] and not (self.snapshot or self.is_current):
            raise self.outdated()

    def outdated(self) -> RuntimeError:
        return RuntimeError(
            f"this model and a deep copy share table {self.name!r}, which the other has changed "
            "since; keep a model with to_torch() or Checkpoints, and train a second one under "
            "another prefix"
        )

    def note_change(self) -> None:
        fields = vars(self)  # Each step comes here, and a module's attributes are slow.
        fields["changes_seen"] = fields["changes"][0] = fields["changes"][0] + 1

    def note_restore(self) -> None:
        self.note_change()
        self._initial_padding.clear()

    def why_unbounded(self) -> str | None:
        """What keeps the table from acting as a weight, as far as is known without the servers."""
        if self.size is None:
            return "it was never a weight in this process's memory"
        return "it evicts rows" if self.binding.settings.evict_after else None

    def is_whole(self) -> bool:
        """Whether the table has no rows other than those of the weight that it was made from."""
        if self.size is None or self.why_unbounded():
            return False
        if self.snapshot is not None or (rows := len(self.table)) == self.size:
            return True
        return rows < self.size and all(k.max() < self.size for k, _ in self.table.batches())

    def check_whole(self) -> None:
        if not self.is_whole():
            why = self.why_unbounded() or f"it has rows for ids past {self.size:,}"
            raise RuntimeError(self.no_weight(why))

    def no_weight(self, why: str) -> str:
        return (
            f"table {self.name!r} has no `weight`, since {why}; use module.table to read or assign "
            "rows, or module.to_torch() for a copy"
        )

    def pull(self, keys: Keys, is_training: bool = False) -> Rows:
        self.check_current()
        if self.trainer is not None:
            self.trainer.catch_up()
        rows = np.empty((len(keys), self.dim), np.float32)
        source, trainer = self.source(is_training), self.trainer
        # An edit writes back what was read, so that must not be rounded. Outside Sync a rank that
        # has its seat cannot edit.
        if isinstance(source, RoundingClient):
            source = self.client
        elif is_training and trainer and trainer.is_narrow and trainer.is_synchronous:
            trainer.settle()
            source = self.client
        source.pull({self.name: keys}, {self.name: rows})
        for key in self.padding:
            for place in np.flatnonzero(keys == key):
                self.clear_if_absent(key, rows[place])
        return rows

    def write(self, keys: Keys, values: Tensor) -> None:
        """Writes the rows that differ, in the module's dtype. Their slots stay."""
        if self.trainer is not None:
            self.trainer.settle()
        values = values.detach().cpu()
        now = values.new_tensor(self.pull(keys))
        if not len(changed := (now != values).any(1).nonzero()[:, 0]):
            return
        keys, rows = keys[changed.numpy()], on_host(values[changed]).numpy()
        self.own_edits += 1
        if self.snapshot is not None:
            self.snapshot.rows[keys] = rows
            return
        if self.trainer is not None:
            self.trainer.before_edit(self.binding)
        self.binding.write(keys, rows)
        self.note_change()

    def clear_if_absent(self, padding: int, row: Rows) -> None:
        initial = self._absent_row(padding) if self.snapshot is None else None
        if initial is not None and ((row == initial).all() or (row == rounded(initial)).all()):
            row[:] = 0

    def _absent_row(self, padding: int) -> Rows | None:
        """What a pull gives for the padding id while that has no row. None if it has one."""
        if padding not in self._initial_padding:
            stored, read = (self.table.pull(padding, missing=m) for m in ("zeros", "initial"))
            self._initial_padding[padding] = read if read.any() and not stored.any() else None
        return self._initial_padding[padding]

    def with_padding(self, arrays: Arrays) -> Arrays:
        """A gradient of zeros keeps a stored padding row from being evicted."""
        if not self.binding.settings.evict_after:
            return arrays
        kept = np.array([key for key in self.padding if self._absent_row(key) is None], np.int64)
        zeros = np.zeros((len(kept), self.dim), np.float32)
        return np.append(arrays[0], kept), np.concatenate([arrays[1], zeros])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        snapshot, seen = None, self.changes[0] if self.is_current else self.changes_seen
        shares = SHARES_ROWS in memo or (self.trainer is not None and self.trainer.has_threads)
        if self.snapshot or (not shares and self.binding.is_open and self.is_whole()):
            if self.trainer is not None:
                self.trainer.settle()
            snapshot = Snapshot(self.pull(np.arange(self.size or 0)))
            seen = -1 if self.snapshot and self.own_edits else self.changes_seen
        fresh = {"snapshot": snapshot, "changes_seen": seen, "own_edits": 0, "view": None}
        twin: Self = sharing_deepcopy(self, memo, client=self.client, changes=self.changes, **fresh)
        return twin

    def _load_from_state_dict(
        self, _: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """States that 0.2.0 saved have the table's step here, and neither rows nor a version."""
        if "step" in metadata:
            if self.table.step != metadata["step"] and not is_followed(self.table):
                raise mixed(self.table, f"step {metadata['step']}, not {self.table.step}")
            missing[:] = [key for key in missing if key != prefix.replace("_remote.", "weight")]

    def as_parameter(self, size: int) -> nn.Parameter:
        if self.trainer is not None:
            self.trainer.settle()
        try:
            rows = torch.from_numpy(self.pull(np.arange(size)))
        except MemoryError:
            raise ValueError(
                f"{size:,} rows of table {self.name!r} do not fit in memory; give a lower "
                "num_embeddings, or use `stepwire export`"
            ) from None
        switch = self.switcher.tensor
        return nn.Parameter(rows.to(switch.device, switch.dtype), self.slot.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.switcher is not self or not self.is_whole():
            self.binding.__reduce__()
        return self.as_parameter(self.size or 0).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            f"DataParallel cannot copy table {self.name!r} to other devices; use "
            "DistributedDataParallel, with a process for each"
        )


def weights_of(model: nn.Module) -> list[Weight]:
    return [each for each in model.modules() if isinstance(each, Weight)]
