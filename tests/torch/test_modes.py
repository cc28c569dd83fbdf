import copy
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, optim

import stepwire as sw
from stepwire.torch import Embedding, Optimizer, distribute
from tests.support.ctrl_c import assert_ctrl_c_ends
from tests.support.sites import fresh_url, in_thread, raises
from tests.torch.models import assert_same_weights, batch, make, train


class Counter(nn.Module):
    """Each step adds 1 to a row and to a dense weight."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False)
        self.total = nn.Parameter(torch.zeros(()))

    def forward(self):
        return -self.rows(torch.tensor(1)).sum() - self.total


def counter(client, **options):
    model = Counter()
    sgd = optim.SGD(model.parameters(), 1.0)
    return distribute(model, sgd, client, dense_on_server=True, **options)


def count(trainer, epochs):
    for steps in epochs:
        with trainer[1]:
            train(*trainer, [()] * steps)


def totals(client):
    return client.table("rows.weight").pull(1).item(), client.dense("dense.0").pull().item()


@pytest.mark.parametrize(
    ("mode", "threads", "expected"),
    [
        (sw.Sync(), 1, 20),
        (sw.Async(merge=3, staleness=2), 1, 40),
        (sw.HalfAsync(threads=2), 2, 80),
        (sw.Geo(every=4), 1, 20),
    ],
)
def test_every_batch_of_every_rank_and_thread_counts_once(mode, threads, expected):
    epochs = [(9, 0, 11), (3, 17, 0), (0, 1, 19), (7, 7, 6)]

    def rank(number):
        with sw.connect(server.urls, timeout=30) as client:
            first = counter(client, rank=number, world=2, mode=mode)
            trainers = [first, *(copy.deepcopy(first) for _ in range(threads - 1))]
            with ThreadPoolExecutor() as pool:
                list(pool.map(count, trainers, epochs[number::2]))

    with sw.Server(fresh_url("shm")) as server, ThreadPoolExecutor() as ranks:
        list(ranks.map(rank, range(2)))
        with sw.connect(server.urls) as client:
            assert totals(client) == (expected, expected)


def test_ctrl_c_ends_the_wait_for_the_other_threads_to_close(client):
    first = counter(client, mode=sw.HalfAsync(threads=2), timeout=math.inf)
    second = copy.deepcopy(first)
    stepping = in_thread(train, *second, [()])
    count(first, [1])
    stepping.result()
    assert_ctrl_c_ends(train, *first, [()])
    second[1].close()
    assert totals(client) == (2, 2)


@pytest.mark.parametrize("mode", [sw.HalfAsync(threads=1), sw.Geo(every=3)])
def test_one_rank_alone_follows_the_original(client, mode):
    (original, stock), batches = make(), [batch(step) for step in range(10)]
    model, optimizer = distribute(*make(), client, dense_on_server=True, mode=mode)
    with optimizer:
        losses = train(model, optimizer, batches)
    np.testing.assert_allclose(losses, train(original, stock, batches), rtol=1e-4)
    assert_same_weights(model, original)


def test_the_state_is_taken_after_what_is_queued(client):
    model, optimizer = counter(client, mode=sw.Geo(every=100))
    with optimizer:
        train(model, optimizer, [()] * 5)
        assert totals(client) == (0, 0)
        state = optimizer.state_dict()
        assert totals(client) == (5, 5)
    with sw.connect("local://") as empty, raises("step_mismatch", "at step 0"):
        counter(empty, mode=sw.Geo())[1].load_state_dict(state)


def test_evaluation_after_training_sees_what_other_ranks_did_since(client):
    early, late = (counter(client, rank=rank, world=2, mode=sw.Async()) for rank in range(2))
    count(early, [2])
    count(late, [3])
    with torch.no_grad():
        assert early[0]().item() == -10


@pytest.mark.heavy
@pytest.mark.parametrize(
    "start", ["main()", "multiprocessing.get_context('fork').Process(target=main).start()"]
)
def test_a_program_that_never_closes_loses_no_steps(start):
    program = (
        "import multiprocessing, sys, stepwire as sw\n"
        "from tests.torch.test_modes import counter, train\n"
        "def main(): train(*counter(sw.connect(sys.argv[1]), mode=sw.Geo(every=100)), [()] * 3)\n"
    ) + start
    with sw.Server(fresh_url("shm")) as server, sw.connect(server.urls) as client:
        subprocess.run([sys.executable, "-c", program, *server.urls], check=True)
        assert totals(client) == (3, 3)


def test_closing_the_client_sends_the_steps_that_an_optimizer_holds():
    with sw.Server(fresh_url("shm")) as server, sw.connect(server.urls) as client:
        with sw.connect(server.urls) as trainers:
            train(*counter(trainers, mode=sw.Geo(every=100)), [()] * 3)
        assert totals(client) == (3, 3)


def test_threads_need_copies_of_their_own_and_one_failing_frees_the_rest(client):
    with pytest.raises(ValueError, match="dense_on_server=True"):
        Optimizer(
            nn.Sequential(Embedding(client.table("t", 1)), nn.Linear(1, 1)), mode=sw.HalfAsync(2)
        )
    first = counter(client, mode=sw.HalfAsync(2))
    second = copy.deepcopy(first)
    with ThreadPoolExecutor(1) as other:
        running = other.submit(train, *second, [()])
        train(*first, [()])
        running.result()
        with pytest.raises(RuntimeError, match=r"copy\.deepcopy"), first[1]:
            other.submit(first[1].step).result()
        with raises("session_failed", "copy.deepcopy"):
            other.submit(train, *second, [()]).result()
    assert totals(client) == (2, 2)


def test_a_restart_skips_the_batches_that_were_applied():
    with sw.connect("local://") as client:
        for stop in (3, 10, 10):
            model, optimizer = counter(client, mode=sw.Async(), job="counting")
            with optimizer:
                train(model, optimizer, ([()] * stop)[optimizer.session_step :])
                assert optimizer.session_step == stop
        assert model.rows.table.pull(1).item() == 10


def test_an_exit_with_status_0_closes_the_session():
    with sw.connect("local://") as client:
        leaving, staying = (counter(client, mode=sw.Async(), rank=n, world=2) for n in (0, 1))
        with staying[1]:
            train(*staying, [()])
            with pytest.raises(SystemExit), leaving[1]:
                sys.exit(0)
            train(*staying, [()])
        assert staying[0].rows.table.pull(1).item() == 2
