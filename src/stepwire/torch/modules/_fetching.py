"""Pulls the rows of lookups, in as few messages as will do, now or ahead of their forward."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import stepwire as sw
from stepwire.torch.modules._lookup import Layout, Lookup
from stepwire.torch.modules._weight import Trainer, Weight

_thread = threading.local()
# A module forgets its oldest prefetch beyond this many, and that forward then pulls for itself.
_WAITING_MAX = 1024
# Rows fetched for after a step are wasted if none comes, so one must have come for so many batches.
_STEPPED_BATCHES_MIN = 2


class Ids(NamedTuple):
    """What a `Lookup` is made from."""

    layout: Layout
    values: NDArray[np.int64]
    starts: NDArray[np.int64]

    def is_like(self, other: "Ids") -> bool:
        is_equal = np.array_equal(self.values, other.values)
        return (
            is_equal and self.layout is other.layout and np.array_equal(self.starts, other.starts)
        )


def sources(weights: Sequence[Weight], lookup: Lookup, is_training: bool) -> list[Any]:
    """Where to ask, with the keys and rows to ask for there."""
    if len({each.snapshot or (is_training and each.trainer) for each in weights}) == 1:
        return [(weights[0].source(is_training), lookup.keys, lookup.rows)]
    return [
        (weight.source(is_training), {name: lookup.keys[name]}, {name: lookup.rows[name]})
        for weight, name in zip(weights, lookup.keys, strict=True)
    ]


def pull(wanted: list[Any]) -> None:
    for source, keys, rows in wanted if len(wanted) == 1 else _joined(wanted):
        source.pull(keys, rows)


def _joined(wanted: Iterable[Any]) -> list[Any]:
    """One message for each source, and more only for a table that is asked for twice."""
    messages: list[Any] = []
    for source, keys, rows in wanted:
        fits = (each for each in messages if each[0] == source and keys.keys().isdisjoint(each[1]))
        if (message := next(fits, None)) is None:
            messages.append(message := (source, {}, {}))
        message[1].update(keys)
        message[2].update(rows)
    return messages


class Prefetch:
    """A lookup that waits for its forward, in its reader's list `waiting`."""

    def __init__(
        self,
        waiting: list["Prefetch"],
        weights: Sequence[Weight],
        ids: Ids,
        lookup: Lookup,
        is_training: bool,
    ) -> None:
        self.ids, self.lookup, self.is_training = ids, lookup, is_training
        self._waiting, self._weights = waiting, weights
        self._trainers: set[Trainer] = {each.trainer for each in weights if each.trainer}
        self._sent: list[sw.PendingRows] | None = None
        self._companions: list[Prefetch] = [self]  # Companions go out together.
        self._steps_met = 0
        self._is_live, self._is_early = True, False
        self._is_ahead = False  # What has been sent waits for a step.
        # Outside a session nothing says when rows are out of date, so unused ones are not kept.
        for earlier in [each for each in waiting if each._sent == []]:
            earlier.drop()
        for earlier in waiting[:-_WAITING_MAX]:
            earlier.drop()
        waiting.append(self)
        for trainer in self._trainers:
            trainer.prefetches[self] = None

    def drop(self) -> None:
        if self._is_live:
            self._is_live = False
            self._cancel_if_ahead()
            self._waiting.remove(self)
            for trainer in self._trainers:
                trainer.prefetches.pop(self, None)
            if self in self._companions:
                self._companions.remove(self)

    def take(self) -> Lookup:
        """Returns once the rows are there."""
        try:
            for trainer in self._trainers if self._is_early else ():
                trainer.stepped_batches = trainer.stepped_batches + 1 if self._steps_met else 0
            self._cancel_if_ahead()
            if self._sent is None:
                _send([each for each in self._companions if each._sent is None])
            for pending in self._sent or ():
                pending.wait()
        finally:
            self.drop()
        return self.lookup

    def _cancel_if_ahead(self) -> None:
        """Companions may share a message, so they all go back to waiting."""
        if self._is_ahead:
            for pending in self._sent or ():
                pending.cancel()
            for each in [each for each in self._companions if each._sent is self._sent]:
                each._sent, each._is_ahead = None, False

    def _can_go_ahead(self, trainer: Trainer) -> bool:
        if not (self.is_training and trainer.is_synchronous):
            return False
        return trainer.stepped_batches >= _STEPPED_BATCHES_MIN and all(
            each.trainer is trainer and isinstance(each.source(True), sw.ModelSession)
            for each in self._weights
        )


def start(prefetches: list[Prefetch], *, is_alone: bool = False, is_early: bool = False) -> None:
    """Sends prefetches now, unless a step may come first or no session can hold them.

    The first forward that needs one of the others sends them all. Those that a module makes
    `is_alone` join the thread's earlier ones. `is_early` says that a step may come first.
    """
    now = [
        each
        for each in prefetches
        if each.is_training and each._trainers and not is_early
        if not any(trainer.is_step_due for trainer in each._trainers)
    ]
    _send(now)
    later = vars(_thread).setdefault("unsent", []) if is_alone else []
    later[:] = [each for each in later if each._sent is None]
    for each in prefetches:
        if each._sent is None:
            each._companions = later
            later.append(each)
    if is_early:
        for each in prefetches:
            each._is_early = True
        for trainer in {trainer for each in prefetches for trainer in each._trainers}:
            _send([each for each in prefetches if each._can_go_ahead(trainer)], ahead=1)


def follow_step(trainer: Trainer) -> None:
    """Sends a trainer's prefetches behind its step. The next step drops the unused ones."""
    due = []
    for each in list(trainer.prefetches):
        each._steps_met += 1
        if each._steps_met > len(each._trainers) or not each.is_training:
            each.drop()
        elif each._is_ahead:
            each._is_ahead = False
        else:
            each._sent = None
            due.append(each)
    _send(due)


def _send(prefetches: list[Prefetch], ahead: int = 0) -> None:
    wanted = [w for p in prefetches for w in sources(p._weights, p.lookup, p.is_training)]
    pull([each for each in wanted if not isinstance(each[0], sw.ModelSession)])
    in_sessions = _joined(each for each in wanted if isinstance(each[0], sw.ModelSession))
    sent = [session.prefetch(keys, rows, ahead=ahead) for session, keys, rows in in_sessions]
    for each in prefetches:
        each._sent, each._is_ahead = sent, bool(ahead)
