"""Two shares and a delta, as the first release wrote them."""

import json
from pathlib import Path

import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

import stepwire as sw

# Each table's step, rows and digest: in the base, in the delta, and four steps after the delta.
STATES = [
    [
        (8, 7, "2fec6b9524f19fcf2db7c33c767caf31"),
        (8, 11, "0fb0d0f6428be7b6081b53124d480926"),
        (2, 1, "d251117157bc6c9ca7f02939bf8bdf87"),
    ],
    [
        (12, 7, "745681fcedea37ec48f204ac7b9addd7"),
        (12, 15, "d30b58d25142660d710848ef93bf9e82"),
        (3, 1, "8367862c02c874452e8f8bbaca6db3a1"),
    ],
    [
        (16, 7, "719ea11e33f71e88ef4dbac0db9ab3ea"),
        (16, 19, "c49936678e72350ee996dc7eedd75b45"),
        (4, 1, "8691d047580e66fd9f796750d671dc2d"),
    ],
]


def create(client):
    lasso = sw.GroupAdam(0.1, l21=0.1)
    client.table("items", 2, optimizer=lasso, admission=sw.MinCount(2), evict_after=5)
    client.table("rowwise", 2, optimizer=sw.RowwiseAdagrad(0.1), partition="mod")
    client.dense("bias", [1.0, 2.0, 3.0], optimizer=sw.Adagrad(0.1))


def advance(client):
    for name in ("items", "rowwise"):
        with client.table(name).session() as session:
            for step in range(session.step, session.step + 4):
                keys = np.arange(step - 3, step + 1)
                session.commit(keys, session.pull(keys) + step)
    with client.dense("bias").session() as session:
        session.commit(session.pull())


def states(client):
    tables = map(client.table, ("items", "rowwise", "bias"))
    return [(table.step, len(table), table.digest()) for table in tables]


@pytest.fixture(params=["44e2c46", "f2878c3"])
def stored(request):
    return Path(__file__).parent / f"checkpoint_1_{request.param}"


def test_version_1_loads_and_trains_on(stored):
    with sw.connect(["local://"] * 3) as client:
        client.load([stored / "share0", stored / "share1"])
        assert states(client) == STATES[0]
        client.load(stored / "delta")
        assert states(client) == STATES[1]
        advance(client)
        assert states(client) == STATES[2]


def test_it_holds_what_a_job_with_no_checkpoint_reaches(client):
    create(client)
    advance(client)
    for wanted in STATES:
        advance(client)
        assert states(client) == wanted


def test_it_can_be_read_as_the_manual_says(client, stored):
    rows = {}
    for directory in (stored / "share0", stored / "share1", stored / "delta"):
        text = (directory / "manifest.json").read_text()
        body = "".join(text.partition('"checkpoint":')[2].split())[:-1]
        assert xxhash.xxh3_64_hexdigest(body.encode()) == json.loads(text)["xxh3"]
        tables = json.loads(text)["checkpoint"]["tables"]
        (table,) = [each for each in tables if each["name"] == "items"]
        for entry in table["parts"]:
            path = directory / entry["file"]
            assert xxhash.xxh3_64_hexdigest(path.read_bytes()) == entry["xxh3"]
            part = load_file(path)
            for key in [*part["deleted"], *part["counter_keys"]]:
                rows.pop(key, None)
            rows.update(zip(part["keys"], part["values"], strict=True))
    client.load(stored / "delta")
    assert len(rows) == len(client.table("items")) == table["rows"]
    assert (client.table("items").pull(np.array([*rows])) == [*rows.values()]).all()
