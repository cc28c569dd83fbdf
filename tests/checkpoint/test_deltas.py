import shutil

import numpy as np
import pytest

import stepwire as sw
from stepwire.checkpoint._checkpoint import Checkpoint
from tests.checkpoint.support import files, items, manifest, state, train
from tests.support.sites import raises

NAMES = ["base", "d1", "d2", "d3"]


def entries(path):
    """All that a checkpoint says of each key."""
    found = {}
    for part in Checkpoint(path).tables["items"].parts():
        assert not found.keys() & {*part.keys.tolist(), *part.counter_keys.tolist()}
        for key, *rest in zip(part.keys, part.values, part.slots, part.touched, strict=True):
            found[int(key)] = b"".join(each.tobytes() for each in rest)
        for key, *rest in zip(part.counter_keys, part.counts, part.counter_touched, strict=True):
            found[int(key)] = rest
    return found


def counted(path):
    parts = manifest(path)["tables"][0]["parts"]
    return [sum(part[kind] for part in parts) for kind in ("rows", "counters", "deleted")]


@pytest.fixture
def chain(servers, tmp_path):
    """A base and three deltas, with a full save beside each."""
    client = servers.client(2)
    table = items(client)
    for number, name in enumerate(NAMES):
        train(table, 20 + 7 * number)
        client.save(tmp_path / name, base=tmp_path / NAMES[number - 1] if number else None)
        client.save(tmp_path / f"full-{name}")
    return client, table


def test_a_base_and_three_deltas_equal_a_full_save(servers, tmp_path, chain):
    states = [entries(tmp_path / f"full-{name}") for name in NAMES]
    assert (states[0].keys() - states[1].keys()) & states[3].keys(), "no key came back"
    for before, after, name in zip(states, states[1:], NAMES[1:], strict=False):
        assert entries(tmp_path / name) == after
        changed = [entry for key, entry in after.items() if before.get(key) != entry]
        rows = sum(isinstance(entry, bytes) for entry in changed)
        wanted = [rows, len(changed) - rows, len(before.keys() - after.keys())]
        assert counted(tmp_path / name) == [*wanted[:2], 0]  # Expired keys need no mention.
        assert (min(wanted) > 0, len(changed) < len(after)) == (True, True)

    other, table = servers.client(3), chain[1]
    other.load(tmp_path / "d3")
    assert state(other.table("items")) == state(table)
    assert state(train(other.table("items"), 70)) == state(train(table, 70))


def test_a_row_that_goes_back_to_its_first_value(servers, tmp_path):
    client, base = servers.client(), None
    table = client.table("items", 1)
    table.assign([7], [[7]])
    for name, value in [("a", 1), ("b", 2), ("c", 1), ("d", None), ("e", None), ("f", 1), ("g", 1)]:
        table.delete([5]) if value is None else table.assign([5], [[value]])
        client.save(tmp_path / name, base)
        base, saved = tmp_path / name, state(table)
        client.load(base)
        assert state(table) == saved
    written = [counted(tmp_path / name) for name in "bcdefg"]
    assert written == [[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0], [1, 0, 0], [0, 0, 0]]


def test_any_checkpoint_can_be_a_base(servers, tmp_path):
    client, other = servers.client(2), servers.client(3)
    train(items(client), 20)
    client.checkpoint("shares")
    shares = servers.shares(client, "shares")
    other.load(shares)
    tables = [train(other.table("items"), 23), train(items(other, name="new"), 5)]
    other.save(tmp_path / "delta", base=shares)
    assert [table["delta"] for table in manifest(tmp_path / "delta")["tables"]] == [True, False]
    client.load(tmp_path / "delta")
    assert [state(client.table(table.name)) for table in tables] == list(map(state, tables))


@pytest.mark.parametrize("optimizer", [sw.Adam(0.05), sw.SGD(0.1)], ids=["behind", "different"])
def test_a_table_that_the_base_cannot_serve_is_saved_whole(servers, tmp_path, chain, optimizer):
    client = servers.client()
    table = train(items(client, optimizer), 10 if isinstance(optimizer, sw.Adam) else 50)
    client.save(tmp_path / "odd", base=tmp_path / "d3")
    saved = state(table)
    client.load(tmp_path / "odd")
    assert (manifest(tmp_path / "odd")["tables"][0]["delta"], state(table)) == (False, saved)


def test_a_chain_can_be_moved_together_or_given_as_a_list(servers, tmp_path, chain):
    client, saved = servers.client(), state(chain[1])
    for name in NAMES:
        shutil.move(tmp_path / name, tmp_path / "moved" / name)
    client.load(tmp_path / "moved" / "d3")
    assert state(client.table("items")) == saved
    client.table("items").assign([1], np.ones((1, 4)))
    client.load([shutil.move(tmp_path / "moved" / name, tmp_path / name.upper()) for name in NAMES])
    assert state(client.table("items")) == saved


def test_a_missing_misordered_or_replaced_delta(tmp_path, chain):
    client, table = chain
    before = state(train(table, 45))
    for names in (["base", "d2", "d1", "d3"], ["base", "d1", "d3"], ["d1", "base"]):
        with raises("bad_checkpoint", "cannot follow"):
            client.load([tmp_path / name for name in names])
    client.save(tmp_path / "d1")
    with raises("bad_checkpoint", "d2.* cannot follow .*d1"):
        client.load(tmp_path / "d3")
    shutil.rmtree(tmp_path / "d1")
    with raises("bad_checkpoint", r"d2.* its base \['../d1'\] is missing"):
        client.load(tmp_path / "d3")
    with raises("bad_checkpoint", "is missing"):
        client.save(tmp_path / "d4", base=tmp_path / "d3")
    assert (state(table), (tmp_path / "d4").exists()) == (before, False)


def test_a_delta_cannot_replace_its_own_base(tmp_path, chain):
    (tmp_path / "link").symlink_to("base")
    before = files(tmp_path / "base")
    for name in ("d3", "base", "link"):
        with pytest.raises(ValueError, match="needs as a base"):
            chain[0].save(tmp_path / name, base=tmp_path / "d3")
    assert files(tmp_path / "base") == before
