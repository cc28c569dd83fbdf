"""On real Spark. The ranks' functions are local ones, which reach the executors by value."""

import ipaddress
import os
import runpy
import signal
import socket
import sys
import time
import urllib.request
from pathlib import Path

import msgspec
import numpy as np
import pytest

import stepwire as sw
from stepwire.spark import _cluster, _schemes, run
from stepwire.spark._tracker import RankTracker, Report
from tests.support.sites import raises, until

# Far below the cluster's timeouts, so a rank that waits for one of those fails its test.
pytestmark = pytest.mark.timeout(300)
LOOPBACK = "tcp://127.0.0.1:0"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def server():
    with sw.Server(LOOPBACK) as serving:
        yield serving


@pytest.fixture
def table(server):
    with sw.connect(server.urls) as client:
        yield client.table("items", 1, optimizer=sw.SGD(1.0), initializer=sw.Zeros())


def test_ranks_train_in_processes_of_their_own_on_a_server_with_a_token(
    spark, spark_files, capsys, monkeypatch
):
    tokens, server = [], sw.Server
    monkeypatch.setattr(sw, "Server", lambda *a, **k: tokens.append(k["token"]) or server(*a, **k))

    def train(batches, client, rank, world):
        table = client.table("items", 2, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
        layer = client.dense("layer", np.zeros(5))
        frames = []
        with table.session(rank, world, "sum") as rows, layer.session(rank, world) as dense:
            for frame in batches:
                frames.append(frame.to_dict("list"))
                keys = frame["id"].to_numpy()
                rows.prefetch(keys).wait()
                rows.submit(keys, grads=-np.ones((len(keys), 2))).wait()
                dense.commit(dense.pull())
        cluster = client._cluster
        try:
            sw.connect(cluster.urls, token="wrong")
        except sw.StepwireError as refusal:
            code = refusal.code
        seen = table.pull(keys).tolist(), len(batches), batches.rows
        return rank, world, os.getppid(), frames, seen, code, cluster.urls, cluster.timeout

    df = spark.range(7, numPartitions=3).selectExpr("id", "concat('é', id) as `a.b`")
    results = run(df, train, world=2, batch_size=3, epochs=2, slots_timeout=200, progress=True)

    ranks, worlds, executors, frames, seen, codes, urls, timeouts = zip(*results, strict=True)
    assert (ranks, worlds, timeouts) == ((0, 1), (2, 2), (600, 600))
    assert len({*executors, os.getpid()}) == 3
    assert [frame["id"] for frame in frames[0]] == [[0, 1, 2], [3]] * 2
    assert frames[1] == [{"id": [4, 5, 6], "a.b": ["é4", "é5", "é6"]}] * 2
    assert seen == (([[2, 2]], 4, 4), ([[2, 2]] * 3, 2, 3))
    assert codes == ("unauthorized",) * 2
    assert urls[0][0].startswith("tcp://127.0.0.1:")

    stats = results.stats
    assert (stats.batches, stats.epochs, stats.rows) == (6, 4, 14)
    assert stats.pulled_bytes == stats.committed_bytes == 14 * 8 + 6 * 20
    assert min(stats.pull_seconds, stats.commit_seconds, stats.wait_seconds) > 0
    bar = capsys.readouterr().err.rpartition("\r")[2]
    assert " 6/6 " in bar
    assert "epochs 2, 464B, pull " in bar

    (token,) = tokens
    context = spark.sparkContext
    context._jsc.sc().listenerBus().waitUntilEmpty()
    assert context.uiWebUrl.startswith("http://127.0.0.1:")
    api = f"{context.uiWebUrl}/api/v1/applications/{context.applicationId}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    pages = ["environment", "jobs", "stages?details=true", "sql?details=true"]
    shown = b"".join(direct.open(f"{api}/{page}").read() for page in pages)
    logs = [*spark_files.glob("eventlog*/events*"), *spark_files.glob("home/work/*/*/std*")]
    logged = b"".join(path.read_bytes() for path in logs)
    assert b"MapInArrow" in shown
    assert b"MapInArrow" in logged
    assert b"Executor" in logged
    assert token.encode() not in shown + logged


def test_the_cluster_listens_on_loopback_alone(spark):
    def family(pid):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return [pid, *(p for each in lists for c in each.read_text().split() for p in family(c))]

    _cluster.wait_for_slots(spark.sparkContext, 2, 200)
    sockets = {
        os.path.realpath(descriptor).rpartition(":[")[2].rstrip("]")
        for pid in family(spark.sparkContext._gateway.proc.pid)
        for descriptor in Path(f"/proc/{pid}/fd").iterdir()
    }
    hosts = []
    for listing in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, listing.read_text().splitlines()[1:]):
            if fields[3] == "0A" and fields[9] in sockets:  # Listening.
                words = np.frombuffer(bytes.fromhex(fields[1].partition(":")[0]), np.uint32)
                host = ipaddress.ip_address(words.byteswap().tobytes())
                hosts.append(getattr(host, "ipv4_mapped", None) or host)
    assert len(hosts) > 5
    assert all(host.is_loopback for host in hosts), hosts


def deal(spark, scheme, world, rows, seed=0):
    # Uneven partitions, of which one is empty.
    df = spark.range(-20, rows, numPartitions=4).filter("id >= 0")
    with _schemes.dealt(df, scheme, world, seed) as (shares, total):
        assert (total, shares.columns) == (rows, ["id"])
        placed = shares.selectExpr("spark_partition_id()", "id").collect()
    return [[row for at, row in placed if at == rank] for rank in range(world)]


@pytest.mark.parametrize(
    ("world", "rows"),
    [
        (3, 47),
        pytest.param(7, 5, marks=pytest.mark.heavy),
        pytest.param(1, 30, marks=pytest.mark.heavy),
    ],
)
@pytest.mark.parametrize("scheme", _schemes.SCHEMES)
def test_each_scheme_delivers_every_row_the_right_number_of_times(spark, scheme, world, rows):
    shares, everything = deal(spark, scheme, world, rows), list(range(rows))
    joined = [row for share in shares for row in share]
    in_turn = [everything[rank::world] for rank in range(world)]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    if scheme == "disjoint_contiguous":
        assert joined == everything
    elif scheme == "disjoint_round_robin":
        assert shares == in_turn
    elif scheme == "disjoint_random":
        assert sorted(joined) == everything
    else:
        assert [sorted(share) for share in shares] == [everything] * world
    if rows == 47 and scheme in ("disjoint_random", "overlap_reshuffle"):
        assert len({tuple(share) for share in shares}) == world
        assert all(share != sorted(share) and sorted(share) not in in_turn for share in shares)


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["disjoint_random", "overlap_reshuffle"])
def test_the_seed_decides_the_deal(spark, scheme):
    assert deal(spark, scheme, 3, 47, 1) == deal(spark, scheme, 3, 47, 1)
    assert deal(spark, scheme, 3, 47, 1) != deal(spark, scheme, 3, 47, 2)


def test_a_rank_with_no_rows_takes_part_on_a_list_of_urls(spark, monkeypatch):
    def train(batches, client, rank, world):
        with client.table("items").session(rank, world, "sum") as session:
            for epoch in batches.by_epoch():
                keys = [key for frame in epoch for key in frame["id"]]
                session.commit([*keys, 1], -np.ones((len(keys) + 1, 1)))
        return batches.rows

    monkeypatch.setenv("STEPWIRE_TOKEN", "only the driver has this")
    with sw.Server(LOOPBACK) as first, sw.Server(LOOPBACK) as second:
        urls = first.urls + second.urls
        with sw.connect(urls) as client:
            table = client.table("items", 1, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
            assert run(spark.range(1), train, urls, world=2, epochs=3, slots_timeout=200) == [1, 0]
            assert (table.step, table.pull([0, 1]).tolist()) == (3, [[3], [6]])
        with raises("unauthorized"):
            run(spark.range(1), train, urls, world=2, token="wrong")


def test_an_exception_reaches_the_driver_and_frees_the_others(spark, server, table, tmp_path):
    def train(batches, client, rank, world):
        session = client.table("items").session(rank, world)  # Nothing here aborts it.
        session.commit([1], [[-1.0]])
        if rank == 1:
            while not (tmp_path / "sent").exists():
                time.sleep(0.01)
            raise KeyError("no such column")
        pending = session.submit([2], [[-1.0]])
        (tmp_path / "sent").touch()
        try:
            pending.wait()
        finally:
            (tmp_path / "freed").touch()

    with pytest.raises(sw.SessionFailed) as caught:
        run(spark.range(4), train, server, world=2, slots_timeout=200)
    message = caught.value.message
    assert message.startswith("rank 1 failed:\n\nTraceback")
    assert ", in train\n" in message
    assert "KeyError: 'no such column'" in message
    assert (tmp_path / "freed").exists()
    # The half-sent step is gone, and a new job's rank 1 cannot complete it.
    pending = table.session(1, 2).submit([], [])
    table.session(0, 2).commit([], [])
    assert (pending.wait(), table.pull([1, 2]).tolist()) == (1, [[1], [0]])


@pytest.mark.heavy
def test_the_cause_is_told_and_not_the_abort_that_it_sent_ahead(spark, server, table):
    def train(batches, client, rank, world):
        try:
            with client.table("items").session(rank, world) as session:
                session.commit([1], [[1.0]])
                session.commit([1], [[np.nan if rank else 1.0]])
        finally:
            time.sleep(rank)  # So the other rank's failure is the first to reach the driver.

    with raises("session_failed", r"(?s)^rank 1 failed.*\[not_finite\]"):
        run(spark.range(4), train, server, world=2, slots_timeout=200)


@pytest.mark.heavy
def test_a_rank_that_does_not_listen_is_killed(spark):
    def train(batches, client, rank, world):
        return time.sleep(1000) if rank else socket.socket()

    with raises("session_failed", "(?s)rank 0 failed.*cannot pickle 'socket'"):
        run(spark.range(4), train, world=2, slots_timeout=200)
    assert run(spark.range(4), lambda batches, *_: batches.rows, world=2) == [2, 2]


@pytest.mark.heavy
def test_the_bar_moves_while_the_ranks_train(spark, tmp_path, monkeypatch):
    class Screen:
        def write(self, text):
            if " 2/4 " in text:
                (tmp_path / "seen").touch()

        def flush(self):
            pass

    def train(batches, *_):
        next(batches)
        while not (tmp_path / "seen").exists():
            time.sleep(0.01)
        return len(list(batches))

    monkeypatch.setattr(sys, "stderr", Screen())
    options = {"batch_size": 1, "progress": True, "slots_timeout": 200}
    assert run(spark.range(4), train, world=2, **options) == [1, 1]


def test_mistakes_are_refused_before_any_job(spark):
    df, jobs = spark.range(4), spark.sparkContext.statusTracker().getJobIdsForGroup
    _cluster.wait_for_slots(spark.sparkContext, 2, 200)
    spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
    before = sorted(jobs())
    with raises("limit_exceeded", "world is 3, .* task slots for 2"):
        run(df, print, world=3, slots_timeout=0)
    for options in ({"world": 0}, {"batch_size": 0}, {"scheme": "x"}, {"server": "local://"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            run(df, print, **{"world": 1, **options})
    with pytest.raises(TypeError, match="Spark DataFrame"):
        run([1], print, world=1)
    assert sorted(jobs()) == before
    with pytest.raises(ValueError, match="no rows"):
        run(df.limit(0), print, world=1)


def test_timeouts_are_sparks():
    ask, network = "spark.rpc.askTimeout", "spark.network.timeout"
    assert _cluster.timeouts({}) == (120, 120)
    assert _cluster.timeouts({network: "5m"}) == (300, 300)
    assert _cluster.timeouts({ask: "500ms", network: "30"}) == (0.5, 30)
    with pytest.raises(ValueError, match=f"{ask} must be a time"):
        _cluster.timeouts({ask: "soon"})


def test_the_driver_lets_no_rank_start_twice_or_on_other_rows():
    def orders(tracker, rank, attempt, rows):
        return msgspec.to_builtins(tracker.handle(Report(rank, attempt, 0, rows)))

    tracker = RankTracker(2, 5)
    assert orders(tracker, 0, 10, 3) == {"go": False, "stop": None}
    assert orders(tracker, 1, 11, 2) == {"go": True, "stop": None}
    assert orders(tracker, 0, 12, 3) == {"go": False, "stop": "Spark started rank 0 a second time"}
    assert "got 4 rows in place of 5" in orders(RankTracker(1, 5), 0, 10, 4)["stop"]


@pytest.mark.parametrize(
    ("mode", "update"),
    [
        ("sync", "batch"),
        ("async", "epoch"),
        pytest.param("sync", "epoch", marks=pytest.mark.heavy),
        pytest.param("async", "batch", marks=pytest.mark.heavy),
    ],
)
def test_the_example_learns(spark, mode, update):
    _cluster.wait_for_slots(spark.sparkContext, 2, 200)
    example = runpy.run_path(str(ROOT / "examples/spark_clicks.py"))
    accuracy, steps, stats = example["experiment"](spark, 2, mode, update)
    assert accuracy > 0.9
    sent = stats.batches if update == "batch" else stats.epochs
    assert steps == (sent // 2 if mode == "sync" else sent)


def test_a_retry_goes_on_from_the_step_that_the_tables_have(spark, server, table, tmp_path):
    def train(batches, client, rank, world):
        batches.skip(batches.resume_step)
        with client.session(
            [client.table("items"), client.table("more", 1)], rank, world, "sum"
        ) as session:
            for frame in batches:
                if (
                    rank == 1
                    and session.step in (3, 6)
                    and not (tmp_path / str(session.step)).exists()
                ):
                    (tmp_path / str(session.step)).touch()
                    raise OSError("a passing fault")
                session.commit({"items": (frame["id"], [[-1.0]])})
        return batches.resume_step

    with table.session() as earlier:  # The run's steps count from where it finds the tables.
        earlier.commit([99], [[1.0]])
    options = {"world": 2, "batch_size": 1, "epochs": 2}
    assert run(spark.range(8), train, server, retries=2, **options) == [5, 5]
    assert table.pull(range(8)).ravel().tolist() == [2] * 8


def test_a_null_rounds_no_large_id(spark):
    def read(batches, client, rank, world):
        [frame] = batches
        return (
            frame["id"][0],
            frame["tags"][0][0],
            frame["pair"][0]["a"],
            frame["m"][0],
            frame["small"].dtype,
        )

    big = 2**62 + 1
    rows = [(big, [big, None], (big,), {1: big, 2: None}, 1), (None, None, (None,), None, None)]
    schema = "id long, tags array<long>, pair struct<a: long>, m map<int, long>, small long"
    [found] = run(spark.createDataFrame(rows, schema), read, world=1)
    assert found == (big, big, big, [(1, big), (2, None)], np.float64)
    assert {type(each) for each in found[:3]} == {int}


def test_retries_run_out(spark, server):
    def train(batches, client, rank, world):
        raise OSError("a lasting fault")

    with raises("session_failed", "(?s)a lasting fault.*not retried again.*raise retries="):
        run(spark.range(2), train, server, world=1, retries=1)


def test_a_killed_executor_fails_the_run_and_nothing_trains_twice(spark, server, table, tmp_path):
    """It comes last, since the cluster takes a while to replace the executor."""

    def train(batches, client, rank, world):
        with (tmp_path / "calls").open("a") as calls:
            calls.write(f"{rank}")
        with client.table("items").session(rank, world, "sum") as session:
            for frame in batches:
                session.commit(frame["id"], [[-1.0]])
                if rank == 1 and session.step == 2:
                    daemon = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(") ")[2]
                    executor = int(daemon.split()[1])
                    assert b"ExecutorBackend" in Path(f"/proc/{executor}/cmdline").read_bytes()
                    os.kill(executor, signal.SIGKILL)
                    os.kill(os.getpid(), signal.SIGKILL)

    with raises("session_failed", "(?s)Spark ended the stage.*ExecutorLost.*is not retried"):
        run(spark.range(8), train, server, world=2, batch_size=1, slots_timeout=200)
    until(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())
    assert sorted((tmp_path / "calls").read_text()) == ["0", "1"]
    assert table.pull(range(8)).ravel().tolist() == [1, 1, 0, 0, 1, 1, 0, 0]
