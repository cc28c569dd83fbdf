"""The dense table that the peers share, on the fastest stock kernels. It does no hashing."""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray

from stepwire.cli._workloads import LR, Rows, Workload

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class DenseTable:
    def __init__(self, workload: Workload) -> None:
        self.rows = workload.initial_table()
        self.tensor = torch.from_numpy(self.rows)
        self.scratch = torch.empty(workload.rows, workload.dim)
        self.scale = -LR / workload.world

    def pull(self, ids: NDArray[np.int64]) -> Rows:
        return self.rows.take(ids, axis=0)

    def apply(self, ids: torch.Tensor, grads: torch.Tensor) -> None:
        if len(ids) < 256:
            self.tensor.index_add_(0, ids, grads, alpha=self.scale)
        else:  # alpha=1 takes torch's sorted fast path, about twice as quick.
            self.tensor.index_add_(0, ids, torch.mul(grads, self.scale, out=self.scratch))
