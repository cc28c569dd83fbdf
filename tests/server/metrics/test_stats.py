"""`client.stats()`, `stepwire stats` and `stepwire abort`."""

import bisect
import json
import time

import numpy as np
import pytest

import stepwire as sw
from stepwire.cli._stats import _duration, _latency
from stepwire.wire import Header, pack
from tests.client.shards import KEYS, die, grads, seat, until_awaited
from tests.support.sites import fresh_url, raises, until


def share(client, shard=0):
    return client.stats()[shard]["tables"][0]


def test_each_shard_counts_its_own_rows_memory_and_steps(shards):
    client = shards.connect()
    assert [(each["shard"], each["tables"]) for each in client.stats()] == [(None, [])] * len(
        shards.urls
    )
    with shards.table(client).session() as session:
        for _ in range(7):
            session.commit(KEYS, grads(1))
    client.dense("bias", np.ones(3))
    stats = client.stats()
    assert json.loads(json.dumps(stats)) == stats
    assert [(each["url"], each["shard"]) for each in stats] == [
        (url, shard) for shard, url in enumerate(shards.urls)
    ]
    assert sum(each["tables"][1]["rows"] for each in stats) == len(KEYS)
    for each in stats:
        bias, items = each["tables"]
        assert (bias["name"], items["name"], items["dim"]) == ("bias", "items", 2)
        assert each["bytes"] == bias["bytes"] + items["bytes"] > 0
        assert (items["clock"], sum(items["latency"]["counts"]), items["session"]) == (7, 7, None)
        assert len(items["latency"]["counts"]) == len(each["latency_bounds"]) + 1
    assert stats[0]["latency_bounds"][:4] == [5e-6, 1e-5, 2e-5, 5e-5]
    assert stats[0]["latency_bounds"][-1] == 100


def test_it_says_whom_a_session_waits_for(shards):
    client, lost = shards.connect(), shards.connect()
    table = shards.table(client)
    first, _ = (seat(table, rank, 4, job="nightly") for rank in (0, 1))
    _held = seat(shards.table(lost), 2, 4, job="nightly")
    idle = {"world": 4, "mode": "sync", "job": "nightly", "unopened": [3]}
    assert share(client)["session"] == idle | {
        "waiting_seconds": 0,
        "awaited": [],
        "disconnected": [],
    }
    first.submit(KEYS, grads(1))
    lost.close()
    until_awaited(table, [1, 2, 3])
    until(lambda: share(client, -1)["session"]["disconnected"] == [2])
    session = share(client, -1)["session"]
    assert session["awaited"] == [1, 2, 3]
    assert 0 < session["waiting_seconds"] < share(client, -1)["session"]["waiting_seconds"]
    die(client)  # A close would wait for the step.


def test_a_step_is_timed_from_its_first_chunk_until_it_is_applied(client):
    table = client.table("items", 2)
    first, second = seat(table, 0), seat(table, 1)
    before = time.monotonic()
    first.submit(KEYS, grads(1))
    until(lambda: share(client)["session"]["waiting_seconds"] > 0.03)
    second.commit(KEYS, grads(1))
    around, (stats,) = time.monotonic() - before, client.stats()
    latency = stats["tables"][0]["latency"]
    assert 0.03 < latency["total_seconds"] < around
    bucket = bisect.bisect_left(stats["latency_bounds"], latency["total_seconds"])
    assert latency["counts"][bucket] == sum(latency["counts"]) == 1
    assert stats["tables"][0]["session"]["waiting_seconds"] == 0


def test_aborted_and_repeated_steps_and_loads_are_not_timed(client, tmp_path):
    table = client.table("items", 2)
    with table.session() as session:
        session.commit(KEYS, grads(1))
    client.save(tmp_path / "saved")
    timed = share(client)["latency"]
    with table.session(step=0) as session:
        session.commit(KEYS, grads(1))
    pending = seat(table, 0).submit(KEYS, grads(1))
    table.abort()
    with raises("session_failed"):
        pending.wait()
    client.load(tmp_path / "saved")
    assert share(client)["latency"] == timed


@pytest.mark.parametrize("mode", [sw.Async(), sw.Geo(every=1)], ids=["async", "geo"])
def test_every_asynchronous_step_is_timed(client, mode):
    with client.table("items", 2).session(0, 2, mode=mode) as session:
        for _ in range(5):
            session.commit(KEYS, grads(1))
    assert sum(share(client)["latency"]["counts"]) == share(client)["clock"] == 5


def test_a_raw_session(client):
    client.table("items", 2)
    client.exchange("items", pack(Header(session=5, dim=2, world=2, rows=30), KEYS, grads(1)))
    session = share(client)["session"]
    assert (session["mode"], session["world"], session["awaited"]) == ("raw", 2, [1])


def test_a_plug_in_store_has_no_rows_to_count_or_drop(stepwire):
    class Store:
        open = pull = apply = close = staticmethod(lambda *_: 3)

    with sw.Server(fresh_url("shm"), store=Store()) as server, sw.connect(server.urls) as client:
        client.table("items", 2)
        row = stepwire("stats", *server.urls).splitlines()[2]
        assert row.split() == ["'items'", "2", "-", "-", "3", "-", "-", "-", "none"]
        with raises("unsupported", "plug-in"):
            client.drop("items")


def test_the_table_and_an_abort(stepwire):
    table = stepwire.fill("items", np.arange(3000), np.ones((3000, 2)))
    pending = seat(table, 0, 12, job="nightly").submit(KEYS, grads(1))
    until_awaited(table, list(range(1, 12)))
    title, heading, row, *second = stepwire("stats").splitlines()
    first = stepwire.client.stats()[0]
    assert title.startswith(f"{first['url']}: shard 0 of 2, 1 table in ")
    assert len(second) == 3
    rows = f"{first['tables'][0]['rows']:,}"
    assert row.index(rows) + len(rows) == heading.index("ROWS") + 4
    assert "sync, world 12, job 'nightly'; waiting " in row
    assert "for ranks 1, 2, 3, 4, 5, 6, 7, 8 and 3 more" in row

    urls = stepwire.tcp_urls.split(",")
    assert "[shard_mismatch]" in stepwire.fails("abort", urls[0], "items")
    assert "no table 'item'" in stepwire.fails("abort", *urls, "item")
    assert stepwire("abort", *urls, "items").startswith("aborted the session of table 'items'")
    with raises("session_failed", "abort"):
        pending.wait()
    assert stepwire("abort", "items").startswith("there is no session on table 'items'")
    shown, asked = json.loads(stepwire("stats", "--json")), stepwire.client.stats()
    assert all(each.pop("seconds")["busy"] > 0 for each in (*shown, *asked))
    assert shown == asked


def test_a_server_that_is_down_hides_no_other(stepwire):
    stepwire.client.table("items", 2)
    down, up = fresh_url("shm"), stepwire.client.stats()[1]["url"]
    status, out, err = stepwire.run(["stats", down, up, "--timeout=1"])
    assert (status, err.count("\n")) == (1, 1)
    assert down in err
    assert out.startswith(f"{up}: shard 1 of 2")
    status, out, _ = stepwire.run(["stats", "--json", down, "--timeout=0"])
    assert (status, json.loads(out)[0]["error"]) == (1, "unreachable")


@pytest.mark.parametrize(
    ("counts", "shown"),
    [
        ([99, 1, 0], ["10 ms", "<1 ms", "<1 ms"]),
        ([50, 48, 2], ["10 ms", "<1 ms", ">2 s"]),
        ([49, 51, 0], ["10 ms", "<2 s", "<2 s"]),
    ],
)
def test_percentiles(counts, shown):
    assert _latency({"counts": counts, "total_seconds": 1}, [0.001, 2]) == shown


def test_durations():
    shown = [_duration(each) for each in (5e-6, 0.0009996, 0.01234, 999.4, 86400)]
    assert shown == ["5 us", "1 ms", "12.3 ms", "999 s", "86,400 s"]
