"""`Checkpoints` after a lost shard, on a later day, and in a directory that has been moved."""

import random
import re
import shutil

import numpy as np
import pytest
import torch
from torch import nn, optim

import stepwire as sw
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.torch import Checkpoints, distribute, to_torch
from stepwire.torch.checkpoints import _directory
from stepwire.wire._codes import Op
from tests.support.sites import PATIENCE, fresh_url, raises
from tests.torch.models import assert_same_weights, batch, make, train
from tests.torch.test_checkpoints import listing, original_after


def day(urls, data, until, **options):
    with sw.connect(urls, PATIENCE) as client:
        model, optimizer = distribute(*make("Adagrad"), client, **options)
        checkpoints = Checkpoints(data, model, optimizer)
        first = checkpoints.restore() or 0
        with optimizer:
            train(model, optimizer, map(batch, range(first, until)))
            checkpoints.save(until)
            assert_same_weights(model, original_after(until))
            train(model, optimizer, [batch(99)])
    return first


@pytest.fixture
def servers():
    made = [sw.Server(fresh_url("shm")) for _ in range(3)]
    yield made
    for each in made:
        each.close()


@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize("lost", [0, 2])
def test_a_job_comes_through_a_lost_shard(servers, data, lost, dense_on_server):
    urls = [each.urls[0] for each in servers]
    for number in range(3):
        assert day(urls, data, 2 * number + 2, dense_on_server=dense_on_server) == 2 * number
        servers[lost].close()
        servers[lost] = sw.Server(urls[lost])
    with sw.connect(urls) as client:
        model, _ = distribute(*make("Adagrad"), client)
        with pytest.raises(sw.StepwireError, match=r"restore\(\) brings it back"):
            model(*batch(0))


def test_a_running_job_restores_after_it_has_lost_a_shard(servers, data):
    with sw.connect(urls := [each.urls[0] for each in servers], PATIENCE) as client:
        model, optimizer = distribute(*make("Adagrad"), client, dense_on_server=True)
        checkpoints = Checkpoints(data, model, optimizer)
        train(model, optimizer, [batch(0)])
        checkpoints.save()
        servers[1].close()
        servers[1] = sw.Server(urls[1])
        with pytest.raises(sw.StepwireError):
            train(model, optimizer, [batch(1)])
        checkpoints.restore()
        train(model, optimizer, [batch(1)])
        assert_same_weights(model, original_after(2))


@pytest.mark.parametrize("reached", [0, 1, 2])
@pytest.mark.parametrize("op", [Op.DISCARD, Op.SWAP])
def test_a_job_comes_through_a_death_within_a_restore(servers, data, monkeypatch, op, reached):
    def dying(transfer, asked, *rest):
        if asked != op:
            return real(transfer, asked, *rest)
        if reached:
            real(transfer, op, [sw.Zeros() if n < reached else None for n in range(3)])
        raise KeyboardInterrupt

    urls, real = [each.urls[0] for each in servers], Transfer.ask
    day(urls, data, 2)
    with monkeypatch.context() as patch:
        patch.setattr(Transfer, "ask", dying)
        with pytest.raises(KeyboardInterrupt):
            day(urls, data, 4)
    assert day(urls, data, 4) == 2


def large(client, data, keep=3, rows=20_000, **options):
    torch.manual_seed(0)
    model = nn.Embedding(rows, 16)
    model, optimizer = distribute(model, optim.Adagrad(model.parameters(), 0.1), client)

    def step(ids):
        optimizer.zero_grad()
        model(torch.tensor(ids)).sum().backward()
        optimizer.step()

    return model.table, step, Checkpoints(data, model, optimizer, keep, **options)


def test_a_restore_needs_no_room_and_loads_nothing_that_is_there(data, monkeypatch):
    with (
        sw.Server(fresh_url("shm"), max_memory=48 << 20) as server,
        sw.connect(server.urls) as client,
    ):
        table, step, checkpoints = large(client, data, rows=200_000)
        checkpoints.save()
        version = table.version
        assert client.stats()[0]["bytes"] > 24 << 20
        step([1])
        checkpoints.restore()
        monkeypatch.delattr(Transfer, "begin")
        checkpoints.restore()
        assert table.version == version


def test_a_damaged_file_is_found_before_anything_changes(client, data):
    table, step, checkpoints = large(client, data)
    checkpoints.save()
    step([1])
    version = table.version
    for file in (next(data.glob("latest/parts-*/*")), data / "latest/training.pt"):
        whole = file.read_bytes()
        file.write_bytes(whole[:300] + bytes([whole[300] ^ 1]) + whole[301:])
        with raises("bad_checkpoint", "checksum"):
            checkpoints.restore()
        assert table.version == version
        file.write_bytes(whole)


def sizes(data):
    folders = sorted(data.glob("0*"))
    return [
        sum(f.stat().st_size for f in each.rglob("*.safetensors")) > 1 << 20 for each in folders
    ]


def test_saves_are_deltas_and_keep_leaves_every_base_that_is_needed(client, data, monkeypatch):
    monkeypatch.setattr(_directory, "_DELTAS_MAX", 3)
    (table, step, checkpoints), digests, seen = large(client, data, keep=1), [], []
    for number in range(10):
        step([number])
        checkpoints.save(number, name="best" if number == 1 else None, wait=number % 2 == 0)
        checkpoints.wait()
        digests.append(table.digest())
        seen.append(sizes(data))
    assert seen[3] == [True, False, False, False]
    assert seen[9] == [True, False, True, False]
    for name, number in ((None, 9), ("best", 1)):
        assert (checkpoints.restore(name), table.digest()) == (number, digests[number])


@pytest.mark.parametrize("why", ["asked", "every row changes", "the base is damaged"])
def test_saves_are_full_where_a_delta_would_not_do(client, data, why):
    _, step, checkpoints = large(client, data, deltas=why != "asked")
    for number in range(4):
        step(range(20_000) if why == "every row changes" else [number])
        checkpoints.save()
        if why == "the base is damaged" and number < 3:
            next(data.glob("latest/parts-*/*")).unlink()
    sw.connect("local://").load(shutil.copytree(data / "latest", data.parent / "elsewhere"))
    assert sizes(data)[-1]


def test_a_copy_that_follows_links_goes_on(client, data, tmp_path):
    table, step, checkpoints = large(client, data, keep=1)
    for number in range(3):
        step([number])
        checkpoints.save(number, name="best" if number == 1 else None)
    digest, copy = table.digest(), shutil.copytree(data, tmp_path / "copy")
    with sw.connect("local://") as other:
        table, step, checkpoints = large(other, copy, keep=1)
        assert (checkpoints.restore(), table.digest()) == (2, digest)
        checkpoints.save(3)
        assert checkpoints.restore("best") == 1
        checkpoints.save(4, name="best")
        assert [checkpoints.restore(name) for name in (None, "best")] == [4, 4]


def test_one_checkpoint_is_never_taken_for_a_fresh_start(client, data, tmp_path):
    large(client, data)[2].save("trained")
    alone = shutil.copytree(data / "latest", tmp_path / "other/latest")
    for path in (data / "latest", alone, data / "000009-step-9"):
        for call in ("restore", "save"):
            with pytest.raises(ValueError, match="is one checkpoint"):
                getattr(large(client, path)[2], call)()
    checkpoints = large(client, alone.parent)[2]
    assert checkpoints.restore() == "trained"
    checkpoints.save("next")
    assert listing(alone.parent) == ["000001-step-0", "000002-step-0", "latest"]
    shutil.rmtree(data / "000001-step-0")
    with raises("no_checkpoint", "'latest'"):
        large(client, data)[2].restore()


def test_it_covers_every_optimizer_the_random_state_and_a_compiled_model(data):
    def job(client, wrap):
        model = make(sparse=False)[0]
        _, first = distribute(model, optim.Adagrad(model.users.parameters(), 0.1), client)
        _, second = distribute(model, optim.Adagrad(model.tags.parameters(), 0.2), client)
        third = optim.Adam(model.head.parameters(), 0.1)
        schedule = optim.lr_scheduler.LambdaLR(second, lambda step: np.cos(step / 9))
        return (
            model,
            [first, second, third],
            schedule,
            Checkpoints(data, wrap(model), [third, first]),
        )

    def go_on(model, optimizers, schedule):
        for _ in range(3):
            seed = random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))
            train(model, optimizers, [batch(seed)])
            schedule.step()
        return to_torch(model).state_dict()

    with sw.connect("local://") as one, sw.connect("local://") as two:
        *pieces, checkpoints = job(one, lambda model: torch.compile(model, backend="eager"))
        go_on(*pieces)
        with pytest.raises(ValueError, match=r"Adam also trains 'head\.\w+'.*a list"):
            Checkpoints(data, pieces[0], pieces[1][0]).save()
        checkpoints.save(pieces[2].state_dict())
        expected = go_on(*pieces)
        *pieces, checkpoints = job(two, lambda model: model)
        pieces[2].load_state_dict(checkpoints.restore())
        torch.testing.assert_close(go_on(*pieces), expected, rtol=0, atol=0)


def test_a_state_that_could_not_be_read_back_is_not_saved(client, data):
    model, optimizer = distribute(*make(), client)
    (checkpoints := Checkpoints(data, model, optimizer, keep=1)).save("good")
    optimizer.param_groups[0]["label"] = range(3), object()
    with pytest.raises(TypeError, match="the optimizer's state can have"):
        checkpoints.save("bad")
    assert checkpoints.restore() == "good"


class Growing(nn.Module):
    def __init__(self, features, width=1, dim=2):
        super().__init__()
        self.tables, self.heads = nn.ModuleDict(), nn.ModuleDict()
        for name in features:
            torch.manual_seed(ord(name))
            self.tables[name] = nn.Embedding(9, own := dim if name == "b" else 2)
            self.heads[name] = nn.Linear(own, width if name == "b" else 1)

    def forward(self, ids):
        return sum((self.heads[n](each(ids)) - 1).square().sum() for n, each in self.tables.items())


def growing(client, data, *model, rule=optim.Adagrad, **options):
    model = Growing(*model)
    model, optimizer = distribute(model, rule(model.parameters(), 0.1), client, **options)
    return model, optimizer, Checkpoints(data, model, optimizer)


STEPS = [[torch.tensor([n, 8 - n])] for n in (1, 2, 1)]


@pytest.mark.parametrize("same_servers", [False, True])
@pytest.mark.parametrize("dense_on_server", [False, True])
@pytest.mark.parametrize(
    ("model", "named", "kept"),
    [
        (("cab",), r"'tables\.c\.weight' is new", "ab"),
        (("b",), r"no table 'tables\.a\.weight'", "b"),
        (("ab", 1, 3), r"has dim 3, not 2", "a"),
    ],
)
def test_a_changed_model_keeps_all_that_fits(
    client, data, caplog, model, named, kept, dense_on_server, same_servers
):
    first, optimizer, checkpoints = growing(client, data, "ab", dense_on_server=dense_on_server)
    with optimizer:
        train(first, optimizer, STEPS)
        checkpoints.save("day 1")
        train(first, optimizer, STEPS)
    expected = to_torch(first).state_dict()
    fresh = Growing(*model)
    train(fresh, optim.Adagrad(fresh.parameters(), 0.1), STEPS)
    with sw.connect("local://") as empty:
        for attempt in range(2):  # The second follows a death, and finds the new table trained.
            job = growing(
                client if same_servers else empty, data, *model, dense_on_server=dense_on_server
            )
            if not attempt:
                with pytest.raises(ValueError, match=r"nothing was restored.*strict=False"):
                    job[2].restore()
                torch.testing.assert_close(to_torch(first).state_dict(), expected)
            assert job[2].restore(strict=False) == "day 1"
            with job[1]:
                train(*job[:2], STEPS)
            for name, found in to_torch(job[0]).state_dict().items():
                if (feature := name.split(".")[1]) != "b" or "b" in kept:
                    torch.testing.assert_close(
                        found, (expected if feature in kept else fresh.state_dict())[name]
                    )
    assert any(re.search(named, each) for each in caplog.messages)


@pytest.mark.parametrize("same_servers", [False, True])
@pytest.mark.parametrize("change", ["optimizer", "eviction"])
def test_a_table_takes_new_settings_as_an_alter_would(client, data, change, same_servers):
    model, optimizer, checkpoints = growing(client, data, "a")
    with optimizer:
        train(model, optimizer, STEPS)
    checkpoints.save()
    new = {"optimizer": sw.SGD(0.1)} if change == "optimizer" else {"evict_after": 5}
    options = {"rule": optim.SGD} if change == "optimizer" else {"table_options": {"*": new}}
    with sw.connect("local://") as other, sw.connect("local://") as empty:
        other.load(data / "latest")
        (altered := other.table("tables.a.weight")).alter(**new)
        model, optimizer, checkpoints = growing(
            client if same_servers else empty, data, "a", **options
        )
        with pytest.raises(ValueError, match=rf"{min(new)}=.*strict=False"):
            checkpoints.restore()
        checkpoints.restore(strict=False)
        assert (model.tables.a.table.digest(), model.tables.a.table.step) == (altered.digest(), 3)
        train(model, optimizer, STEPS)
        assert model.tables.a.table.step == 6


def test_a_layer_of_another_size_is_refused_before_the_tables_change(client, data):
    growing(client, data, "ab")[2].save()
    model, optimizer, checkpoints = growing(client, data, "ab", 3)
    train(model, optimizer, STEPS)
    with pytest.raises(ValueError, match=r"'heads\.b\.weight' has shape \(3, 2\), not \(1, 2\)"):
        checkpoints.restore()
    assert model.tables.a.table.step == 3


def test_a_checkpoint_that_has_the_eps_of_sparse_adam_goes_into_adam(client, data):
    def job(kind):
        model = nn.Embedding(4, 2, sparse=True)
        model, optimizer = distribute(model, kind(model.parameters()), client, sparse_updates=True)
        return model, optimizer, Checkpoints(data, model, optimizer)

    model, optimizer, checkpoints = job(optim.SparseAdam)
    with optimizer:
        model(torch.tensor([1])).sum().backward()
        optimizer.step()
    checkpoints.save()
    rows = model.weight.clone()
    model, _, checkpoints = job(optim.Adam)
    with pytest.raises(ValueError, match="late_eps"):
        checkpoints.restore()
    # Release 0.2.0 gave both optimizers that eps, and its files have no layout.
    training = torch.load(file := data / "latest/training.pt")
    torch.save({key: value for key, value in training.items() if key != "layout"}, file)
    checkpoints.restore()
    assert model.table.optimizer == sw.Adam(late_eps=True)
    assert torch.equal(model.weight, rows)
