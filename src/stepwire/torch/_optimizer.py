"""The optimizer that sends a model's gradients to its tables."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire.torch import _ranks
from stepwire.torch._embeddings import TableModule
from stepwire.torch._groups import SharedGroup
from stepwire.torch._parameters import ServerParameters
from stepwire.torch._seats import Seats
from stepwire.torch._step import Batch, Step
from stepwire.torch._tracing import uncompiled
from stepwire.torch._weight import Weight, on_host

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
_Part = Weight | ServerParameters
_FLOAT32_MAX = torch.finfo(torch.float32).max
_SKIP_ALONE = "call zero_grad() to go on with the next batch"
_SKIP_TOGETHER = (
    "the other ranks wait for this step, so end the job; under torch.amp.GradScaler all would "
    "skip such a step together"
)


def listed(optimizers: Optimizers | None) -> list[torch.optim.Optimizer]:
    if isinstance(optimizers, torch.optim.Optimizer):
        return [optimizers]
    found = list(optimizers or ())
    if not all(isinstance(each, torch.optim.Optimizer) for each in found):
        raise TypeError("expected a torch.optim.Optimizer, or a list of them")
    return found


def remove_parameters(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> None:
    """With their state. Groups stay, even if empty, since a scheduler may count them."""
    gone = set(parameters)
    for group in optimizer.param_groups:
        kept = [place for place, each in enumerate(group["params"]) if each not in gone]
        for field in group.keys() & {"params", "param_names"}:
            group[field] = [group[field][place] for place in kept]
    for parameter in gone:
        optimizer.state.pop(parameter, None)


def _tie_weights(model: nn.Module) -> list[Weight]:
    """One for each table, because a rank has one seat at a table."""
    weights: dict[str, Weight] = {}
    for module in [each for each in model.modules() if isinstance(each, TableModule)]:
        first = weights.setdefault(module.table.name, module._remote)
        if first.table != module.table:
            raise ValueError(
                f"the model has tables named {first.table.name!r} from two clients; get them from "
                "one client, or name them differently"
            )
        module._remote = first
    return list(weights.values())


def _parameters_of(part: _Part) -> list[Tensor]:
    return list(part.parameters()) if isinstance(part, Weight) else part.parameters


class Optimizer(torch.optim.Optimizer):
    """Trains the tables of `model`, and steps `dense`, the optimizer of its other parameters.

    `param_groups` has the groups of `dense`, and then one for each table that `distribute` has not
    left in one of those. `session_options` are those of `Table.session`. Leaving a `with` block
    closes the sessions, or by an exception aborts them. The next training forward opens new ones.
    """

    def __init__(
        self,
        model: nn.Module,
        dense: Optimizers | None = None,
        *,
        rank: int | None = None,
        world: int | None = None,
        **session_options: Any,
    ) -> None:
        self._model, self._dense = model, listed(dense)
        self._weights, self._on_server = _tie_weights(model), ServerParameters.of(model)
        self._parts: list[_Part] = [*self._weights, *self._on_server]
        if not self._parts:
            raise ValueError(
                "the model has no table; use stepwire.torch.Embedding in it, or distribute()"
            )
        rank, world = _ranks.rank_and_world(rank, world)
        self._seats = Seats([part.table for part in self._parts], rank, world, session_options)
        self._step: Step | None = None

        self._shared_groups: dict[tuple[torch.optim.Optimizer, int], SharedGroup] = {}
        self._table_groups: list[MutableMapping[str, Any]] = [
            {
                "params": _parameters_of(part),
                "lr": part.table.optimizer.lr,
                "table": part.table.name,
            }
            for part in self._parts
        ]
        super().__init__([{"params": []}], {"lr": self._table_groups[0]["lr"]})
        remote = {each for part in self._parts for each in _parameters_of(part)}
        for optimizer in self._dense:
            remove_parameters(optimizer, remote)
            optimizer.register_load_state_dict_post_hook(lambda _: self._list_groups())
        self._list_groups()

        has_local = any(each.requires_grad and each not in remote for each in model.parameters())
        if has_local and self._seats.threads > 1:
            raise ValueError(
                "in HalfAsync each thread has a copy of the model, and their dense weights would "
                "drift apart; use distribute(..., dense_on_server=True)"
            )
        has_replicas = world > 1 and has_local and _ranks.is_distributed()
        self._in_lockstep = has_replicas or (world > 1 and self._seats.synchronous)
        # GradScaler then calls step() after an overflow too, so that the ranks can compare notes.
        self._step_supports_amp_scaling = self._in_lockstep
        if self._in_lockstep:
            warnings.filterwarnings("ignore", "GradScaler is going to stop passing", FutureWarning)
        for weight in self._weights:
            weight.gradient.beside_replicas = has_replicas
        self._give_sessions()

    def _give_sessions(self) -> None:
        for part in self._parts:
            part.session = self._seats.session

    def _share_group(self, table: str, optimizer: torch.optim.Optimizer, place: int) -> None:
        """Moves a table from its own group to the one at `place` in a dense optimizer."""
        own = [part.table.name for part in self._parts].index(table)
        shared = self._shared_groups.setdefault((optimizer, place), SharedGroup(optimizer, place))
        shared.remote += self._table_groups[own]["params"]
        self._table_groups[own] = shared
        self._list_groups()

    def _list_groups(self) -> None:
        groups: list[Any] = [
            self._shared_groups.get((optimizer, place), group)
            for optimizer in self._dense
            for place, group in enumerate(optimizer.param_groups)
        ]
        self.param_groups = groups + [each for each in self._table_groups if isinstance(each, dict)]
        self.state = self._dense[0].state if self._dense else self.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds it to the dense optimizer."""
        if not self.param_groups:  # The base class's constructor is calling.
            return
        if not self._dense:
            raise ValueError("there is no dense optimizer to add the group to; give one as `dense`")
        self._dense[-1].add_param_group(param_group)
        self._list_groups()

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """If any gradient is not finite, raises `not_finite` and changes nothing."""
        self._seats.check_thread()
        self._check_no_step_is_pending()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._overflowed_on_any_rank(grad_scaler):
            return loss
        for parameters in self._on_server:
            parameters.check_unedited()
        checked = [
            (part.table.name, _checked_arrays(part, self._in_lockstep), _checked_lr(part, group))
            for part, group in zip(self._parts, self._table_groups, strict=True)
        ]
        session = self._seats.session
        self._step = Step(
            [Batch(session(name), arrays, lr) for name, arrays, lr in checked],
            self._seats.queued,
            local=[each.step for each in self._dense if _has_parameters(each)],
            meanwhile=[weight.follow_step for weight in self._weights],
            afterwards=[partial(each.read, session(each.table.name)) for each in self._on_server],
        )
        self._finish_step()
        return loss

    def _finish_step(self) -> None:
        try:
            if self._step is not None:
                self._step.wait()
        except sw.SessionFailed:
            self._step = None  # Nothing is pending any more, and the session says why.
            raise
        except BaseException:
            for weight in self._weights:  # The step still needs them, whatever zero_grad() does.
                weight.gradient.replace_with_copy()
            raise
        self._step = None

    def _check_no_step_is_pending(self) -> None:
        if self._step is not None and self._step._is_pending:
            failure = sw.StepwireError(
                "step_pending",
                "the last optimizer.step() was cut short, and may yet be applied; call "
                "error.pending.wait() or optimizer.flush() to finish it, and do not send its "
                "batch again",
            )
            failure.pending = self._step
            raise failure

    def _overflowed_on_any_rank(self, scaler: Any) -> bool:
        if scaler is None:
            if hasattr(self, "found_inf"):
                raise RuntimeError(
                    f"GradScaler in torch {torch.__version__} gives no way to share an overflow "
                    "among ranks; use bfloat16, which needs no scaler, or torch 2.13"
                )
            return False
        _ranks.require_group("skipping a step under GradScaler", self._seats.world)
        if not scaler._found_inf_per_device(self):
            scaler.unscale_(self)
        # Written into the scaler's own flags, so that every rank also lowers its scale.
        flags = scaler._found_inf_per_device(self)
        found = bool(_ranks.summed(torch.tensor(float(any(flags.values())))))
        flags.setdefault(torch.device("cpu"), torch.zeros((), device="cpu")).fill_(found)
        return found

    @uncompiled
    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_` on the whole model, and returns the norm.

        Ranks that step together must all call it, and clip by the norm of their joint gradient.
        """
        if not self._in_lockstep:
            return nn.utils.clip_grad_norm_(self._model.parameters(), max_norm, norm_type)
        _ranks.require_group("clipping by the joint norm", self._seats.world)
        divisor = self._seats.world if self._seats.averaged else 1
        remote = {each for part in self._parts for each in _parameters_of(part)}
        held = [each for each in self._model.parameters() if each.grad is not None]
        joint = [each.grad for each in held if each not in remote]
        joint += [_ranks.joint_rows(*each.gradient.get()) / divisor for each in self._weights]
        joint += [_ranks.summed(each.gradient()) / divisor for each in self._on_server]
        norm = nn.utils.get_total_norm([g for g in joint if g is not None and g.numel()], norm_type)
        nn.utils.clip_grads_with_norm_(held, max_norm, norm)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """The dense optimizer's state, and each table's clock and learning rate. No rows."""
        self._check_no_step_is_pending()
        self.flush()
        return {
            "dense": [optimizer.state_dict() for optimizer in self._dense],
            "tables": {
                part.table.name: {
                    "step": part.table.step,
                    "group": {key: value for key, value in group.items() if key != "params"},
                }
                for part, group in zip(self._parts, self._table_groups, strict=True)
            },
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raises `step_mismatch` unless the tables are where they were, so load them first."""
        tables, names = state_dict.get("tables", {}), [part.table.name for part in self._parts]
        if sorted(tables) != sorted(names) or len(state_dict["dense"]) != len(self._dense):
            raise ValueError(
                f"this optimizer has the tables {names} and {len(self._dense)} dense optimizer(s), "
                f"and the state has {list(tables)} and {len(state_dict.get('dense', ()))}"
            )
        for part in self._parts:
            now, then = part.table.step, tables[part.table.name]["step"]
            # Outside Sync, other ranks move the clock at any time.
            if now < then or (now > then and self._seats.synchronous):
                raise sw.StepwireError(
                    "step_mismatch",
                    f"table {part.table.name!r} is at step {now}, but the optimizer's state was "
                    f"saved at step {then}; load the checkpoint that was saved with it first",
                )
        for optimizer, state in zip(self._dense, state_dict["dense"], strict=True):
            optimizer.load_state_dict(state)
        for name, group in zip(names, self._table_groups, strict=True):
            group.update(copy.deepcopy(tables[name]["group"]))
        self._list_groups()
        self._read_parameters()
        for parameters in self._on_server:  # The model's state, which may come next, has copies.
            parameters.allow_edits()

    def flush(self) -> None:
        """Returns once the servers have applied all that this rank has stepped."""
        self._finish_step()
        self._seats.flush()

    def close(self) -> None:
        """Ends this rank's sessions, once all its steps are applied. The others go on."""
        self._finish_step()
        self._seats.close()
        self._leave_sessions()
        self._read_parameters()

    def _leave_sessions(self) -> None:
        self._step = None
        for weight in self._weights:
            weight.forget_prefetches()
        for parameters in self._on_server:
            parameters.leave_session()

    def _read_parameters(self) -> None:
        for parameters in self._on_server:
            parameters.read(parameters.table)

    def __enter__(self) -> Self:
        self._seats.expect()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if cause is None:
            self.close()
        else:
            self._seats.abort(cause)
            self._leave_sessions()

    def __getstate__(self) -> dict[str, Any]:
        """For `copy.deepcopy`. Like the base class, it leaves out hooks and a scheduler's patch."""
        return {
            name: value
            for name, value in vars(self).items()
            if name != "step" and not name.endswith("_hooks")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._give_sessions()


def _has_parameters(optimizer: torch.optim.Optimizer) -> bool:
    return any(group["params"] for group in optimizer.param_groups)


def _checked_lr(part: _Part, group: MutableMapping[str, Any]) -> float:
    lr = float(group["lr"])
    if not 0 <= lr <= _FLOAT32_MAX:
        raise ValueError(f"table {part.table.name!r}: lr must be finite and not negative, not {lr}")
    return lr


def _checked_arrays(part: _Part, in_lockstep: bool) -> tuple[Any, ...]:
    *keys, gradient = part.gradient.get() if isinstance(part, Weight) else (part.gradient(),)
    values = on_host(gradient).numpy()
    if values.size and not (math.isfinite(values.min()) and math.isfinite(values.max())):
        where = f" for id {int(keys[0][np.isfinite(values).all(axis=1).argmin()])}" if keys else ""
        raise sw.StepwireError(
            "not_finite",
            f"table {part.table.name!r}: the gradient{where} is not finite, so nothing was "
            f"stepped; {_SKIP_TOGETHER if in_lockstep else _SKIP_ALONE}",
        )
    return (*(each.numpy() for each in keys), values)
