"""All that this PyTorch and TorchRec offer is honoured, at its default, or refused by name.

A release with something new fails here, until the lists have it.
"""

import dataclasses
import inspect

import pytest
import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad

import stepwire as sw
from stepwire.torch import EmbeddingBagCollection, EmbeddingCollection, distribute
from stepwire.torch.converting import _fused, _matching, _torchrec


def test_every_attribute_of_a_module_is_known():
    """The module stays the same object, so `nn.Module` itself runs its hooks."""
    used = {"num_embeddings", "embedding_dim", "padding_idx", "mode", "include_last_offset"}
    refused, without_effect = {"max_norm", "scale_grad_by_freq"}, {"norm_type", "sparse"}
    found = {*vars(nn.Embedding(1, 1)), *vars(nn.EmbeddingBag(1, 1))} - vars(nn.Module()).keys()
    assert found == used | refused | without_effect


@pytest.mark.parametrize(
    "hook", [n for n in dir(nn.Module) if n.startswith("register_") and "hook" in n]
)
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_every_hook_of_a_collections_member_runs_as_before(client, hook):
    def calls(convert):
        model, seen = bags(), []
        getattr(model.embedding_bags["t"], hook)(lambda *_: seen.append(1))
        convert(model, optim.SGD(model.parameters(), 0.1))
        model(keyed()).values().sum().backward()
        model.load_state_dict(model.state_dict())
        return len(seen)

    assert calls(lambda *both: distribute(*both, client)) == calls(lambda *_: None) > 0


@pytest.mark.parametrize("kind", [*_matching._KINDS, RowWiseAdagrad])
def test_every_keyword_of_an_optimizer_is_known(client, kind):
    model = nn.Embedding(2, 2)
    optimizer = kind(model.parameters(), lr=0.1)
    assert optimizer.defaults.keys() <= {
        *_matching.HONOURED,
        *_matching.WITHOUT_EFFECT,
        *_matching.REFUSED,
    }
    for keyword in [*(optimizer.defaults.keys() & _matching.REFUSED), "novelty"]:
        optimizer.defaults[keyword] = optimizer.param_groups[0][keyword] = True
        with pytest.raises(ValueError, match=f"{keyword}=True"):
            distribute(model, optimizer, client, sparse_updates=True)
        optimizer.defaults[keyword] = optimizer.param_groups[0][keyword] = False


def bags(device="cpu", weighted=False, **fields):
    config = EmbeddingBagConfig(10, 4, "t", feature_names=["a", "b"], **fields)
    return torchrec.EmbeddingBagCollection([config], weighted, torch.device(device))


def keyed(**parts):
    whole = {"keys": ["a", "b"], "values": torch.arange(6), "lengths": torch.tensor([1, 2, 3, 0])}
    return KeyedJaggedTensor(**whole | parts)


REFUSED_FIELDS = {
    *("data_type", "num_embeddings_post_pruning", "input_dim", "total_num_buckets"),
    *("use_virtual_table", "virtual_table_eviction_policy", "enable_embedding_update"),
    "stash_weights",
}


def test_every_field_of_a_config_is_known(client):
    fields = {
        f.name for kind in (EmbeddingBagConfig, EmbeddingConfig) for f in dataclasses.fields(kind)
    }
    assert fields == _torchrec.HONOURED | REFUSED_FIELDS
    for name in REFUSED_FIELDS:
        model = bags(**{name: 7})
        with pytest.raises(ValueError, match=f"{name}=7"):
            distribute(model, optim.SGD(model.parameters(), 0.1), client)


def fused(client, kind, **keywords):
    with torch.device("meta"):
        _apply_optimizer_in_backward(kind, (model := bags("meta")).parameters(), keywords)
    optimizer = distribute(model, [], client)[1]
    rule = model.embedding_bags["t"].table.optimizer
    assert [group["lr"] for group in optimizer.param_groups] == [rule.lr]
    return rule


def test_every_keyword_of_fbgemm_is_honoured_or_refused_by_name(client):
    accepted = _fused.HONOURED | _fused.WITHOUT_EFFECT
    assert _fused.DEFAULTS.keys() >= accepted
    for keyword in {*_fused.DEFAULTS, "misspelt"} - accepted - {"self"}:
        with pytest.raises(ValueError, match=f"{keyword}=7"):
            fused(client, RowWiseAdagrad, **{keyword: 7})
    assert fused(client, RowWiseAdagrad, max_norm=0.0, enforce_hbm=True) == sw.RowwiseAdagrad(0.01)


@pytest.mark.parametrize(
    ("kind", "keywords", "expected"),
    [
        (optim.SGD, {}, sw.SGD(0.01)),
        (torchrec.optim.SGD, {"learning_rate": 0.5}, sw.SGD(0.5)),
        (torchrec.optim.Adagrad, {"lr": 0.5, "eps": 1e-3}, sw.Adagrad(0.5, eps=1e-3)),
        (torchrec.optim.Adam, {"beta1": 0.5}, sw.Adam(0.01, (0.5, 0.999), late_eps=True)),
        (
            RowWiseAdagrad,
            {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.L2},
            sw.RowwiseAdagrad(0.01, weight_decay=0.5),
        ),
        (RowWiseAdagrad, {"weight_decay": 0.5}, "weight_decay_mode=NONE"),
        (
            RowWiseAdagrad,
            {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE},
            "DECOUPLE",
        ),
        (torchrec.optim.LAMB, {}, "LAMB"),
    ],
)
def test_an_optimizer_in_backward_has_fbgemms_defaults(client, kind, keywords, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            fused(client, kind, **keywords)
    else:
        assert fused(client, kind, **keywords) == expected


BAD_PARTS = {
    "keys": (["a", "a", "b", "b"], "twice"),
    "values": (torch.arange(7), "add up to 6"),
    "weights": (torch.ones(6), "is_weighted=True"),
    "lengths": (torch.tensor([1, 2, 3]), "stride does not share"),
    "offsets": (torch.tensor([0, 2, 3, 6, 6]), "offsets and its lengths"),
    "stride": (1, "stride does not share"),
    "stride_per_key": ([1, 3], "stride does not share"),
    "stride_per_key_per_rank": ([[1], [3]], "as many bags|Sizes of tensors"),
    "length_per_key": ([2, 4], "length_per_key and its lengths"),
    "offset_per_key": ([0, 2, 6], "offset_per_key and its lengths"),
    "inverse_indices": ((["a", "b"], torch.tensor([[0], [2]])), "inverse_indices must be below"),
}
CACHES = {"lengths_offset_per_key", "index_per_key", "jt_dict"}  # TorchRec fills these for itself.


def test_every_part_of_a_batch_is_known():
    assert inspect.signature(KeyedJaggedTensor.__init__).parameters.keys() - {"self"} == {
        *BAD_PARTS,
        *CACHES,
    }
    assert (
        inspect.signature(torchrec.JaggedTensor.__init__).parameters.keys() - {"self"}
        < BAD_PARTS.keys()
    )


@pytest.mark.parametrize("way", ["by hand", "converted", "hooked", "subclass"])
@pytest.mark.parametrize("part", BAD_PARTS)
def test_a_part_that_does_not_fit_the_rest_is_refused(client, way, part):
    model = bags()
    if way == "subclass":
        model.__class__ = type("Subclass", (type(model),), {})
    distribute(model, optim.SGD(model.parameters(), 0.1), client)
    if way == "hooked":
        model.embedding_bags["t"].register_forward_hook(lambda *_: None)
    if way == "by hand":
        model = EmbeddingBagCollection(dict.fromkeys("ab", model.embedding_bags["t"].table))
    with pytest.raises((ValueError, RuntimeError), match=BAD_PARTS[part][1]):
        model(keyed(**{part: BAD_PARTS[part][0]}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "parts",
    [
        {"lengths": torch.tensor([[1, 2], [3, 0]])},
        {"lengths": None, "offsets": torch.tensor([0, 1, 3, 6, 6]), "length_per_key": [3, 3]},
        {
            "stride_per_key_per_rank": [[2], [2]],
            "inverse_indices": (["b", "a"], torch.tensor([[1, 0], [0, 0]])),
        },
        {
            "stride_per_key_per_rank": [[3], [1]],
            "inverse_indices": (["a", "b"], torch.tensor([[2, 0], [0, 0]])),
        },
    ],
)
def test_our_collections_and_converted_ones_read_a_batch_as_torchrec_does(client, parts, dtype):
    expected = (model := bags()).to(dtype)(keyed(**parts)).values()
    distribute(model, optim.SGD(model.parameters(), 0.1), client)
    own = EmbeddingBagCollection(dict.fromkeys("ab", model.embedding_bags["t"].table)).to(dtype)
    torch.testing.assert_close(model(keyed(**parts)).values(), expected)
    torch.testing.assert_close(own(keyed(**parts)), expected.to(dtype))


def test_rows_take_the_dtype_and_strings_may_come_as_a_tuple(client):
    rows = EmbeddingCollection({"tag": (table := client.table("t", 2))}).double()
    for tags in (("red", "blue"), ("red", "blue", "green")):
        expected = torch.from_numpy(table.pull(list(tags))).double()
        torch.testing.assert_close(rows({"tag": tags})["tag"], expected)
    with pytest.raises(ValueError, match="cannot use inverse_indices"):
        rows(keyed(keys=["tag", "b"], inverse_indices=(["tag", "b"], torch.zeros(2, 2).long())))
