"""A converted model scores from a read-only server as it did in training."""

import pytest
import torch

import stepwire as sw
from stepwire.torch import Checkpoints, distribute
from tests.support.sites import PATIENCE, fresh_url, raises

IDS = torch.tensor([[7, 42], [3, 5000]])  # The last has no row.


def converted(client, **options):
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(100, 8), torch.nn.Linear(8, 1))
    return distribute(model, torch.optim.Adagrad(model.parameters(), lr=0.1), client, **options)


@pytest.mark.parametrize("source", ["follow", "checkpoint"])
def test_distribute_attaches_to_it(tmp_path, source):
    with sw.Server(url := fresh_url("shm")), sw.connect(url) as client:
        model, optimizer = converted(client)
        with optimizer:
            model(IDS[:1]).sum().backward()
            optimizer.step()
            Checkpoints(tmp_path, model, optimizer).save()
            if source == "follow":  # Its rows move on from the saved layers.
                optimizer.zero_grad()
                optimizer.step()
        options = {source: url if source == "follow" else tmp_path / "latest"}
        with sw.Server(copy := fresh_url("shm"), **options), sw.connect(copy, PATIENCE) as reader:
            served, unused = converted(reader, resume=True)
            served.load_state_dict(torch.load(tmp_path / "latest/model.pt"))
            with torch.no_grad():
                assert torch.equal(served(IDS), model(IDS))
            with raises("read_only", "no_grad" if source == "follow" else "checkpoint"):
                unused.step()


def test_another_optimizer_than_the_trainers_is_told_what_to_give():
    with sw.connect("local://") as client:
        with (optimizer := converted(client)[1]):
            optimizer.step()
        model = torch.nn.Sequential(torch.nn.EmbeddingBag(100, 8))
        with raises("config_mismatch", r"Adagrad.*Give distribute\(\) the optimizer"):
            distribute(model, torch.optim.SGD(model.parameters(), lr=0.1), client)[0](IDS)
        with pytest.raises(ValueError, match="the trainer's optimizer"):
            distribute(torch.nn.Embedding(1, 1), None, client)
