"""What training code commonly does to a model either works as before, or says what to do."""

import copy
import io
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

import stepwire as sw
from stepwire.torch import Embedding, EmbeddingBag, Optimizer, distribute, to_torch
from tests.torch.models import ROWS, assert_same_weights, batch, make, train
from tests.torch.test_optimizer import assert_same_training

BATCHES = [batch(step) for step in range(3)]
either_place = pytest.mark.parametrize("dense_on_server", [False, True])


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def clips_what_is_trainable(model, optimizer, inputs):
    model(*inputs).backward()
    nn.utils.clip_grad_norm_(trainable(model), 0.1)


def divides_gradients(model, optimizer, inputs):
    model(*inputs).backward()
    for each in trainable(model):
        each.grad /= 2
        each.grad = each.grad / 2


def clears_by_hand(model, optimizer, inputs):
    for clear in (lambda _: None, torch.zeros_like):
        model(*batch(9)).backward()
        for each in trainable(model):
            each.grad = clear(each)
    model(*inputs).backward()


def sets_the_first_groups_rate(model, optimizer, inputs):
    optimizer.param_groups[0]["lr"] /= 2
    model(*inputs).backward()


def penalises_a_gradient(model, optimizer, inputs):
    rows = model.users(inputs[0])
    loss = rows.tanh().square().sum() + model(*inputs)
    slopes = torch.autograd.grad(loss, [rows, model.head.weight], create_graph=True)
    (loss + sum(each.square().sum() for each in slopes)).backward()


def checkpoints_reentrantly(model, optimizer, inputs):
    one = torch.ones((), requires_grad=True)
    checkpoint(lambda scale: model(*inputs) * scale, one, use_reentrant=True).backward()


def evaluates_and_casts(model, optimizer, inputs):
    with torch.inference_mode():
        model(*inputs)
    model.double()(*inputs).backward()
    model.float()


def autocasts(model, optimizer, inputs):
    with torch.autocast("cpu"):
        loss = model(*inputs)
    loss.backward()


def hashes_its_ids(model, optimizer, inputs):
    model.users((inputs[0] + 1000) % model.users.num_embeddings).sum().backward()


def feeds_jagged_ids(model, optimizer, inputs):
    ids = torch.nested.nested_tensor(inputs[0].split([5, 3]), layout=torch.jagged)
    weights = torch.nested.nested_tensor_from_jagged(torch.linspace(0, 1, 8), ids.offsets())
    rows = model.users(ids) * weights.unsqueeze(-1)
    (rows.values().square().sum() + model.tags(ids).square().sum()).backward()


@either_place
@pytest.mark.parametrize(
    "habit",
    [
        clips_what_is_trainable,
        divides_gradients,
        clears_by_hand,
        sets_the_first_groups_rate,
        penalises_a_gradient,
        checkpoints_reentrantly,
        evaluates_and_casts,
        autocasts,
        hashes_its_ids,
        feeds_jagged_ids,
    ],
)
def test_it_trains_as_before(client, habit, dense_on_server):
    def program(model, optimizer):
        for inputs in BATCHES:
            optimizer.zero_grad()
            habit(model, optimizer, inputs)
            optimizer.step()

    assert_same_training(client, program, dense_on_server=dense_on_server)


@either_place
def test_each_table_stays_in_its_weights_group(client, dense_on_server):
    def build():
        model = make()[0]
        groups = [[model.tags.weight], [model.users.weight, *model.head.parameters()]]
        return model, torch.optim.SGD([{"params": each} for each in groups], 0.1)

    def program(model, optimizer):
        scheduler = lr_scheduler.LambdaLR(optimizer, [lambda n: 0.5**n, lambda n: 1 + n])
        for inputs in BATCHES:
            train(model, optimizer, [inputs])
            optimizer.load_state_dict(optimizer.state_dict())
            scheduler.step()
        return model

    converted = program(*distribute(*build(), client, dense_on_server=dense_on_server))
    assert_same_weights(converted, program(*build()))


@pytest.mark.heavy
@either_place
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_model_trains_as_before(client, whole_step, dense_on_server):
    def clipping(model, optimizer):
        for inputs in BATCHES:
            optimizer.zero_grad()
            (model(*inputs) + model.users.weight.square().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    def program(model, optimizer):
        torch.compiler.reset()
        if whole_step:
            torch.compile(clipping, backend="aot_eager")(model, optimizer)
        else:
            train(torch.compile(model, backend="aot_eager"), optimizer, BATCHES)

    assert_same_training(client, program, dense_on_server=dense_on_server)


def test_an_average_is_refused_and_works_on_plain_copies(client):
    def averaged(model, optimizer, plain):
        average = swa_utils.AveragedModel(plain(model))
        for inputs in BATCHES:
            train(model, optimizer, [inputs])
            average.update_parameters(plain(model))
        return average.state_dict()

    model, optimizer = distribute(*make(), client)
    with pytest.raises(RuntimeError, match=r"average .* to_torch\(\)"):
        swa_utils.AveragedModel(model).update_parameters(model)
    torch.testing.assert_close(averaged(model, optimizer, to_torch), averaged(*make(), lambda m: m))


def test_a_copy_with_its_optimizer_keeps_the_groups(client):
    model, optimizer = copy.deepcopy(distribute(*make(), client, dense_on_server=True))
    original, (stock,) = make()
    for each in (optimizer, stock):
        each.param_groups[0]["lr"] = 0.5
    with optimizer:
        train(model, optimizer, BATCHES)
    train(original, stock, BATCHES)
    assert_same_weights(model, original)


def exports_beside_a_gradient(model):
    model(*batch(0)).backward()
    try:
        torch.export.export(model, batch(0), strict=False)
    finally:
        model.zero_grad()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*nested tensors")
@either_place
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: torch.autograd.grad(m(*batch(0)), trainable(m)), r"call backward\(\)"),
        (lambda m: sum(p.norm() for p in m.users.parameters()).backward(), "the batch's rows"),
        (
            lambda m: (m.users.table.assign([99], [[1.0] * 4]), torch.save(m, io.BytesIO())),
            r"to_torch\(\)",
        ),
        (lambda m: ForkingPickler.dumps(m.users), r"to_torch\(\)"),
        (lambda m: torch.jit.trace(m, batch(0)), r"to_torch\(\)"),
        (lambda m: torch.jit.script(m.tags), r"to_torch\(\)"),
        (lambda m: torch.export.export(m, batch(0), strict=False), r"to_torch\(\)"),
        (lambda m: torch.fx.symbolic_trace(nn.Sequential(m.users)), r"to_torch\(\)"),
        (lambda m: make_fx(m)(*batch(0)), r"to_torch\(\)"),
        (lambda m: torch.vmap(m.users)(batch(0)[0]), r"to_torch\(\)"),
        (lambda m: torch.ao.quantization.quantize_dynamic(m), r"to_torch\(\)"),
        (exports_beside_a_gradient, r"to_torch\(\)"),
        (lambda m: m.users(torch.nested.nested_tensor([batch(0)[0]])), r"torch\.jagged"),
    ],
)
def test_what_cannot_work_says_what_to_do(client, mistake, message, dense_on_server):
    model, optimizer = distribute(*make(), client, dense_on_server=dense_on_server)
    with optimizer:
        with pytest.raises((RuntimeError, TypeError), match=message):
            mistake(model)
        optimizer.step()
    assert_same_weights(model, make()[0], 0)


def test_a_module_from_before_still_serves_with_its_hooks_and_its_weight_is_refused(client):
    model, optimizers = make()
    kept, weight, model.users.label = model.users, model.users.weight, "mine"
    rows, graph = weight.detach().clone(), weight.sum()
    hook = kept.register_forward_hook(lambda _, __, output: 2 * output)
    distribute(model, optimizers, client)
    assert (kept is model.users, kept.label) == (True, "mine")
    torch.testing.assert_close(kept(torch.arange(ROWS)), 2 * rows)
    hook.remove()
    torch.testing.assert_close(kept(torch.arange(ROWS)), rows)
    with pytest.raises(RuntimeError, match="from the module again"):
        graph.backward()


@pytest.mark.parametrize(
    ("steps", "edit"),
    [
        (0, lambda head: head.weight.data.normal_()),
        (0, lambda head: head.reset_parameters()),
        (1, lambda head: head.load_state_dict(make(seed=1)[0].head.state_dict())),
    ],
)
def test_an_edit_that_the_servers_would_undo_is_refused(client, steps, edit):
    model, optimizer = distribute(*make(), client, dense_on_server=True)
    with optimizer:
        train(model, optimizer, BATCHES[:steps])
        before = copy.deepcopy(model.state_dict())
        edit(model.head)
        with pytest.raises(RuntimeError, match=r"'dense\.0' .* before distribute\(\)"):
            train(model, optimizer, BATCHES)
        assert model.users.table.step == steps
        model.load_state_dict(before)
        train(model.bfloat16().float(), optimizer, BATCHES[:1])
    assert model.users.table.step == steps + 1


def test_outside_sync_a_state_is_loaded_only_between_sessions(client):
    model, optimizer = distribute(*make(), client, dense_on_server=True, mode=sw.Geo(every=2))
    first = copy.deepcopy(model.state_dict())
    with optimizer:
        train(model, optimizer, BATCHES)
        with pytest.raises(RuntimeError, match="close every rank's optimizer"):
            model.load_state_dict(first)
    model.load_state_dict(first)
    assert_same_weights(model, make()[0], 0)


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_a_module_may_be_built_on_meta(client, kind):
    table = client.table("t", 2)
    with torch.device("meta"):
        module = kind(table)
    with Optimizer(module.to_empty(device="cpu")) as optimizer:
        optimizer.step()
        module([[1, 2]]).sum().backward()
        optimizer.step()
    assert len(table) == 2


def test_two_optimizers_each_step_their_own_tables(client):
    def program(convert):
        model = make(sparse=False)[0]
        turns = [
            convert(model, torch.optim.SGD(m.parameters(), 0.1)) for m in (model.users, model.tags)
        ]
        for step, optimizer in enumerate(turns * 2):
            model.zero_grad()
            model(*batch(step)).backward()
            optimizer.step()
        return model

    converted = program(lambda model, optimizer: distribute(model, optimizer, client)[1])
    assert_same_weights(converted, program(lambda _, optimizer: optimizer))


@either_place
def test_a_second_distribute_brings_its_own_rate(client, dense_on_server):
    def program(convert):
        model = make()[0]
        optimizers = [convert(model, torch.optim.SGD(model.parameters(), lr)) for lr in (0.3, 0.01)]
        for optimizer in optimizers * 2:
            train(model, optimizer, BATCHES)
        return model

    model = program(lambda *both: distribute(*both, client, dense_on_server=dense_on_server)[1])
    assert_same_weights(model, program(lambda _, optimizer: optimizer))
    with pytest.raises(ValueError, match="cannot change to Adagrad"):
        distribute(model, torch.optim.Adagrad(model.parameters()), client)


def test_a_second_optimizer_takes_the_first_ones_state_only_if_told(client):
    model, optimizer = distribute(*make("Adagrad"), client)
    train(model, optimizer, BATCHES)
    second = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.01, eps=1e-6)
    with pytest.raises(ValueError, match="give resume=True"):
        distribute(model, second, client)
    train(*distribute(model, second, client, resume=True), BATCHES)
    assert model.users.table.step == 6


@pytest.mark.parametrize(
    ("kind", "decay"), [("Adam", 0), ("Adam", 1e-7), ("AdamW", 0), ("AdamW", 0.1)]
)
def test_adam_has_pytorchs_eps(client, kind, decay):
    def program(convert):
        model = nn.Embedding.from_pretrained(torch.ones(1, 2), freeze=False)
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.1, weight_decay=decay)
        model, optimizer = convert(model, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.tensor(0)) * torch.tensor([1e-7, 1e-8])).sum().backward()
            optimizer.step()
        return model.weight.clone()

    found = program(lambda *both: distribute(*both, client, sparse_updates=True))
    torch.testing.assert_close(found, program(lambda *both: both))


@pytest.mark.parametrize(
    "wipe", [lambda g: g.data.zero_(), lambda g: g.numpy().fill(0), torch.zero_]
)
def test_a_wiped_gradient_sends_no_key_again(client, wipe):
    module = Embedding(client.table("t", 2, admission=sw.MinCount(2)))
    with Optimizer(module) as optimizer:
        for step in range(4):
            for each in module.parameters():
                if each.grad is not None:
                    wipe(each.grad)
            module([step]).sum().backward()
            optimizer.step()
    assert (len(module.table), module.table.step) == (0, 4)


@pytest.mark.parametrize("rule", ["Adagrad", "SparseAdam"])
def test_a_warm_start_brings_the_optimizers_state(client, rule):
    original, warm = make(rule), make(rule)
    for each in (original, warm):
        train(*each, BATCHES)
    train(*original, BATCHES)
    model, optimizer = distribute(*warm, client)
    with optimizer:
        train(model, optimizer, BATCHES)
    assert_same_weights(model, original[0])


@either_place
def test_adamw_with_sparse_updates_is_torchs_where_every_row_is_used(client, dense_on_server):
    def program(model, optimizer):
        ids = torch.arange(ROWS)
        train(model, optimizer, [(ids, ids, ids[:, None], ids / ROWS)] * 5)
        return model

    def build():
        model = make(sparse=False)[0]
        model.users.padding_idx = model.tags.padding_idx = None
        return model, torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.5)

    options = {"sparse_updates": True, "dense_on_server": dense_on_server}
    assert_same_weights(program(*distribute(*build(), client, **options)), program(*build()))


def test_a_frozen_table_keeps_its_rows(client):
    model = nn.Sequential(Embedding(client.table("t", 2, evict_after=2)), nn.Linear(2, 1))
    with Optimizer(model, torch.optim.SGD(model.parameters(), 0.1)) as optimizer:
        for step in range(5):
            model[0].requires_grad_(step == 0)
            optimizer.zero_grad()
            model([1, 2]).sum().backward()
            optimizer.step()
    assert len(model[0].table) == 2


def test_dense_layers_that_the_servers_cannot_freeze_or_thaw(client):
    model, optimizer = distribute(*make("SparseAdam"), client, dense_on_server=True)
    model.head.bias.requires_grad_(False)
    with pytest.raises(RuntimeError, match="a parameter group of their own"), optimizer:
        train(model, optimizer, BATCHES)
    model, optimizers = make()
    model.head.bias.requires_grad_(False)
    options = {"dense_on_server": True, "prefix": "b/", "rank": 0, "world": 2}
    model, optimizer = distribute(model, optimizers, client, **options)
    with pytest.raises(RuntimeError, match="has been thawed"):
        train(model.requires_grad_(True), optimizer, BATCHES)


def test_tools_that_cannot_reach_a_table_say_what_to_use(client):
    model, optimizer = distribute(*make(), client)
    with pytest.raises(KeyError, match=r"stepwire\.torch\.Checkpoints"):
        state_dict.get_state_dict(model, optimizer)
    assert model.users.table.step == 0
    with pytest.raises(RuntimeError, match="use DistributedDataParallel"):
        [each._replicate_for_data_parallel() for each in model.modules()]


@pytest.mark.heavy
def test_lightning_trains_it_as_the_plain_model(client):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, convert):
            super().__init__()
            self.model, self.convert = make(sparse=False)[0], convert

        def training_step(self, inputs):
            return self.model(*inputs)

        def configure_optimizers(self):
            optimizer = self.convert(self.model, torch.optim.SGD(self.parameters(), 0.3))
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]

    modules = Module(lambda *both: distribute(*both, client)[1]), Module(lambda _, own: own)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for module in modules * 2:
        options = {"max_epochs": 2, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
        loader = torch.utils.data.DataLoader(BATCHES, None)
        lightning.Trainer(accelerator="cpu", **options, **quiet).fit(module, loader)
    assert_same_weights(*(each.model for each in modules))
