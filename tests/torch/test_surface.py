"""What the source does not show of the surface: attributes at run time, and keys in saved files."""

import torch

from stepwire.torch import Embedding, EmbeddingBag, Optimizer
from tests.pins.test_surface import assert_has_the_members_of


def test_objects_have_the_pinned_members_and_no_others(client):
    table = client.table("items", 2)
    for module in (Embedding(table), EmbeddingBag(table)):
        path = f"stepwire.torch.{type(module).__name__}"
        assert_has_the_members_of(path, module, beside=torch.nn.Module())
    stock = torch.optim.Optimizer([torch.zeros(1)], {})
    assert_has_the_members_of("stepwire.torch.Optimizer", Optimizer(module), beside=stock)


def test_saved_files_keep_their_keys(client):
    module = Embedding(client.table("items", 2))
    assert list(module.state_dict()) == ["_remote.version"]
    assert Optimizer(module).state_dict() == {
        "dense": [],
        "tables": {"items": {"step": 0, "group": {"lr": 0.01, "table": "items"}}},
    }
