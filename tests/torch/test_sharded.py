"""Random habits of TorchRec programs, beside the `DistributedModelParallel` that we replace."""

import copy
import random

import pytest
import torch
import torchrec
from torch import distributed, nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_inference_model
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad, warmup
from torchrec.streamable import Pipelineable

from stepwire.torch import distribute, to_torch

CPU, ROWS, KEYS = torch.device("cpu"), 12, ["c", "a", "b"]
RULES = [
    (optim.SGD, {}),
    (torchrec.optim.SGD, {"lr": 0.3}),
    (optim.Adagrad, {"lr": 0.1}),
    (torchrec.optim.Adagrad, {"learning_rate": 0.2, "eps": 1e-3}),
    (RowWiseAdagrad, {"lr": 0.1}),
    (RowWiseAdagrad, {"eps": 1e-4}),  # FBGEMM has weight decay only on a GPU.
]


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


class Model(nn.Module):
    def __init__(self, rule, kind):
        super().__init__()
        torch.manual_seed(0)
        pooling = PoolingType.MEAN if kind == "mean" else PoolingType.SUM
        tables = [
            EmbeddingBagConfig(ROWS, 4, "x", feature_names=["a", "b"], pooling=pooling),
            EmbeddingBagConfig(ROWS, 8, "y", feature_names=["c"]),
        ]
        self.sparse = torchrec.EmbeddingBagCollection(tables, kind == "weighted")
        self.top = nn.Linear(16, 1)
        _apply_optimizer_in_backward(rule[0], self.sparse.parameters(), dict(rule[1]))

    def forward(self, features):
        pooled = self.sparse(features)
        return (self.top(torch.cat([pooled[key] for key in KEYS], 1)) - 1).square().mean()


def keyed_sgd(model):
    return KeyedOptimizerWrapper(dict(model.top.named_parameters()), lambda p: optim.SGD(p, 0.1))


def sharded(model):
    sharder, rows = EmbeddingBagCollectionSharder(), copy.deepcopy(model.sparse.state_dict())
    places = {name: table_wise(0, compute_kernel="fused") for name in "xy"}
    plan = construct_module_sharding_plan(model.sparse, places, sharder, 1, 1, "cpu")
    whole = DistributedModelParallel(
        model, device=CPU, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    for name, shard in model.sparse.state_dict().items():
        shard.local_shards()[0].tensor.copy_(rows[name])
    return whole, CombinedOptimizer([whole.fused_optimizer, keyed_sgd(model)])


def features(rng, kind):
    size = rng.randint(1, 5)
    lengths = torch.tensor([rng.randrange(4) for _ in range(3 * size)])
    ids = torch.tensor([rng.randrange(ROWS) for _ in range(lengths.sum())], dtype=torch.int64)
    weights = torch.tensor([rng.random() for _ in ids]) if kind == "weighted" else None
    parts = rng.choice(
        [
            {"lengths": lengths},
            {"offsets": torch.cat([lengths[:1] * 0, lengths.cumsum(0)])},
            {"lengths": lengths, "length_per_key": lengths.view(3, -1).sum(1).tolist()},
        ]
    )
    return KeyedJaggedTensor(KEYS, ids, weights, **parts)


def step(model, optimizer, given, rng):
    # So small a gradient shows whose eps the table has.
    (model(given) * rng.choice([1, 1, 1e-7])).backward()
    optimizer.step()


def two_forwards(model, optimizer, given, rng):
    (model(given) + 2 * model(given)).backward()
    optimizer.step()


def accumulate(model, optimizer, given, rng):
    model(given).backward()


def clip(model, optimizer, given, rng):
    model(given).backward()
    nn.utils.clip_grad_norm_([p for p in model.parameters() if p.grad is not None], 0.01)
    optimizer.step()


def change_the_rates(model, optimizer, given, rng):
    rate = rng.choice([0.01, 0.2])
    for each in optimizer.param_groups:
        each["lr"] = rate


@torch.no_grad()
def evaluate(model, optimizer, given, rng):
    return model(given).item()


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("seed", range(18))
def test_a_converted_model_trains_as_the_sharded_one(client, seed):
    rng, rule, kind = random.Random(seed), RULES[seed % 6], ["sum", "mean", "weighted"][seed // 6]
    theirs, ours = Model(rule, kind), Model(rule, kind)
    jobs = [sharded(theirs), distribute(ours, keyed_sgd(ours), client)]
    if seed % 4 == 0:
        stages = [warmup.WarmupStage(max_iters=9, value=0.01)]
        jobs = [(model, warmup.WarmupOptimizer(each, stages, lr=0.3)) for model, each in jobs]
    for habit in rng.choices(
        [step, two_forwards, step, step, accumulate, clip, change_the_rates, evaluate], k=25
    ):
        draws = rng.random()
        for _, optimizer in jobs:
            optimizer.zero_grad()  # TorchRec hands the rate to FBGEMM here.
        expected, got = (
            habit(*job, features(own := random.Random(draws), kind), own) or 0 for job in jobs
        )
        assert got == pytest.approx(expected, rel=1e-3), habit
    for name, shard in theirs.sparse.state_dict().items():
        found = ours.sparse.state_dict()[name].clone()
        torch.testing.assert_close(found, shard.local_shards()[0].tensor, rtol=1e-3, atol=1e-4)


class Batch(Pipelineable):
    def __init__(self, step):
        self.features = features(random.Random(step), "sum")

    def to(self, *_, **__):
        return self

    record_stream = to


class Training(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Model(RULES[0], "sum")

    def forward(self, batch):
        return (loss := self.model(batch.features)), loss.detach()


def test_tools_that_trace_name_what_works_in_their_place(client):
    model, optimizer = distribute(model := Training(), keyed_sgd(model.model), client)
    for tool in (symbolic_trace, quantize_inference_model):
        with pytest.raises(RuntimeError, match=r"to_torch\(\)"):
            tool(nn.Sequential(model.model.sparse))
    assert "quant" in type(quantize_inference_model(to_torch(model)).model.sparse).__module__
    with pytest.raises(RuntimeError, match="TrainPipelineBase"):
        TrainPipelineSparseDist(model, optimizer, CPU).progress(map(Batch, range(3)))
    TrainPipelineBase(model, optimizer, CPU).progress(map(Batch, range(3)))
    assert model.model.sparse.embedding_bags["x"].table.step == 1
