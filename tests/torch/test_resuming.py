import pytest
import torch
from torch.optim.lr_scheduler import StepLR

import stepwire as sw
from stepwire.torch import Checkpoints, Embedding, Optimizer, distribute
from tests.support.sites import raises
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


def test_an_optimizer_from_before_an_alter_does_not_train_at_the_old_rate():
    with sw.connect("local://") as client:
        model = Embedding(client.table("items", 1, optimizer=sw.SGD(1), initializer=sw.Zeros()))
        optimizer = Optimizer(model)
        client.table("items").alter(optimizer=sw.SGD(0.25))
        with raises("config_mismatch", "make a new one"), optimizer:
            optimizer.step()
        with Optimizer(model) as optimizer:
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
        assert model.table.pull(1).item() == -0.25


def test_a_job_is_resumed_with_a_changed_setting(tmp_path):
    evicting = {"table_options": {"users*": {"evict_after": 100}}}
    with sw.connect("local://") as client:

        def started(**options):
            model, optimizer = distribute(*make("Adagrad"), client, **options)
            checkpoints = Checkpoints(tmp_path, model, optimizer)
            return model, optimizer, checkpoints, checkpoints.restore()

        model, optimizer, checkpoints, _ = started()
        with optimizer:
            train(model, optimizer, [batch(0)])
            checkpoints.save(1)
        with pytest.raises(ValueError, match=r"evict_after=100, not None.*strict=False"):
            started(**evicting)
        model, _, checkpoints, step = started()
        model.users.table.alter(evict_after=100)
        checkpoints.save(step)
        model, optimizer, _, step = started(**evicting)
        with optimizer:
            train(model, optimizer, [batch(step)])
        assert (step, model.users.table.step) == (1, 2)
