"""What ranks that step together must agree on, found through `torch.distributed`."""

import io
import os
import secrets
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

import stepwire as sw
from stepwire._runs._claims import Run
from stepwire.torch.modules._gradient import Gradient, merged

_Result = TypeVar("_Result")
_RELEASE_SECONDS = 1.0  # Gloo needs only a turn on a core. Any other holder must not hang a rank.


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank_and_world(rank: int | None, world: int | None) -> tuple[int, int]:
    known = (distributed.get_rank(), distributed.get_world_size()) if is_distributed() else (0, 1)
    return known[0] if rank is None else rank, known[1] if world is None else world


def _has_group(world: int) -> bool:
    return is_distributed() and distributed.get_world_size() == world


def _name_of_group() -> str:
    """The first rank to come decides. A collective would hang ranks that come far apart."""
    store = distributed.distributed_c10d._get_default_store()
    return store.compare_set("stepwire/job", "", f"torch-{secrets.token_hex(8)}").decode()


def job_of_group(world: int) -> str | None:
    """The job that the process group has drawn, if its ranks are the session's and have none."""
    return _name_of_group() if _has_group(world) and not os.environ.get("STEPWIRE_JOB") else None


def run_of(table: str, rank: int, world: int, options: dict[str, Any]) -> Run:
    """The run that is taking up this table. Outside `Sync`, a job's restarts go on with its run."""
    job = options.get("job") or os.environ.get("STEPWIRE_JOB")
    is_synchronous = isinstance(options.get("mode"), sw.Sync | None)
    if job and not (is_synchronous and _has_group(world)):
        return Run(f"job {job}", rank, world, False)
    if world == 1:
        return Run(secrets.token_hex(8), rank, world, True)
    if not _has_group(world):
        return Run("", rank, world, False)
    # One group may train one model after another, and each rank counts them alike.
    count = distributed.distributed_c10d._get_default_store().add(f"stepwire/{rank}/{table}", 1)
    return Run(f"{_name_of_group()}/{count}", rank, world, True)


def require_group(purpose: str, world: int) -> None:
    if not _has_group(world):
        raise RuntimeError(
            f"{purpose} needs all {world} ranks to agree; call "
            "torch.distributed.init_process_group() with the same ranks first"
        )


def device_of(model: nn.Module) -> torch.device:
    """The model's accelerator, or the CPU if it is on none."""
    devices = (each.device for each in model.parameters())
    return next((each for each in devices if each.type not in ("cpu", "meta")), torch.device("cpu"))


def _group_device(device: torch.device) -> torch.device:
    """A model's GPU need not be the current one, and NCCL hangs if ranks share one."""
    if "cpu:" in distributed.get_backend_config():
        return torch.device("cpu")
    if device.type == "cpu":
        return torch.accelerator.current_accelerator() or torch.device("cuda")
    return device


def _holders(tensor: Tensor) -> tuple[int, int]:
    return tensor._use_count(), sys.getrefcount(tensor)  # type: ignore[attr-defined]


def summed(values: Tensor, device: torch.device) -> Tensor:
    """Returns the sum of the values over all ranks. `device` is the model's."""
    total = values.to(_group_device(device), copy=True)
    ours = _holders(total)
    distributed.all_reduce(total)
    # Gloo's thread lets go of the tensor after the call, and takes the GIL for that. If Python is
    # exiting by then, the process aborts. So every collective of ours is this one, and waits.
    if "gloo" in distributed.get_backend_config() and total.is_cpu:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while _holders(total) != ours and time.monotonic() < deadline:
            time.sleep(0)
    return total.to(values.device)


def _gathered(share: Tensor, device: torch.device) -> list[Tensor]:
    """Every rank's share, which may be of any length."""
    counts = torch.zeros(distributed.get_world_size(), dtype=torch.int64, device="cpu")
    counts[distributed.get_rank()] = len(share)
    sizes = summed(counts, device).tolist()
    whole = share.new_zeros(sum(sizes), *share.shape[1:])
    whole.split(sizes)[distributed.get_rank()].copy_(share)  # type: ignore[no-untyped-call]
    return list(summed(whole, device).split(sizes))  # type: ignore[no-untyped-call]


def joint_rows(gradient: Gradient, device: torch.device) -> Tensor:
    """Every rank's rows, with those of equal keys summed."""
    held = map(torch.from_numpy, gradient.get() or gradient.nothing())
    keys, rows = (torch.cat(_gathered(each, device)).numpy() for each in held)
    return torch.from_numpy(merged(keys, rows)[1])


def _serialized_by_all(own: object, device: torch.device) -> list[Tensor]:
    torch.save(own, file := io.BytesIO())  # Plain pickle cannot read back tensors of some dtypes.
    return _gathered(torch.frombuffer(file.getbuffer(), dtype=torch.uint8), device)


def _deserialized(data: Tensor) -> Any:
    return torch.load(io.BytesIO(data.numpy().data), weights_only=False)


def from_all(own: _Result, device: torch.device) -> list[_Result]:
    """Waits for every rank, and returns what each has given."""
    return list(map(_deserialized, _serialized_by_all(own, device)))


def from_rank_0(work: Callable[[], _Result], device: torch.device) -> _Result:
    """Gives every rank the result of rank 0's work, or its error."""
    outcome: list[Any] = [None, None]
    if distributed.get_rank() == 0:
        try:
            outcome[0] = work()
        except Exception as failure:
            outcome[1] = failure
        _serialized_by_all(outcome, device)
    else:
        outcome = _deserialized(_serialized_by_all(None, device)[0])
    if outcome[1] is not None:
        raise outcome[1]
    result: _Result = outcome[0]
    return result


def overflowed_anywhere(
    scaler: Any, optimizer: torch.optim.Optimizer, world: int, device: torch.device
) -> bool:
    """Unscales the gradients, if that has yet to be done."""
    require_group("skipping a step under GradScaler", world)
    if not scaler._found_inf_per_device(optimizer):
        scaler.unscale_(optimizer)
    # The result goes into the scaler's own flags, so that every rank also lowers its scale.
    flags = scaler._found_inf_per_device(optimizer)
    found = bool(summed(torch.tensor(float(any(flags.values()))), device))
    flags.setdefault(torch.device("cpu"), torch.zeros((), device="cpu")).fill_(found)
    return found
