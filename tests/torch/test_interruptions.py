"""Whatever cuts a step short, each batch counts once."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import optim

import stepwire as sw
from stepwire.torch import distribute
from stepwire.torch.training import _step
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises
from tests.torch.models import train
from tests.torch.test_modes import Counter, counter, totals
from tests.torch.test_optimizer import count, counts, two_tables

MODES = [sw.Sync(), sw.Async(merge=2), sw.HalfAsync(threads=1), sw.Geo(every=2)]


def is_interrupted(action, line):
    """Presses Ctrl-C before that line of those that a step runs, if there are so many."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == _step.__file__ else None

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("mode", MODES, ids=repr)
def test_ctrl_c_anywhere_in_a_step_doubles_nothing_and_splits_no_batch(client, mode):
    model, optimizer = counter(client, mode=mode)
    taken, outcomes = 0, []
    with optimizer:
        for line in itertools.count():
            model().backward()
            if not is_interrupted(optimizer.step, line):
                break
            optimizer.zero_grad(set_to_none=False)
            optimizer.flush()
            rows, dense = totals(client)
            assert rows == dense
            outcomes.append(rows - taken)
            taken = rows
    assert outcomes == sorted(outcomes)  # Once the step has begun, it is finished.
    assert set(outcomes) == {0, 1}


def test_a_step_that_timed_out_unsent_keeps_its_gradients(client):
    model = Counter()
    options = {"world": 2, "mode": sw.Async(staleness=0), "timeout": 0.2}
    model, optimizer = distribute(model, optim.SGD(model.parameters(), 1.0), client, **options)
    other = model.rows.table.session(1, 2, mode=options["mode"])
    train(model, optimizer, [()])
    with pytest.raises(sw.StepTimeout) as late:  # Rank 1 is a step behind.
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    other.close()
    late.value.pending.wait()
    optimizer.flush()
    assert (model.rows.table.pull(1).item(), model.total.item()) == (2, 2)


def test_a_rank_in_lockstep_is_not_told_to_skip_a_batch_alone(client):
    model, optimizer, tables = two_tables(client, rank=0, world=2)
    with raises("not_finite", "other ranks wait for this step"):
        count(model, optimizer, (1, torch.nan))
    assert counts(tables) == [(0, 0), (0, 0)]


@pytest.mark.heavy
@pytest.mark.parametrize("mode", MODES, ids=repr)
def test_a_job_goes_on_when_its_server_is_killed_and_recovered(tmp_path, mode):
    url, servers = fresh_url("shm"), []

    def serve():
        servers.append(ServerProcess(url, "--data-dir", str(tmp_path)))

    serve()
    try:
        with sw.connect(url, PATIENCE) as client, ThreadPoolExecutor(1) as pool:
            model, optimizer = counter(client, mode=mode)
            with optimizer:
                for _ in range(2):
                    train(model, optimizer, [()] * 4)
                    model.zero_grad()
                    model().backward()
                    servers[-1].kill()
                    servers[-1].wait()
                    restart = pool.submit(serve)
                    optimizer.step()
                    restart.result()
            assert totals(client) == (10, 10)
    finally:
        for server in servers:
            server.kill()
            server.wait()
