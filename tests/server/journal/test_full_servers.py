"""Whatever a server held, it recovers and loads under the same max_memory."""

import itertools
from functools import partial

import numpy as np
import pytest

import stepwire as sw
from tests.support.sites import PATIENCE, fresh_url, raises


@pytest.fixture
def running(running):
    """These tests take thousands of steps, and have no use for the disk's pace."""
    return partial(running, fsync=False)


TABLES = {
    "one table": [{"dim": 8}],
    "narrow rows": [{"dim": 1}],
    "counters": [{"dim": 4, "admission": sw.MinCount(2)}, {"dim": 2, "optimizer": sw.Adam()}],
    "expiring": [{"dim": 32, "evict_after": 3}, {"dim": 32, "evict_after": 4}, {"dim": 16}],
}
CAPS = [900_000, 1_700_000, 3_100_000, 4_300_000]


def fill(client, kinds, seed):
    """Takes new keys in ever smaller steps, until no table has room for one more."""
    rng = np.random.default_rng(seed)
    tables = [client.table(f"t{n}", **settings) for n, settings in enumerate(kinds)]
    for size in (1000, 30, 1):
        with raises("out_of_memory"):
            for table in itertools.cycle(tables):
                keys = rng.integers(2**62, size=size)
                with table.session() as session:
                    for carried in (keys, keys[::2]):
                        session.commit(carried, np.ones((len(carried), table.dim), np.float32))


def state(client):
    names = [table["name"] for table in client.stats()[0]["tables"]]
    return {name: (client.table(name).step, client.table(name).digest()) for name in names}


@pytest.mark.parametrize("log_bytes", [1, 1 << 30], ids=["compacted", "one log"])
@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("kind", TABLES)
def test_a_full_server_starts_again_and_loads_its_checkpoint(
    running, tmp_path, kind, cap, log_bytes
):
    with running(log_bytes, max_memory=cap) as client:
        fill(client, TABLES[kind], cap)
        assert client.stats()[0]["bytes"] <= cap
        want = state(client)
    for round_ in range(3):  # Each round has new salts, and fills what the last one left free.
        with running(log_bytes, max_memory=cap) as client:
            assert state(client) == want
            fill(client, TABLES[kind], round_)
            want = state(client)
            client.save(tmp_path / "saved")
            assert client.stats()[0]["bytes"] < 1.25 * cap
        with (
            sw.Server(fresh_url("shm"), max_memory=cap) as fresh,
            sw.connect(fresh.urls, PATIENCE) as client,
        ):
            client.load(tmp_path / "saved")
            assert state(client) == want


def test_a_full_server_loads_its_deltas_and_trains_on(running, tmp_path):
    with running(max_memory=CAPS[-1]) as client:
        fill(client, TABLES["one table"], 0)
        client.save(tmp_path / "base")
        keys = np.concatenate([keys for keys, _ in client.table("t0").batches()])
        with client.table("t0").session() as session:
            session.commit(keys, np.ones((len(keys), 8), np.float32))
        client.save(tmp_path / "delta", base=tmp_path / "base")
        want = state(client)
        for _ in range(8):
            client.drop("t0")
            client.load(tmp_path / "delta")
            assert state(client) == want
            with client.table("t0").session() as session:
                session.commit(keys, np.ones((len(keys), 8), np.float32))


@pytest.mark.parametrize("log_bytes", [1, 1 << 30], ids=["compacted", "one log"])
def test_a_lower_cap_is_still_refused(running, tmp_path, log_bytes):
    with running(log_bytes, max_memory=CAPS[-1]) as client:
        fill(client, TABLES["one table"], 0)
        client.save(tmp_path / "saved")
    lower = CAPS[-1] * 9 // 10
    with raises("out_of_memory", "do not fit.*as much as it ran with"), running(max_memory=lower):
        pass
    with (
        sw.Server(fresh_url("shm"), max_memory=lower) as small,
        sw.connect(small.urls, PATIENCE) as client,
        raises("out_of_memory", f"max_memory is {lower:,}"),
    ):
        client.load(tmp_path / "saved")
