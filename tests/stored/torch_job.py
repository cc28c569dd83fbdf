"""A PyTorch job whose bits depend on neither the CPU nor the release of torch.

Each sum has two terms, and each of the dense optimizer's factors is a power of two.
"""

import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from stepwire.torch import Checkpoints, distribute
from tests.stored.jobs import contents


class Job:
    def __init__(self, client, dense_on_server):
        model = nn.Module()
        model.items = nn.Embedding.from_pretrained(torch.arange(16.0).view(8, 2) / 8, freeze=False)
        model.scale = nn.Parameter(torch.tensor([0.5, -1.0]))
        optimizers = [
            torch.optim.Adagrad(model.items.parameters(), 0.125),
            torch.optim.SGD([model.scale], 0.25, momentum=0 if dense_on_server else 0.5),
        ]
        self.client = client
        self.model, self.optimizer = distribute(
            model, optimizers, client, dense_on_server=dense_on_server
        )
        self.scheduler = StepLR(self.optimizer, 3, 0.5)

    def pieces(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def checkpoints(self, folder):
        return Checkpoints(folder, self.model, self.optimizer, keep=1)

    def train(self, steps):
        for _ in range(steps):
            step = self.scheduler.last_epoch
            self.optimizer.zero_grad()
            rows = self.model.items(torch.tensor([step % 8, (step + 1) % 8]))
            (rows * self.model.scale).sum().backward()
            self.optimizer.step()
            self.scheduler.step()
        self.optimizer.flush()

    def state(self):
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return contents(self.client) | {"scale": str(self.model.scale.tolist()), "lr": str(rates)}
