"""A table that was a real weight still acts as one, and any other says why it does not."""

import copy
import io
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.nn import functional

import stepwire as sw
from stepwire.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    Optimizer,
    distribute,
    to_torch,
)
from tests.support.sites import PATIENCE, fresh_url, raises
from tests.torch.models import ROWS, assert_same_weights, batch, make, train
from tests.torch.test_optimizer import saved

IDS = torch.tensor([0, 3, 3, 7])


class Catalogue(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(8, 4, padding_idx=0, device=device)
        self.mix = nn.Linear(4, 4)

    def forward(self):
        return self.mix(self.items(IDS)).tanh()


def converted(client, model=None, **options):
    model = model or Catalogue()
    return distribute(model, optim.Adagrad(model.parameters(), 0.1), client, **options)


def steps(model, optimizer, loss=lambda model: model().sum(), count=3, inputs=lambda *_: None):
    for _ in range(count):
        optimizer.zero_grad()
        loss(model).backward(inputs=inputs(model, optimizer))
        optimizer.step()
    return model


@pytest.mark.parametrize(
    "loss",
    [
        lambda m: functional.cross_entropy(m() @ m.items.weight.T, IDS),
        lambda m: m().sum() + m.items.weight.norm(2),
        lambda m: functional.embedding(IDS, m.items.weight).exp().sum(),
        lambda m: torch.cat([m.items.weight, m()]).exp().mean(),
        lambda m: (m.items.weight[IDS] * m.items.weight[-1] * m()).sum(),
        lambda m: m.items.weight[1:, None, :2].exp().sum() + m.items.weight[[0, 2]].sum(),
        lambda m: (m() @ m.items.weight.detach().t()).square().sum(),
        lambda m: sum(each.exp().sum() for each in m.items.weight.split(3)),
    ],
)
def test_a_loss_on_the_weight_trains_every_row_as_before(client, loss):
    original = steps(plain := Catalogue(), optim.Adagrad(plain.parameters(), 0.1), loss)
    found = steps(*converted(client), loss)
    torch.testing.assert_close(to_torch(found).state_dict(), original.state_dict())


names_inputs = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="backward() tells its inputs nothing before torch 2.11"
)


@names_inputs
@pytest.mark.parametrize(
    "inputs",
    [
        lambda m, o: m.items.weight,
        lambda m, o: [m.mix.bias, m.items.weight],
        lambda m, o: list(m.mix.parameters()),
        lambda m, o: list(m.parameters()),
        lambda m, o: list(o.param_groups[0]["params"]),
        lambda m, o: [p for name, p in m.named_parameters() if name.endswith(".weight")],
        lambda m, o: [p for name, p in m.named_parameters() if "weight" not in name],
        lambda m, o: [p for p in m.parameters() if p.ndim < 2],
    ],
)
def test_a_backward_trains_just_its_inputs(client, inputs):
    def loss(model):
        return model().sum() + model.items.weight[2:5].exp().sum()

    plain = Catalogue()
    expected = steps(plain, optim.Adagrad(plain.parameters(), 0.1), loss, inputs=inputs)
    found = steps(*converted(client), loss, inputs=inputs)
    torch.testing.assert_close(to_torch(found).state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "rows",
    [
        lambda bag: bag(IDS[None]),
        pytest.param(lambda bag: bag.weight[1:3], marks=names_inputs),
        pytest.param(lambda bag: bag.weight.T, marks=names_inputs),
    ],
)
def test_a_backward_into_rows_gives_them_a_gradient_and_the_table_none(client, rows):
    bag = converted(client, nn.Sequential(nn.EmbeddingBag(8, 4)))[0][0]
    found = rows(bag)
    (found * 2).sum().backward(inputs=[found])
    assert found.grad.unique().tolist() == [2]
    assert bag.weight.grad is None


@pytest.mark.parametrize(
    "change",
    [
        lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
        lambda m: m.items.weight.grad[3].zero_(),
        lambda m: setattr(m.items.weight, "grad", -m.items.weight.grad),
    ],
)
def test_a_gradient_can_be_changed_in_inference_mode(client, change):
    def trained(model, optimizer):
        model().sum().backward()
        with torch.inference_mode():
            change(model)
        optimizer.step()
        return model.state_dict()["items.weight"].clone()

    expected = trained(plain := Catalogue(), optim.SGD(plain.parameters(), 0.1))
    found = trained(*distribute(model := Catalogue(), optim.SGD(model.parameters(), 0.1), client))
    torch.testing.assert_close(found, expected)


def test_a_backward_with_no_inputs_reaches_the_table_from_inside_one_that_has(client):
    model, _ = converted(client)
    inner, outer = model.items(IDS).sum(), model.mix.bias.sum()
    outer.register_hook(lambda _: inner.backward())
    outer.backward(inputs=[model.mix.bias])
    assert model.items.weight.grad[:, 0].tolist() == [0, 0, 0, 2, 0, 0, 0, 1]


@names_inputs
def test_a_backward_may_start_from_a_slice_of_its_input(client):
    weight = converted(client)[0].items.weight
    weight[1].backward(torch.arange(4.0), inputs=[weight])
    assert weight.grad.sum(1).tolist() == [0, 6, 0, 0, 0, 0, 0, 0]


@names_inputs
def test_a_backward_into_one_table_leaves_the_rest_of_its_collection(client):
    model = EmbeddingBagCollection({name: client.table(name, 2) for name in "ab"})
    a, b = (p for name, p in model.named_parameters() if name.endswith(".weight"))
    loss = model(dict.fromkeys("ab", (IDS, torch.tensor([4])))).sum()
    loss.backward(inputs=[a], retain_graph=True)
    assert b.grad is None
    loss.backward()
    assert (a.grad.sum(), b.grad.sum()) == (16, 8)


def test_a_loss_that_reads_no_table_has_gradients_for_all_parameters(client):
    model, _ = converted(client)
    found = torch.autograd.grad(model.mix.bias.sum(), list(model.parameters()), allow_unused=True)
    assert [each.tolist() for each in found if each is not None] == [[1] * 4]


def test_a_tied_output_layer_trains_and_comes_back_tied(client):
    def tied():
        model = Catalogue()
        model.out = nn.Linear(4, 8)
        model.out.weight = model.items.weight
        return model

    def loss(model):
        return functional.cross_entropy(model.out(model()), IDS)

    original = steps(plain := tied(), optim.Adagrad(plain.parameters(), 0.1), loss)
    model = steps(*converted(client, tied()), loss)
    torch.testing.assert_close(saved(model.state_dict()), original.state_dict())
    back = to_torch(model)
    assert (type(back.out), back.out.weight is back.items.weight) == (nn.Linear, True)


def test_its_shape_and_one_row_cost_no_more_than_that(client, monkeypatch):
    model, pulled = converted(client)[0].double(), []
    real = sw.Client.pull
    monkeypatch.setattr(
        sw.Client, "pull", lambda c, k, o: pulled.extend(*k.values()) or real(c, k, o)
    )
    weight = model.items.weight
    assert (weight.shape, weight.dtype, weight.is_cpu, len(weight)) == (
        (8, 4),
        torch.float64,
        True,
        8,
    )
    assert (isinstance(weight, nn.Parameter), weight is model.items.weight, pulled) == (
        True,
        True,
        [],
    )
    weight.data[5] = 1
    assert (set(pulled), model.items.table.pull(5).tolist()) == ({5}, [1] * 4)


def test_an_alias_follows_training_and_a_copy_does_not(client):
    model, optimizer = converted(client)
    weight = model.items.weight
    aliases = weight, weight.data, weight.detach()[:], model.state_dict()["items.weight"]
    copies = (
        weight.clone(),
        copy.deepcopy(weight),
        saved(aliases[-1]),
        torch.tensor(np.array(aliases[1])),
    )
    steps(model, optimizer)
    for each in aliases:
        np.testing.assert_array_equal(each.detach().numpy(), model.items.table.pull(range(8)))
    for each in copies:
        assert torch.equal(each, Catalogue().items.weight)
        assert type(each) in (torch.Tensor, nn.Parameter)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, given: 2 * given)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda w: w.detach().numpy().fill(0), "read-only"),
        (lambda w: setattr(w, "data", torch.ones(9, 4)), "resize the module before"),
        (lambda w: w.data.fill_(torch.nan), "not finite"),
        (lambda w: w[8], "out of range"),
        (nn.Parameter, "cannot become another parameter"),
        (lambda w: nn.Embedding.from_pretrained(w.data), "cannot become another parameter"),
        (lambda w: Doubled.apply(w).sum().backward(), r"weight\.clone\(\)"),
        (lambda w: (w.sum().backward(), optim.SGD([w], 1).step()), "cannot train table"),
    ],
)
def test_what_cannot_reach_the_table_is_refused(client, mistake, words):
    module = converted(client)[0].items
    version = module.table.version
    with pytest.raises((RuntimeError, ValueError, IndexError, sw.StepwireError), match=words):
        mistake(module.weight)
    assert module.table.version == version


def test_an_edit_that_every_rank_would_repeat_is_refused(client):
    with pytest.raises(RuntimeError, match="each rank would edit"):
        converted(client, world=2)[0].items.weight.data.mul_(0.5)


@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize("rule", ["Adagrad", "SparseAdam"])
def test_early_stopping_goes_back_to_the_best_and_keeps_the_slots(client, rule, dense_on_server):
    def program(model, optimizer):
        train(model, optimizer, map(batch, range(3)))
        best = copy.deepcopy(model.state_dict())
        train(model, optimizer, map(batch, range(3, 6)))
        model.load_state_dict(best)
        train(model, optimizer, map(batch, range(6, 9)))
        return model

    model = program(*distribute(*make(rule), client, dense_on_server=dense_on_server))
    assert_same_weights(model, program(*make(rule)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_is_the_plain_models_and_an_equal_one_writes_nothing(client, dtype):
    model = steps(*converted(client)).to(dtype)
    version, plain = model.items.table.version, Catalogue().to(dtype)
    for state in (
        saved(model.state_dict()),
        safetensors.torch.load(safetensors.torch.save(model.state_dict())),
    ):
        plain.load_state_dict(state)
        model.load_state_dict(state)
    assert (torch.equal(plain(), model()), model.items.table.version) == (True, version)
    with pytest.raises(RuntimeError, match=r'Missing.*"items\.weight"'):
        model.load_state_dict({k: v for k, v in state.items() if "mix" in k})


def test_a_state_is_not_loaded_over_another_runs_rows():
    with sw.Server(url := fresh_url("shm")), sw.connect(url) as one, sw.connect(url) as two:
        table = steps(*converted(one)).items.table
        before = table.version
        for options, code in (({}, "config_mismatch"), ({"resume": True}, "table_in_use")):
            with raises(code, "another run"):
                converted(two, **options)[0].load_state_dict(Catalogue().state_dict())
        assert table.version == before


def grown(client):
    model, optimizer = converted(client)
    steps(model, optimizer, lambda model: model.items(torch.tensor(8)).sum())
    return model, optimizer


def by_hand(client):
    (model := Catalogue()).items = Embedding(client.table("items", 4))
    return model, Optimizer(model, optim.SGD(model.parameters(), 0.1))


UNBOUNDED = {
    "never a weight": lambda client: converted(client, Catalogue("meta")),
    "never a weight in": by_hand,
    "evicts": lambda client: converted(client, table_options={"*": {"evict_after": 9}}),
    "ids past 8": grown,
}


@pytest.mark.parametrize("why", UNBOUNDED)
def test_a_table_with_no_bound_has_a_version_in_place_of_its_weight(client, why):
    model, optimizer = UNBOUNDED[why](client)
    with pytest.raises((AttributeError, RuntimeError), match=rf"{why}.*module\.table"):
        model.items.weight.sum()
    state, twin = (
        {k: v.clone().float() for k, v in model.state_dict().items()},
        copy.deepcopy(model),
    )
    assert list(state) == ["items._remote.version", "mix.weight", "mix.bias"]
    model.load_state_dict(state)
    assert torch.equal(twin(), model())
    steps(model, optimizer)
    with raises("step_mismatch", "saved beside other ones.*Checkpoints"):
        model.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"deep copy share.*to_torch\(\)"):
        twin()
    with pytest.raises(RuntimeError, match=r"before distribute\(\)"):
        model.load_state_dict(Catalogue().state_dict(), strict=False)


def test_a_deep_copy_keeps_its_own_rows_and_cannot_train_the_originals(client):
    model, optimizer = converted(client)
    target = copy.deepcopy(model)
    steps(model, optimizer)
    assert torch.equal(target(), Catalogue()())
    trained, version = copy.deepcopy(model.state_dict()), model.items.table.version
    target.load_state_dict({key: 2 * value for key, value in trained.items()})
    assert torch.equal(target.items.weight, 2 * model.items.weight)
    assert model.items.table.version == version
    with pytest.raises(RuntimeError, match="under another prefix"):
        Optimizer(target)
    steps(*copy.deepcopy((model, optimizer)))
    with pytest.raises(RuntimeError, match="under another prefix"):
        model()


@pytest.mark.parametrize("dense_on_server", [False, True])
def test_a_plain_copy_needs_no_server(dense_on_server):
    with sw.connect("local://") as client:
        model, optimizer = distribute(*make(), client, dense_on_server=dense_on_server)
        model.tags.requires_grad_(False)
        train(model, optimizer, [batch(0)])
        plain, expected = to_torch(torch.compile(model, backend="eager")), model(*batch(1))
    assert [(n, p.requires_grad) for n, p in plain.named_parameters()] == [
        (name, "tags" not in name) for name, _ in make()[0].named_parameters()
    ]
    torch.save(plain, file := io.BytesIO())
    assert (plain(*batch(1)), b"stepwire" in file.getvalue()) == (expected, False)
    assert torch.jit.script(plain.users).weight.shape == (ROWS, 4)


def test_a_plain_copy_of_modules_that_were_built_by_hand_needs_their_sizes(client):
    table = client.table("t", 2)
    model = nn.ModuleList(
        [Embedding(table, padding_idx=0), EmbeddingBag(table, mode="sum", padding_idx=0)]
    )
    with pytest.raises(ValueError, match=r"num_embeddings=\{'t': n\}"):
        to_torch(model)
    with pytest.raises(ValueError, match="TorchRec's"):
        to_torch(EmbeddingBagCollection({"a": table}))
    for ours, plain in zip(model, to_torch(model, {"t": 8}), strict=True):
        torch.testing.assert_close(plain(IDS[None]), ours(IDS[None]))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_padding_row_is_never_evicted_and_reads_alike_everywhere(device):
    def build(client, device):
        model = Catalogue(device)
        nn.init.constant_(model.items.weight, 0.5)
        return converted(client, model, table_options={"*": {"evict_after": 2}})

    with sw.Server(url := fresh_url("shm")), sw.connect(url) as client:
        model, optimizer = build(client, device)
        expected = torch.full((4,), 0.5 * (device == "cpu"))
        steps(model, optimizer, lambda model: model.items(torch.tensor(3)).sum(), 5)
        with (
            sw.Server(other := fresh_url("shm"), follow=url),
            sw.connect(other, PATIENCE) as reader,
        ):
            for each in (model, build(reader, "cpu")[0], build(reader, "meta")[0]):
                assert torch.equal(each.items(IDS)[0], expected)
        assert len(model.items.table) == 1 + (device == "cpu")


def test_an_alias_keeps_its_values_when_data_is_replaced(client):
    results = []
    for model in (Catalogue(), converted(client)[0]):
        weight, state = model.items.weight, model.state_dict()
        backup = weight.data
        weight.data *= 2
        weight.data = torch.ones(8, 4)
        backup[1] = 5
        seen = [model().detach(), state["items.weight"].clone()]
        weight.data = backup
        results.append([*seen, model().detach(), weight.detach().clone()])
    torch.testing.assert_close(*results)


def take_as_data(model, old, optimizer):
    Catalogue().items.weight.data = model.items.weight.data


def pick_by_name(model, old, optimizer):
    for name, parameter in model.named_parameters():
        if name.endswith(".weight"):
            nn.init.zeros_(parameter)


def replace_the_state(model, old, optimizer):
    optimizer.state = {}
    optimizer.step()


@pytest.mark.parametrize(
    ("habit", "says"),
    [
        (take_as_data, "incompatible tensor type"),
        (lambda m, old, o: torch.ones(8, 4).copy_(list(m.parameters())[1]), "use module.weight"),
        (pick_by_name, "use module.weight"),
        (replace_the_state, "cannot be reset"),
        (lambda m, old, o: o.state.clear(), "cannot be reset"),
        (lambda m, old, o: nn.utils.clip_grad_norm_(old, 1), "from the module again"),
        (lambda m, old, o: old[0][1], "from the module again"),
        (lambda m, old, o: old[0].requires_grad_(False), "from the module again"),
        (lambda m, old, o: torch.autograd.grad(m().sum(), m.items.weight), r"call backward\("),
        (
            lambda m, old, o: torch.autograd.grad(
                m().sum(), list(m.parameters())[1], allow_unused=True
            ),
            r"call backward\(",
        ),
        (lambda m, old, o: steps(m, optim.SGD(m.parameters(), 0)), r"to distribute\(\) too"),
        (lambda m, old, o: Optimizer(m, optim.SGD(m.parameters(), 0)), r"to distribute\(\) too"),
    ],
)
def test_habits_that_would_miss_the_table_are_errors(client, habit, says):
    old = list((model := Catalogue()).parameters())
    model, optimizer = converted(client, model)
    with pytest.raises(RuntimeError, match=says):
        habit(model, old, optimizer)


def test_a_pickle_has_the_plain_model_with_its_ties(client):
    models = [Catalogue(), Catalogue()]
    for model in models:
        model.scores = nn.Linear(4, 8, bias=False)
        model.scores.weight = model.items.weight
    expected = steps(models[0], optim.Adagrad(models[0].parameters(), 0.1))
    model = steps(*converted(client, models[1]))
    torch.save(model, file := io.BytesIO())
    assert b"stepwire" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded.scores.weight is loaded.items.weight
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())
    assert copy.copy(model.items).table is model.items.table
    with pytest.raises(TypeError, match="cannot be pickled"):
        ForkingPickler.dumps(model)


def test_in_bfloat16_an_edit_of_one_row_rounds_no_other(client):
    module = nn.Sequential(nn.Embedding(40, 4))
    want = module[0].weight.detach().clone()
    model, optimizer = distribute(
        module, optim.SGD(module.parameters(), 0.1), client, wire="bfloat16"
    )
    with optimizer:
        for row in (0, 1):  # The first edit comes before the session has opened.
            some = model[0].weight[:30]
            with torch.no_grad():
                some[row] = want[row] = 0
            assert optimizer.session_step == 0
    assert torch.equal(model[0].weight.detach().clone(), want)
