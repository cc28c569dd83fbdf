"""Every version must open the files in `version1/`. Never write them again."""

import json
import struct
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load_file

import stepwire as sw
from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.checkpoint._columns import fingerprints
from tests.checkpoint.support import manifest, state

FIXTURE = Path(__file__).parent / "version1"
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
    return [state(client.table(name)) for name in ("items", "rowwise", "bias")]


def test_version_1_loads_and_trains_on(servers):
    client = servers.client(3)
    client.load([FIXTURE / "share0", FIXTURE / "share1"])
    assert states(client) == STATES[0]
    client.load(FIXTURE / "delta")
    assert states(client) == STATES[1]
    advance(client)
    assert states(client) == STATES[2]


def test_it_holds_what_a_job_with_no_checkpoint_reaches(client):
    create(client)
    advance(client)
    for wanted in STATES:
        advance(client)
        assert states(client) == wanted


def test_it_can_be_read_as_the_manual_says(client):
    rows = {}
    for directory in (FIXTURE / "share0", FIXTURE / "share1", FIXTURE / "delta"):
        text = (directory / "manifest.json").read_text()
        body = "".join(text.partition('"checkpoint":')[2].split())[:-1]
        assert xxhash.xxh3_64_hexdigest(body.encode()) == json.loads(text)["xxh3"]
        (table,) = [each for each in manifest(directory)["tables"] if each["name"] == "items"]
        for entry in table["parts"]:
            path = directory / entry["file"]
            assert xxhash.xxh3_64_hexdigest(path.read_bytes()) == entry["xxh3"]
            part = load_file(path)
            for key in [*part["deleted"], *part["counter_keys"]]:
                rows.pop(key, None)
            rows.update(zip(part["keys"], part["values"], strict=True))
    client.load(FIXTURE / "delta")
    assert len(rows) == len(client.table("items")) == table["rows"]
    assert (client.table("items").pull(np.array([*rows])) == [*rows.values()]).all()


def mix64(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_fingerprints_follow_the_protocols_recipe():
    def fold(seed, floats):
        words = struct.unpack(f"<{len(floats)}I", floats.tobytes())
        return mix64(seed + sum(mix64(seed + (i << 32 | word)) for i, word in enumerate(words, 1)))

    parts = [file.read() for file in Checkpoint(FIXTURE / "delta").tables["items"].files]
    part = next(each for each in parts if min(each.sizes) > 0)
    seeds = [mix64(int(t) + 0x9E3779B97F4A7C15) for t in [*part.touched, *part.counter_touched]]
    rows = zip(seeds, part.values, part.slots, strict=False)
    counters = zip(seeds[len(part.keys) :], part.counts.tolist(), strict=True)
    assert fingerprints(part)[1].tolist() == [
        *(fold(fold(seed, values), slots) | 1 for seed, values, slots in rows),
        *((mix64(seed + count) << 2 | 2) % 2**64 for seed, count in counters),
        *[0] * len(part.deleted),
    ]
