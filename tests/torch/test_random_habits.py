"""Random sequences of habits, on a plain model and a converted one.

Each habit gives the same model in both, or in the converted one an error or a warning that says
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

import stepwire as sw
from stepwire.torch import distribute, prefetch
from tests.torch.models import DIM, ROWS, assert_same_weights, batch, make

ADVICE = re.compile(r"(?s)(table|stepwire|distribute\(\)).*; ")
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


@refused
def initialise_again(job, rng):
    def by_class(module):
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight)

    rng.choice([lambda: job.model.apply(by_class), job.model.tags.reset_parameters])()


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


@refused
def go_back_to_an_earlier_state(job, rng):
    state = copy.deepcopy(job.model.state_dict())
    job.model.zero_grad()
    job.optimizer.step()
    job.model.load_state_dict(state)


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
            with pytest.raises(
                (RuntimeError, ValueError, AttributeError, UserWarning), match=ADVICE
            ):
                habit(converted, random.Random(draws))
            for job in (plain, converted):
                job.model.requires_grad_(True).zero_grad()
        assert_same_weights(converted.model, plain.model, 1e-4)


def test_the_sequences_have_every_habit():
    drawn = {habit for seed in range(60) for habit in draw_habits(random.Random(seed))}
    assert drawn == {*SAME, *REFUSED}
