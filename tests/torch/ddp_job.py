"""Each rank of two, under torchrun, checks itself against one process on the joint batches.

Its argument is the device.
"""

import contextlib
import sys
import tempfile

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import stepwire as sw
from stepwire.torch import Checkpoints, distribute
from tests.torch import models
from tests.torch.models import assert_same_weights, batch, joined, padding_batch, train


def make(rule, **options):
    return models.make(rule, device=DEVICE, **options)


def convert(name, rule="Adagrad", **options):
    # Each rank starts from other weights, as in a job that sets no seed.
    model, optimizer = distribute(*make(rule, seed=RANK), CLIENT, prefix=f"{name}/", **options)
    ddp = model if options.get("dense_on_server") else DistributedDataParallel(model)
    return model, ddp, optimizer


def share(step, rank):
    return padding_batch() if (step, rank) == (2, 1) else batch(step, rank)


def joint(step):
    return joined(share(step, 0), share(step, 1))


def joint_batch(name, rule, **options):
    original, stock = make(rule)
    model, ddp, optimizer = convert(name, rule, **options)
    with optimizer:
        for step in range(6):
            train(ddp, optimizer, [share(step, RANK)])
            train(original, stock, [joint(step)])
            if RANK == 0:  # Rank 1 is already waiting in its next step.
                with torch.no_grad():
                    torch.testing.assert_close(model(*batch(99)), original(*batch(99)))
    assert_same_weights(model, original)


def table_unused_on_one_rank(name):
    def without_tags(model):
        return model.tags.register_forward_hook(lambda _, __, bags: bags.detach())

    original, (stock,) = make("SGD")
    model, optimizer = distribute(*make("SGD", seed=RANK), CLIENT, prefix=f"{name}/")
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    with optimizer:
        for step in range(2):
            with without_tags(model) if step == RANK else contextlib.nullcontext():
                train(ddp, optimizer, [batch(step, RANK)])
            stock.zero_grad()
            with without_tags(original):
                (original(*batch(step, step)) / 2).backward()
            (original(*batch(step, 1 - step)) / 2).backward()
            stock.step()
    assert_same_weights(model, original)


def uneven_inputs(name):
    original, (stock,) = make("SGD")
    model, ddp, optimizer = convert(name, "SGD")
    for sizes in ((2, 4), (3, 0)):
        with ddp.join(), optimizer:
            train(ddp, optimizer, [batch(step, RANK) for step in range(sizes[RANK])])
        for step in range(max(sizes)):
            stock.zero_grad()
            sum(original(*batch(step, r)) / 2 for r in range(2) if step < sizes[r]).backward()
            stock.step()
    distributed.barrier()
    assert_same_weights(model, original)


def accumulation_and_clipping(name, **options):
    original, (stock,) = make("SGD", sparse=False)
    model, ddp, optimizer = convert(name, "SGD", **options)
    with optimizer:
        for step in range(0, 6, 2):
            for each in (stock, optimizer):
                each.zero_grad()
            with ddp.no_sync() if ddp is not model else torch.enable_grad():
                ddp(*share(step, RANK)).backward()
            ddp(*share(step + 1, RANK)).backward()
            (original(*joint(step)) + original(*joint(step + 1))).backward()
            if ddp is not model:
                with pytest.raises(RuntimeError, match=r"use optimizer\.clip_grad_norm_"):
                    nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
                with pytest.raises(RuntimeError, match="only its share"):
                    nn.utils.clip_grad_value_(model.users.parameters(), 0.1)
            norm = nn.utils.clip_grad_norm_(original.parameters(), 0.1)
            torch.testing.assert_close(optimizer.clip_grad_norm_(0.1), norm)
            for each in (stock, optimizer):
                each.step()
    assert_same_weights(model, original)


def overflow_in_one_ranks_rows(name, unscale_first):
    original, stock = make("Adagrad")
    model, ddp, optimizer = convert(name)
    scaler = torch.amp.GradScaler(DEVICE, 1024.0)
    with optimizer:
        for step in range(4):
            optimizer.zero_grad()
            loss = ddp(*share(step, RANK))
            if (step, RANK) == (1, 1):  # DDP's gradients stay finite, and tell rank 0 nothing.
                loss = loss + model.users([5]).sum() * 1e38
            scaler.scale(loss).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    train(original, stock, map(joint, (0, 2, 3)))
    assert (scaler.get_scale(), model.users.table.step) == (512, 3)
    assert_same_weights(model, original)


def second_run_and_a_restore(name):
    model, ddp, optimizer = convert(name)
    with tempfile.TemporaryDirectory() as folder:  # Only rank 0's is used.
        checkpoints = Checkpoints(folder, model, optimizer)
        with optimizer:
            train(ddp, optimizer, [share(0, RANK)])
        torch.manual_seed(RANK)
        # Plain pickle cannot carry the first, and the second has no address.
        extra = [torch.ones(2, dtype=torch.uint32), torch.eye(2).to_sparse()]
        checkpoints.save(extra)
        drawn = torch.rand(3, device=DEVICE)
        model, ddp, optimizer = convert(name)
        with pytest.raises(sw.StepwireError, match=r"restore\(\).*resume=True"):
            train(ddp, optimizer, [share(1, RANK)])
        torch.testing.assert_close(Checkpoints(folder, model, optimizer).restore(), extra)
    assert torch.equal(torch.rand(3, device=DEVICE), drawn)
    with optimizer:
        train(DistributedDataParallel(model), optimizer, [share(1, RANK)])
    original, stock = make("Adagrad")
    train(original, stock, map(joint, range(2)))
    assert_same_weights(model, original)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    DEVICE, RANK, CLIENT = sys.argv[1], distributed.get_rank(), sw.connect()
    scenarios = [
        (joint_batch, {"rule": "SGD"}),
        (joint_batch, {"rule": "Adagrad"}),
        (joint_batch, {"rule": "SparseAdam"}),
        (joint_batch, {"rule": "Adagrad", "dense_on_server": True}),
        (table_unused_on_one_rank, {}),
        (uneven_inputs, {}),
        (accumulation_and_clipping, {}),
        (accumulation_and_clipping, {"dense_on_server": True}),
        (overflow_in_one_ranks_rows, {"unscale_first": False}),
        (overflow_in_one_ranks_rows, {"unscale_first": True}),
        (second_run_and_a_restore, {}),
    ]
    for number, (scenario, options) in enumerate(scenarios):
        scenario(f"job{number}", **options)
    print(f"rank {RANK} passed {len(scenarios)} scenarios\n", end="")
    distributed.destroy_process_group()
