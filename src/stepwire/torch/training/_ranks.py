"""What ranks that step together must agree on, found through `torch.distributed`."""

import os
import secrets
from typing import Any

import torch
from torch import Tensor, distributed

from stepwire.torch.modules._gradient import Gradient, merged


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank_and_world(rank: int | None, world: int | None) -> tuple[int, int]:
    known = (distributed.get_rank(), distributed.get_world_size()) if is_distributed() else (0, 1)
    return known[0] if rank is None else rank, known[1] if world is None else world


def job_of_group(world: int) -> str | None:
    """The job that the process group has drawn, if its ranks are the session's and have none."""
    if os.environ.get("STEPWIRE_JOB") or not is_distributed():
        return None
    if distributed.get_world_size() != world:
        return None
    # The first rank to come decides. A collective would hang ranks that come at different times.
    store = distributed.distributed_c10d._get_default_store()
    return store.compare_set("stepwire/job", "", f"torch-{secrets.token_hex(8)}").decode()


def require_group(purpose: str, world: int) -> None:
    if not is_distributed() or distributed.get_world_size() != world:
        raise RuntimeError(
            f"{purpose} needs all {world} ranks to agree; call "
            "torch.distributed.init_process_group() with the same ranks first"
        )


def summed(values: Tensor) -> Tensor:
    """Returns the sum of the values over all ranks."""
    device = (
        "cpu"
        if "cpu:" in distributed.get_backend_config()
        else torch.accelerator.current_accelerator() or "cuda"
    )
    total = values.to(device, copy=True)
    distributed.all_reduce(total)
    return total.to(values.device)


def joint_rows(gradient: Gradient) -> Tensor:
    """Every rank's rows, with those of equal keys summed."""
    keys, rows = map(torch.from_numpy, gradient.get() or gradient.nothing())
    counts = torch.zeros(distributed.get_world_size(), dtype=torch.int64, device="cpu")
    counts[distributed.get_rank()] = len(keys)
    counts = summed(counts)
    start, total = int(counts[: distributed.get_rank()].sum()), int(counts.sum())

    def gathered(share: Tensor) -> Any:
        whole = share.new_zeros(total, *share.shape[1:])
        whole[start : start + len(share)] = share
        return summed(whole).numpy()

    return torch.from_numpy(merged(gathered(keys), gathered(rows))[1])


def overflowed_anywhere(scaler: Any, optimizer: torch.optim.Optimizer, world: int) -> bool:
    """Unscales the gradients, if that has yet to be done."""
    require_group("skipping a step under GradScaler", world)
    if not scaler._found_inf_per_device(optimizer):
        scaler.unscale_(optimizer)
    # The result goes into the scaler's own flags, so that every rank also lowers its scale.
    flags = scaler._found_inf_per_device(optimizer)
    found = bool(summed(torch.tensor(float(any(flags.values())))))
    flags.setdefault(torch.device("cpu"), torch.zeros((), device="cpu")).fill_(found)
    return found
