"""What stands in for the weight of one table."""

import contextlib
import copy
import warnings
from typing import Any, NoReturn, Protocol, Self

from torch import nn

import stepwire as sw
from stepwire.torch.modules._stand_ins import Slot, SlotHolder, Switch


class Trainer(Protocol):
    """What a module needs of the optimizer that trains its table."""

    prefetches: dict[Any, None]
    """The dict serves as a set that keeps its order."""
    is_step_due: bool
    """A training forward has come since the last step."""

    def session(self, table: sw.Table | sw.Dense) -> sw.ModelSession: ...

    def catch_up(self) -> None:
        """Applies what an optimizer that steps in backward would have applied by now."""


def sharing_deepcopy(original: Any, memo: dict[int, Any], **fresh: Any) -> Any:
    """The copy shares the table, and has no trainer unless an optimizer is copied with it."""
    memo[id(original)] = twin = object.__new__(type(original))
    fresh |= {"table": original.table, "trainer": None}
    copied = {name: value for name, value in vars(original).items() if name not in fresh}
    vars(twin).update(copy.deepcopy(copied, memo), **fresh)
    return twin


def cannot_pickle(table: sw.Table | sw.Dense) -> TypeError:
    return TypeError(
        f"the model cannot be pickled, because {table.name!r} is on the servers; save its "
        "state_dict(), and the tables with client.save(), and build it anew in another process"
    )


class Weight(Switch):
    """Modules that are tied share one weight."""

    def __init__(self, table: sw.Table) -> None:
        super().__init__()
        self.table = table
        self.gradient = SlotHolder(table.name, table.dim)
        self.trainer: Trainer | None = None
        self.steps = [0]  # The table's steps in this process. The weight's copies share the list.
        self.copied_at: int | None = None
        # The slot and the switcher stay out of torch's lists, where a lookup is slow.
        vars(self).update(slot=self.gradient.slot, switcher=self)

    slot: Slot
    switcher: Switch
    """The module that has this weight's switch."""

    def use_switch_of(self, collection: Switch) -> None:
        """A collection's tables share a switch, as each costs autograd several microseconds."""
        if self.switcher is self:
            del self.switch
        vars(self)["switcher"] = collection

    def warn_if_copy_is_stale(self) -> None:
        if self.copied_at not in (None, self.steps[0]):
            self.copied_at = None
            warnings.warn(
                f"this copy of the model reads table {self.table.name!r} as it is now, and is no "
                "snapshot or average of it; keep the rows with stepwire.torch.Checkpoints or "
                "module.to_torch()",
                stacklevel=2,
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin: Self = sharing_deepcopy(self, memo, steps=self.steps, copied_at=self.steps[0])
        return twin

    def __reduce__(self) -> NoReturn:
        raise cannot_pickle(self.table)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            f"DataParallel cannot copy table {self.table.name!r} to other devices; use "
            "DistributedDataParallel, with a process for each"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The rows are saved by the client. Their step goes where it adds no key to the state."""
        with contextlib.suppress(AttributeError, sw.StepwireError):  # The client may have closed.
            destination._metadata[prefix[:-1]]["step"] = self.table.step

    def _load_from_state_dict(self, _: Any, prefix: str, metadata: Any, *args: Any) -> None:
        if "step" in metadata and (now := self.table.step) != metadata["step"]:
            # A follower's rows are meant to move on from the dense layers that serve with them.
            if self.table.client.stats()[0]["following"]:
                return
            warnings.warn(
                f"the state has no rows, and was saved when table {self.table.name!r} was at step "
                f"{metadata['step']}, but it is at step {now}; load the tables that were saved "
                "with it first, or use stepwire.torch.Checkpoints for both",
                stacklevel=2,
            )


def weights_of(model: nn.Module) -> list[Weight]:
    return [each for each in model.modules() if isinstance(each, Weight)]
