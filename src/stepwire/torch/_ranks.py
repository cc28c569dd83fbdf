"""What ranks that step together must agree on, found through `torch.distributed`."""

import torch
from torch import Tensor, distributed

from stepwire.torch._gradient import merged


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank_and_world(rank: int | None, world: int | None) -> tuple[int, int]:
    known = (distributed.get_rank(), distributed.get_world_size()) if is_distributed() else (0, 1)
    return known[0] if rank is None else rank, known[1] if world is None else world


def require_group(purpose: str, world: int) -> None:
    if not is_distributed() or distributed.get_world_size() != world:
        raise RuntimeError(
            f"{purpose} needs all {world} ranks to agree; call "
            "torch.distributed.init_process_group() with the same ranks first"
        )


def summed(values: Tensor) -> Tensor:
    """Over all ranks."""
    device = "cpu" if distributed.get_backend() != "nccl" else "cuda"
    total = values.to(device, copy=True)
    distributed.all_reduce(total)
    return total.to(values.device)


def joint_rows(keys: Tensor, rows: Tensor) -> Tensor:
    """Every rank's rows, with those of equal keys summed."""
    counts = torch.zeros(distributed.get_world_size(), dtype=torch.int64)
    counts[distributed.get_rank()] = len(keys)
    counts = summed(counts)
    start, total = int(counts[: distributed.get_rank()].sum()), int(counts.sum())

    def gathered(share: Tensor) -> Tensor:
        whole = share.new_zeros(total, *share.shape[1:])
        whole[start : start + len(share)] = share
        return summed(whole)

    return merged(gathered(keys), gathered(rows))[1]
