"""Random sequences of habits, on a plain model and a converted one.

Each habit gives the same model in both, or in the converted one an error that says
what to use. An error must leave the model as it was.
"""

import copy
import random
import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.fx.experimental.proxy_tensor import make_fx

import stepwire as sw
from stepwire.torch import distribute, prefetch, to_torch
from tests.torch.models import DIM, ROWS, assert_same_weights, batch, make
from tests.torch.test_optimizer import saved

ADVICE = re.compile(r"(?s)(table|servers|stepwire|distribute\(\)).*; ")
SAME, REFUSED = [], []


def same(habit):
    return SAME.append(habit) or habit


def refused(habit):
    return REFUSED.append(habit) or habit


def part(job, rng):
    return job.model.get_submodule(rng.choice(["users", "tags", "head"]))


@same
def backward(job, rng):
    if (loss := job.model(*batch(rng.randrange(99)))).requires_grad:
        loss.backward()


@same
def train(job, rng):
    job.optimizer.zero_grad()
    backward(job, rng)
    job.optimizer.step()


@same
def step_again(job, rng):
    job.optimizer.step()


@same
def clear(job, rng):
    rng.choice([job.optimizer, job.model, part(job, rng)]).zero_grad()


@same
def freeze_or_thaw(job, rng):
    part(job, rng).requires_grad_(rng.random() < 0.6)


@same
def freeze_by_name(job, rng):
    word, thawed = rng.choice(["users", "tags"]), rng.random() < 0.6
    for name, each in job.model.named_parameters():
        each.requires_grad = thawed if word in name else each.requires_grad


@same
def change_the_rate(job, rng):
    job.optimizer.param_groups[0]["lr"] = rng.choice([0.0, 0.05, 0.2])


@same
def clip(job, rng):
    how = rng.choice([nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
    if held := [each for each in job.model.parameters() if each.grad is not None]:
        how(held, 0.05)


@same
def edit_gradients(job, rng):
    edit = rng.choice([lambda g: g.mul_(0.5), lambda g: g.data.clamp_(-0.01, 0.01), torch.tanh])
    for each in job.model.parameters():
        each.grad = None if each.grad is None else edit(each.grad)


@same
def set_gradients_aside(job, rng):
    kept = [
        each.grad if each.grad is None else each.grad.clone() for each in job.model.parameters()
    ]
    train(job, rng)
    for each, gradient in zip(job.model.parameters(), kept, strict=True):
        each.grad = gradient


@same
def clip_by_hooks(job, rng):
    trained = [each for each in job.model.parameters() if each.requires_grad]
    hooks = [each.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02)) for each in trained]
    backward(job, rng)
    for hook in hooks:
        hook.remove()


@same
def evaluate(job, rng):
    with rng.choice([torch.no_grad, torch.inference_mode])():
        loss = job.model.eval()(*batch(rng.randrange(99)))
    job.model.train()
    return loss.item()


@same
def cast(job, rng):
    job.model.double().float()


@same
def fetch_ahead(job, rng):
    users, _, tags, _ = inputs = batch(rng.randrange(99))
    if hasattr(job.model.users, "table"):
        prefetch({job.model.users: users, job.model.tags: tags})
    rng.choice([train, backward, step_again, clear])(job, rng)
    return job.model(*inputs).item()


@same
def reload_the_state(job, rng):
    job.model.load_state_dict(copy.deepcopy(job.model.state_dict()))
    job.optimizer.load_state_dict(copy.deepcopy(job.optimizer.state_dict()))


@same
def change_the_padding(job, rng):
    job.model.users.padding_idx = rng.choice([None, 0, 3])


@same
def end_the_epoch(job, rng):
    getattr(job.optimizer, "close", lambda: None)()


@refused
def shrink_the_parameters(job, rng):
    edit = rng.choice(
        [lambda p: p.data.mul_(0.9), lambda p: p.detach().clamp_(-1, 1), nn.init.zeros_]
    )
    for each in reversed(list(job.model.users.parameters())):
        edit(each)


@refused
def replace_the_data(job, rng):
    for each in job.model.tags.parameters():
        each.data = each.data * 2


@same
def initialise_again(job, rng):
    def by_class(module):
        if isinstance(module, nn.Embedding):
            nn.init.xavier_normal_(module.weight)

    torch.manual_seed(rng.randrange(99))
    rng.choice([lambda: job.model.apply(by_class), job.model.tags.reset_parameters])()


@same
def score_the_catalogue(job, rng):
    users, _, _, targets = batch(rng.randrange(99))
    scores = job.model.users(users) @ job.model.tags.weight.T
    loss = nn.functional.cross_entropy(scores, targets.long()) + job.model.users.weight[:5].norm()
    if loss.requires_grad:
        loss.backward()
    return loss.item()


@same
def edit_the_weight(job, rng):
    module, row = job.model.get_submodule(rng.choice(["users", "tags"])), rng.randrange(ROWS)
    edits = [
        lambda: module.weight.data[row].zero_(),
        lambda: module.weight.data.__setitem__(torch.tensor([row, -1]), 0.5),
        lambda: module.weight.clamp_(-1, 1),
        lambda: module.weight[2:9, 1].mul_(0.5),
        lambda: setattr(module.weight, "data", nn.functional.normalize(module.weight.data)),
        lambda: torch.mul(module.weight, 0.9, out=module.weight.data),
        lambda: module.state_dict()["weight"].add_(0.1),
    ]
    with torch.no_grad():
        rng.choice(edits)()


@same
def mask_the_weights_gradient(job, rng):
    weight = job.model.users.weight
    if weight.requires_grad:
        with weight.register_hook(lambda gradient: gradient * (torch.arange(ROWS) % 2)[:, None]):
            backward(job, rng)
    if weight.grad is not None:
        weight.grad[rng.randrange(ROWS)] = 0
        return weight.grad.norm().item()
    return None


@same
def freeze_the_weight(job, rng):
    job.model.tags.weight.requires_grad = rng.random() < 0.6


@same
def clear_through_data(job, rng):
    for each in job.model.parameters():
        if each.grad is not None:
            each.grad.data.zero_()


@same
def keep_a_copy(job, rng):
    kept = rng.choice([copy.deepcopy, to_torch])(job.model)
    train(job, rng)
    with torch.no_grad():
        kept.users.weight.mul_(0.5)
        return kept(*batch(0)).item()


@refused
def tie(job, rng):
    job.model.users.weight = nn.Parameter(torch.ones(ROWS, DIM))


@refused
def add_decay_to_the_group(job, rng):
    job.optimizer.param_groups[0]["weight_decay"] = 0.1
    try:
        job.optimizer.step()
    finally:
        job.optimizer.param_groups[0]["weight_decay"] = 0


@refused
def regroup(job, rng):
    job.optimizer.param_groups[0]["params"].pop(0)


def with_gradient(job, number):
    """The table's own parameters, after a backward."""
    job.model.users.requires_grad_(True)
    job.model.zero_grad()
    job.model.users(batch(number)[0]).sum().backward()
    return list(job.model.users.parameters())


@refused
def step_another_optimizer(job, rng):
    with_gradient(job, 0)
    rng.choice([job.first_optimizer, optim.Adam(job.model.users.parameters())]).step()


@refused
def decay_by_hand(job, rng):
    for each in with_gradient(job, 0):
        each.grad.add_(each.data, alpha=0.1)


@refused
def mix_two_batches_gradients(job, rng):
    earlier = [each.grad.clone() for each in with_gradient(job, 0)]
    for each, other in zip(with_gradient(job, 1), earlier, strict=True):
        each.grad += other


@same
def go_back_to_an_earlier_state(job, rng):
    keep = rng.choice([copy.deepcopy, saved, lambda s: {k: v.clone() for k, v in s.items()}])
    state = keep(job.model.state_dict())
    train(job, rng)
    job.model.load_state_dict(state)


@refused
def index_the_batchs_gradient(job, rng):
    with_gradient(job, 0)[-1].grad[3] = 0


@refused
def average(job, rng):
    optim.swa_utils.AveragedModel(job.model).update_parameters(job.model)


@refused
def trace(job, rng):
    rng.choice([make_fx, torch.vmap])(job.model.users)(batch(0)[0])


@refused
def quantize(job, rng):
    torch.ao.quantization.propagate_qconfig_(job.model.users)


@refused
def tie_to_a_layer(job, rng):
    job.model.head.weight = job.model.users.weight


def start(rule, client=None):
    model, [optimizer] = make(rule, sparse=False)
    job = SimpleNamespace(model=model, optimizer=optimizer, first_optimizer=optimizer)
    if client:
        job.model, job.optimizer = distribute(model, optimizer, client)
    return job


def draw_habits(rng):
    return rng.choices([*SAME, train, train, backward, *rng.sample(REFUSED, 3)], k=40)


@pytest.mark.parametrize("seed", range(60))
def test_a_converted_model_does_as_the_plain_one_or_says_why_not(seed):
    rng, rule = random.Random(seed), ["SGD", "Adagrad"][seed % 2]
    with sw.connect("local://") as client, warnings.catch_warnings():
        warnings.simplefilter("error")
        plain, converted = start(rule), start(rule, client)
        for habit in draw_habits(rng):
            print(habit.__name__)
            draws = rng.random()
            if habit in SAME:
                expected, got = (
                    habit(job, random.Random(draws)) or 0 for job in (plain, converted)
                )
                assert got == pytest.approx(expected, rel=1e-4)
                continue
            with pytest.raises((RuntimeError, ValueError, AttributeError), match=ADVICE):
                habit(converted, random.Random(draws))
            for job in (plain, converted):
                job.model.requires_grad_(True).zero_grad()
        assert_same_weights(converted.model, plain.model, 1e-4)


def test_the_sequences_have_every_habit():
    drawn = {habit for seed in range(60) for habit in draw_habits(random.Random(seed))}
    assert drawn == {*SAME, *REFUSED}
