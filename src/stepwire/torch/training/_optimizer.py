"""The optimizer that sends a model's gradients to its tables."""

import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn

import stepwire as sw
from stepwire.torch.modules._collections import Collection
from stepwire.torch.modules._stand_ins import Slot, Switch, cannot_train
from stepwire.torch.modules._tracing import uncompiled
from stepwire.torch.modules._weight import Weight
from stepwire.torch.modules._weight_user import WeightUser
from stepwire.torch.training import _ranks
from stepwire.torch.training._groups import Groups, State, refuse_regrouping, remove_parameters
from stepwire.torch.training._parameters import ServerParameters
from stepwire.torch.training._seats import Seats
from stepwire.torch.training._state_dict import check_state, load_state, saved_state
from stepwire.torch.training._trainer import Trainer
from stepwire.torch.training._wrappers import Optimizers, has_keyed_wrapper, listed

Part = Weight | ServerParameters


def tie_weights(model: nn.Module) -> list[Weight]:
    """Leaves one weight for each table, because a rank has one seat at a table."""
    weights: dict[str, Weight] = {}
    for module in list(model.modules()):
        if isinstance(module, Collection):
            module._wiring = None
        elif isinstance(module, WeightUser):
            first = weights.setdefault(module._remote.name, module._remote)
            if first.client is not module._remote.client:
                raise ValueError(
                    f"the model has tables named {first.name!r} from two clients; get them "
                    "from one client, or name them differently"
                )
            module._remote = first
    return list(weights.values())


def parameters_of(part: Part) -> list[Tensor]:
    return list(part.parameters()) if isinstance(part, Weight) else part.parameters


class Optimizer(torch.optim.Optimizer):
    """Trains the tables of `model`, and steps `dense`, the optimizer of its other parameters.

    `param_groups` has the groups of `dense`, and then one for each table that `distribute` has not
    left in one of those. `session_options` are those of `Client.session`. Leaving a `with` block
    closes the session, or by an exception aborts it. The next training forward opens a new one.
    `resume` lets it go on with tables that another run has trained.
    """

    params: dict[str, Tensor]
    """The parameters by name, as TorchRec's wrappers want them."""

    def __init__(
        self,
        model: nn.Module,
        dense: Optimizers | None = None,
        *,
        rank: int | None = None,
        world: int | None = None,
        resume: bool = False,
        **session_options: Any,
    ) -> None:
        parts: list[Part] = [*tie_weights(model), *ServerParameters.of(model)]
        for local in listed(dense):  # Its rate and its rule would not reach a converted table.
            for each in (p for group in local.param_groups for p in group["params"]):
                if isinstance(each, Slot) and each.is_converted:
                    raise cannot_train(local, each)
        self._set_up(
            model, dense, parts, _ranks.rank_and_world(rank, world), resume, session_options
        )

    def _set_up(
        self,
        model: nn.Module,
        dense: Optimizers | None,
        parts: list[Part],
        seat: tuple[int, int],
        resume: bool,
        session_options: dict[str, Any],
    ) -> None:
        if not parts:
            raise ValueError(
                "the model has no table; use stepwire.torch.Embedding in it, or distribute()"
            )
        self._model, self._dense = model, listed(dense)
        self._always_clears = has_keyed_wrapper(dense)
        switches = [each for each in model.modules() if isinstance(each, Switch)]
        self._switches = [each for each in switches if "switch" in each._parameters]
        self._seats = seats = Seats([part.binding for part in parts], *seat, session_options)
        own: dict[str, Any] = {
            part.name: {
                "params": parameters_of(part),
                "lr": part.binding.settings.optimizer.lr,
                "table": part.name,
            }
            for part in parts
        }
        self._groups = Groups(self._dense, own)
        super().__init__([{"params": []}], {"lr": parts[0].binding.settings.optimizer.lr})
        self.defaults["_save_param_groups"] = False  # TorchRec's CombinedOptimizer needs the key.
        has_slots = any(not isinstance(b.settings.optimizer, sw.SGD) for b in seats.bindings)
        self.state = self._state = State(self._dense, has_slots)  # type: ignore[assignment]
        self.params = dict(model.named_parameters())
        self._remote = {each for part in parts for each in parameters_of(part)}
        self._remote |= {each.switch for each in self._switches}
        stand_ins = {p for each in switches for p in each.parameters()}
        has_local = any(p.requires_grad for p in set(model.parameters()) - self._remote - stand_ins)
        if has_local and seats.threads > 1:
            raise ValueError(
                "in HalfAsync each thread has a copy of the model, and their dense weights would "
                "drift apart; use distribute(..., dense_on_server=True)"
            )
        seats.has_local_state = has_local and seats.synchronous
        for binding in seats.bindings:
            if not binding.has_run:
                run, found = _ranks.run_of(binding.name, *seat, session_options), binding.standing()
                binding.join(run, found, resume or not found.step)
            elif resume and binding.is_open:
                binding.adopt()
        for optimizer in self._dense:
            remove_parameters(optimizer, self._remote)
            optimizer.register_load_state_dict_post_hook(lambda _: self._list_groups())
        self._list_groups()

        has_replicas = seats.world > 1 and has_local and _ranks.is_distributed()
        in_lockstep = has_replicas or (seats.world > 1 and seats.synchronous)
        # GradScaler then calls step() after an overflow too, so that the ranks can compare notes.
        self._step_supports_amp_scaling = in_lockstep
        if in_lockstep:
            warnings.filterwarnings("ignore", "GradScaler is going to stop passing", FutureWarning)
        self._trainer = Trainer(self, parts, seats, self._groups, in_lockstep)
        for weight in self._trainer.weights:
            weight.slot.gradient.is_share = has_replicas

    def _list_groups(self) -> None:
        self.param_groups = self._groups.listed()
        self._listed = self.param_groups.copy()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds the group to the dense optimizer."""
        if not self.param_groups:  # The base class's constructor is calling.
            return
        if not self._dense:
            raise ValueError("there is no dense optimizer to add the group to; give one as `dense`")
        self._dense[-1].add_param_group(param_group)
        self._list_groups()

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        set_to_none |= self._always_clears
        self._trainer.zero_grad(set_to_none)
        for optimizer in filter(_has_parameters, self._dense):
            optimizer.zero_grad(set_to_none)
        for each in self._switches if set_to_none else ():
            each.tensor.grad = None

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """If any gradient is not finite, raises `not_finite` and changes nothing."""
        self._seats.check_thread()
        self._trainer.check_no_step_is_pending()
        if list(map(id, self.param_groups)) != list(map(id, self._listed)):
            refuse_regrouping()
        if self.state is not self._state:
            self._state.clear()
            self.state = self._state  # type: ignore[assignment]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if grad_scaler is None and hasattr(self, "found_inf"):
            raise RuntimeError(
                f"GradScaler in torch {torch.__version__} gives no way to share an overflow among "
                "ranks; use bfloat16, which needs no scaler, or torch 2.13"
            )
        if not (
            grad_scaler
            and _ranks.overflowed_anywhere(
                grad_scaler, self, self._seats.world, _ranks.device_of(self._model)
            )
        ):
            self._trainer.step([each.step for each in self._dense if _has_parameters(each)])
        return loss

    @uncompiled
    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_` on the whole model, and returns the norm.

        Ranks that step together must all call it, and clip by the norm of their joint gradient.
        """
        trainer = self._trainer
        if not trainer.in_lockstep:
            return nn.utils.clip_grad_norm_(self._model.parameters(), max_norm, norm_type)
        _ranks.require_group("clipping by the joint norm", self._seats.world)
        divisor = self._seats.world if self._seats.averaged else 1
        device = _ranks.device_of(self._model)
        held = [each for each in self._model.parameters() if each.grad is not None]
        gradients = [each.slot.gradient for each in trainer.weights]
        joint = [each.grad for each in held if each not in self._remote]
        joint += [
            _ranks.joint_rows(g, device) / divisor for g in gradients if g.before_backward is None
        ]
        joint += [_ranks.summed(each.gradient(), device) / divisor for each in trainer.on_server]
        norm = nn.utils.get_total_norm([g for g in joint if g is not None and g.numel()], norm_type)
        nn.utils.clip_grads_with_norm_(held, max_norm, norm)
        # The joint gradients are gathered on the CPU, but PyTorch's norm is where the model is.
        return norm.to(held[0].device) if held else norm

    def state_dict(self) -> dict[str, Any]:
        """The dense optimizer's state, and each table's clock and learning rate. No rows."""
        self._trainer.settle()
        extra = self._state.extra
        wrappers = {name: extra[each] for name, each in self.params.items() if extra.get(each)}
        return saved_state(self._dense, self._trainer.tables, self._groups, wrappers)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raises `step_mismatch` unless the tables are where they were, so load them first."""
        check_state(state_dict, len(self._dense), self._trainer.tables, self._seats.synchronous)
        self._state.extra = load_state(state_dict, self._dense, self._groups, self.params)
        self._list_groups()
        for parameters in self._trainer.on_server:
            parameters.read(parameters.binding.client)

    def post_load_state_dict(self) -> None:
        """Does nothing. TorchRec's wrappers call this method."""

    @property
    def session_step(self) -> int:
        """`session.step`, at which a restart goes on. Reading it opens the session."""
        return self._trainer.session_step()

    def flush(self) -> None:
        """Returns once the servers have applied all that this rank has stepped."""
        self._trainer.flush()

    def close(self) -> None:
        """Ends this rank's sessions, once all its steps are applied. The others go on."""
        self._trainer.close()

    def __enter__(self) -> Self:
        self._trainer.claim()
        self._seats.expect()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if cause is None or (isinstance(cause, SystemExit) and cause.code in (None, 0)):
            self.close()
        else:
            self._trainer.abort(cause)

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy leaves out hooks and a scheduler's patch, as the base class's does."""
        return {
            name: value
            for name, value in vars(self).items()
            if name != "step" and not name.endswith("_hooks")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._trainer.claim()


def _has_parameters(optimizer: torch.optim.Optimizer) -> bool:
    return any(group["params"] for group in optimizer.param_groups)
