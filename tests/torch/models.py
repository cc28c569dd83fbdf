"""A small model that uses embeddings in every way, and batches for it."""

import torch
from torch import nn, optim

from stepwire.torch import Optimizer, to_torch

ROWS, DIM = 30, 4


class Model(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.users = nn.Embedding(ROWS, DIM, padding_idx=0, sparse=sparse)
        self.tags = nn.EmbeddingBag(ROWS, DIM, padding_idx=0, sparse=sparse)
        self.head = nn.Linear(3 * DIM, 1)

    def forward(self, *batch):
        users, friends, tags, targets = (each.to(self.head.bias.device) for each in batch)
        features = torch.cat([self.users(users), self.users(friends), self.tags(tags)], dim=1)
        return (self.head(features.tanh())[:, 0].float() - targets).square().mean()


def make(rule="SGD", seed=0, sparse=True, device="cpu"):
    """A model and a list of its optimizers."""
    torch.manual_seed(seed)
    model = Model(sparse).to(device)
    if rule == "SparseAdam":
        rows = optim.SparseAdam([model.users.weight, model.tags.weight], 0.02, (0.8, 0.9), 1e-6)
        return model, [rows, optim.Adam(model.head.parameters(), 0.01)]
    options = {"initial_accumulator_value": 0.01, "eps": 1e-6} if rule == "Adagrad" else {}
    return model, [getattr(optim, rule)(model.parameters(), lr=0.1, **options)]


def batch(step, rank=0, size=8):
    random = torch.Generator().manual_seed(100 * step + rank)
    users, friends = torch.randint(ROWS, (2, size), generator=random)
    tags = torch.randint(ROWS, (size, 3), generator=random)
    return users, friends, tags, (users % 3).float()


def padding_batch(size=8):
    ids = torch.zeros(size, dtype=torch.int64)
    return ids, ids, ids[:, None].repeat(1, 3), torch.ones(size)


def joined(*batches):
    return [torch.cat(field) for field in zip(*batches, strict=True)]


def train(model, optimizers, batches):
    """Returns the losses."""
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    losses = []
    for each in batches:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = model(*each)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same_weights(converted, original, tolerance=1e-5):
    found = to_torch(converted).state_dict()
    torch.testing.assert_close(
        found, original.state_dict(), atol=tolerance, rtol=tolerance, check_device=False
    )


def assert_one_step_is_equal(ours, *inputs, device="cpu"):
    stock = ours.to_torch(10).to(device)
    with Optimizer(ours) as optimizer:
        outputs = [module(*inputs) for module in (ours, stock)]
        torch.testing.assert_close(*outputs)
        for output in outputs:
            (output + 1).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(ours.to_torch(10).weight, (stock.weight - stock.weight.grad).cpu())
