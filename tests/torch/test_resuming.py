import pytest
import torch
from torch.optim.lr_scheduler import StepLR

import stepwire as sw
from stepwire.torch import distribute
from tests.torch.models import batch, make, train


def job(folder, steps, rule, resume=False, **options):
    """On a server of its own. Returns all that it has learnt."""
    with sw.connect("local://") as client:
        model, optimizer = distribute(*make(rule, seed=int(resume)), client, **options)
        pieces = {"model": model, "optimizer": optimizer, "scheduler": StepLR(optimizer, 3, 0.5)}
        if resume:
            client.load(folder / "tables")
            for name, state in torch.load(folder / "state.pt").items():
                pieces[name].load_state_dict(state)
        with optimizer:
            for step in steps:
                train(model, optimizer, [batch(step)])
                pieces["scheduler"].step()
            torch.save(
                {name: each.state_dict() for name, each in pieces.items()}, folder / "state.pt"
            )
            client.save(folder / "tables")
        digests = [module.table.digest() for module in (model.users, model.tags)]
        return digests, model.head.weight.tolist()


@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize("rule", ["Adagrad", "SparseAdam"])
def test_a_job_stopped_and_resumed_ends_with_the_same_digest(tmp_path, rule, dense_on_server):
    options = {"rule": rule, "dense_on_server": dense_on_server}
    undisturbed = job(tmp_path, range(10), **options)
    assert job(tmp_path, range(4), **options) != undisturbed
    assert job(tmp_path, range(4, 10), resume=True, **options) == undisturbed
