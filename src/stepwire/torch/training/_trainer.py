"""Takes the steps of some tables, for an optimizer. Their modules know it as their trainer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import stepwire as sw
from stepwire._runs._binding import Binding
from stepwire.torch.modules import _fetching
from stepwire.torch.modules._weight import Weight
from stepwire.torch.training._groups import Groups
from stepwire.torch.training._parameters import ServerParameters
from stepwire.torch.training._seats import Seats
from stepwire.torch.training._step import Step, Submission

_SKIP_ALONE = "call zero_grad() to go on with the next batch"
_SKIP_TOGETHER = (
    "the other ranks wait for this step, so end the job; under torch.amp.GradScaler all would "
    "skip such a step together"
)


class Trainer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parts: Sequence[Weight | ServerParameters],
        seats: Seats,
        groups: Groups,
        in_lockstep: bool,
    ) -> None:
        self._parts, self._seats, self._groups = parts, seats, groups
        self.weights = [each for each in parts if isinstance(each, Weight)]
        self.on_server = [each for each in parts if isinstance(each, ServerParameters)]
        self.optimizer, self.in_lockstep = optimizer, in_lockstep
        self.has_threads, self.world = seats.threads > 1, seats.world
        self.prefetches: dict[Any, None] = {}
        self.is_synchronous, self.is_narrow = seats.synchronous, seats.is_narrow
        self.stepped_batches = 0
        self.is_step_due = False
        self.is_stepping_locally = False
        self._step: Step | None = None
        self._in_backward: list[Weight] = []
        self._unapplied_backward: int | None = None
        self._rates_in_backward: float | dict[str, float] = 0.0
        self._has_lost_a_table = False
        self.claim()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prefetches": {}, "is_step_due": False, "_unapplied_backward": None}

    @property
    def tables(self) -> list[sw.Table | sw.Dense]:
        return [part.binding.table for part in self._parts]

    def claim(self) -> None:
        """A rank has one seat at a table, so another optimizer that has it closes its session."""
        for weight in self.weights:
            if not self.has_threads and (
                not weight.is_current or (weight.snapshot and weight.own_edits)
            ):
                raise weight.outdated()
        for part in self._parts:
            if isinstance(earlier := part.trainer, Trainer) and earlier is not self:
                earlier.close(is_needed=False)
                earlier._has_lost_a_table = True
            part.trainer = self
        for weight in self.weights:
            weight.snapshot = None
        for weight in self._in_backward:
            weight.slot.gradient.before_backward = partial(self._note_backward, weight)
        self._has_lost_a_table = False

    def session(self, binding: Binding[Any]) -> sw.ModelSession:
        if self._has_lost_a_table:
            self.claim()
        return self._seats.session(binding)

    def source(self, binding: Binding[Any]) -> sw.ModelSession | sw.Client:
        return self._seats.source(binding)

    def session_step(self) -> int:
        steps = sorted({self.session(each).step for each in self._seats.bindings})
        if len(steps) > 1:
            raise sw.StepwireError(
                "step_mismatch",
                f"the sessions of the model's clients are at steps {steps}; give the optimizer "
                f"step={steps[0]}, and the tables that are ahead ignore the repeats",
            )
        return steps[0]

    def step_in_backward(self, weight: Weight) -> None:
        """The weight's gradient goes with the next step, or sooner if the table is used again."""
        self._in_backward.append(weight)
        weight.slot.gradient.before_backward = partial(self._note_backward, weight)

    def catch_up(self) -> None:
        if self._unapplied_backward is not None and torch._C._current_graph_task_id() == -1:
            self._take_step(self._in_backward, [], [])

    def _note_backward(self, weight: Weight) -> None:
        """FBGEMM steps once for each forward of a collection, even within one backward."""
        task = torch._C._current_graph_task_id()
        is_again = weight.switcher is not weight and weight.slot.gradient.get() is not None
        if is_again or self._unapplied_backward not in (None, task):
            self._take_step(self._in_backward, [], [])
        if self._unapplied_backward is None:
            self._rates_in_backward = self._groups.rates()
        self._unapplied_backward = task

    def zero_grad(self, set_to_none: bool) -> None:
        for weight in self.weights:
            if (gradient := weight.slot.gradient).before_backward is None:
                gradient.clear(set_to_none)
        for each in (each for part in self.on_server for each in part.parameters):
            each.grad = None if set_to_none or each.grad is None else torch.zeros_like(each)

    def step(self, local: list[Callable[[], object]]) -> None:
        for parameters in self.on_server:
            parameters.check_unedited()
            parameters.check_gradients(self._seats.world)
        self._take_step(self.weights, self.on_server, local)

    def _take_step(
        self,
        weights: list[Weight],
        on_server: list[ServerParameters],
        local: list[Callable[[], object]],
    ) -> None:
        self.check_no_step_is_pending()
        # A table with no gradient is left out, so that the step does not age its rows.
        arrays: dict[str, Any] = {}
        stepped = []
        for weight in weights:
            if (held := (gradient := weight.slot.gradient).get()) is not None:
                weight.check_current()
                arrays[gradient.table] = weight.with_padding(held) if weight.padding else held
                stepped.append(weight)
        arrays |= {p.name: p.gradient().numpy() for p in on_server if p.has_gradient}
        step = Step(
            self._batches(arrays),
            self._seats.queued,
            local=[partial(self._step_locally, each) for each in local],
            meanwhile=[self._follow_step],
            afterwards=[partial(each.read, self.session(each.binding)) for each in on_server],
        )
        self._step, self._unapplied_backward = step, None
        for weight in stepped:
            weight.note_change()
        for weight in self._in_backward:
            weight.slot.gradient.clear()
        try:
            self._finish_step()
        except sw.StepwireError as refusal:
            if refusal.code == "not_finite" and not isinstance(refusal, sw.SessionFailed):
                self._step = None  # The session has sent nothing.
                self._check_finite(arrays)
            raise

    def _rates(self) -> float | dict[str, float]:
        """A table that steps in backward takes the rate that it had then."""
        now, then = self._groups.rates(), self._rates_in_backward
        if self._unapplied_backward is None or now == then:
            return now
        early = {each.name for each in self._in_backward}
        given = {part.name: then if part.name in early else now for part in self._parts}
        return {name: lr[name] if isinstance(lr, dict) else lr for name, lr in given.items()}

    def _batches(self, arrays: dict[str, Any]) -> list[Submission]:
        rates, bindings = self._rates(), self._seats.bindings
        if self._seats.has_one_client:
            return [Submission(self.session(bindings[0]), arrays, rates)]
        self._check_finite(arrays)  # One client's tables must not take the step alone.
        batches = []
        for client in dict.fromkeys(each.client for each in bindings):
            own = {each.name: each for each in bindings if each.client is client}
            lr = {name: rates[name] for name in own} if isinstance(rates, dict) else rates
            given = {name: arrays[name] for name in own if name in arrays}
            batches.append(Submission(self.session(next(iter(own.values()))), given, lr))
        return batches

    def _check_finite(self, arrays: dict[str, Any]) -> None:
        for name, given in arrays.items():
            keys, values = given if isinstance(given, tuple) else (None, given)
            if not (finite := np.isfinite(values)).all():
                where = "" if keys is None else f" for id {keys[finite.all(axis=1).argmin()]}"
                raise sw.StepwireError(
                    "not_finite",
                    f"table {name!r}: the gradient{where} is not finite, so nothing was stepped; "
                    f"{_SKIP_TOGETHER if self.in_lockstep else _SKIP_ALONE}",
                ) from None

    def _step_locally(self, step: Callable[[], object]) -> None:
        self.is_stepping_locally = True
        try:
            step()
        finally:
            self.is_stepping_locally = False

    def _follow_step(self) -> None:
        self.is_step_due = False
        if self.prefetches:
            _fetching.follow_step(self)

    def _finish_step(self) -> None:
        try:
            if self._step is not None:
                self._step.wait()
        except sw.SessionFailed:
            self._step = None  # Nothing is pending any more, and the session says why.
            raise
        except BaseException:
            for weight in self.weights:  # The step needs its rows, whatever is done to `grad`.
                weight.slot.gradient.detach()
            raise
        self._step = None

    def check_no_step_is_pending(self) -> None:
        if self._step is not None and self._step._is_pending:
            failure = sw.StepwireError(
                "step_pending",
                "the last optimizer.step() was cut short, and may yet be applied; call "
                "error.pending.wait() or optimizer.flush() to finish it, and do not send its "
                "batch again",
            )
            failure.pending = self._step
            raise failure

    def flush(self) -> None:
        self._finish_step()
        self.catch_up()
        self._seats.flush()

    def settle(self) -> None:
        self.check_no_step_is_pending()
        self.flush()

    def before_edit(self, binding: Binding[Any]) -> None:
        if not self._seats.synchronous and binding.standing().has_connected_rank:
            raise RuntimeError(
                f"outside Sync, ranks may hold rows and steps of table {binding.name!r} that a "
                "change would miss; close every rank's optimizer first"
            )
        for prefetch in list(self.prefetches):
            prefetch.drop()

    def leave(self) -> None:
        """Gives the session up for a restore, which is the way out of any failure."""
        try:
            self._finish_step()
            self.catch_up()
            self._seats.close(is_needed=False)
        except sw.StepwireError as failure:
            self._seats.abort(failure)
        self._leave_session()
        self._seats.expect()

    def close(self, is_needed: bool = True) -> None:
        """Opens no session only to close it, unless the other ranks need this one to."""
        self._finish_step()
        self.catch_up()
        self._seats.close(is_needed)
        self._leave_session()
        for parameters in self.on_server:
            if parameters.binding.is_open:
                parameters.read(parameters.binding.client)

    def abort(self, cause: BaseException) -> None:
        self._seats.abort(cause)
        self._leave_session()

    def _leave_session(self) -> None:
        self._step, self._unapplied_backward, self.is_step_due = None, None, False
        for weight in self._in_backward:
            weight.slot.gradient.clear()
        for prefetch in list(self.prefetches):
            prefetch.drop()
        for parameters in self.on_server:
            parameters.leave_session()
