import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits, batch, merge_ranks
from stepwire.transports import dial
from stepwire.wire import Header, Kind, pack
from tests.support.sites import fresh_url, raises

ROOT = Path(__file__).parents[2]


def run(*arguments, **options):
    command = [sys.executable, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/reference/tables.md",
        "docs/guides/library.md",
        "docs/guides/stores.md",
        "docs/guides/pytorch.md",
        "docs/reference/pytorch.md",
        "docs/guides/serving.md",
    ],
)
def test_the_programs_in_the_docs_print_what_they_say(page, tmp_path):
    programs = re.findall(
        r"(?<!py`:)\n\n```python\n(import .*?)```", (ROOT / page).read_text(), re.S
    )
    assert programs
    for program in programs:
        promised = re.findall(r"print\(.*  # (.*)", program)
        assert promised
        assert run("-c", program, cwd=tmp_path).stdout.splitlines() == promised


def test_the_pytorch_guides_first_and_last_day_are_one_program():
    page = (ROOT / "docs/guides/pytorch.md").read_text()
    first, _, last = re.findall(r"```python\n(.*?)```", page, re.S)
    promised = re.findall(r"print\(.*  # (.*)", first + last)
    assert len(promised) == 2
    assert run("-c", first + last).stdout.splitlines() == promised


def test_the_pytorch_guides_recipes_follow_one_job(tmp_path):
    page = (ROOT / "docs/guides/pytorch.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"py`:\n\n```python\n(.*?)```", page, re.S)[1])
    every_day, new_feature, bad_day, lost_disk = re.findall(r"\ntorchrun (.*)  # (.*)", page)
    urls = [fresh_url("shm"), fresh_url("shm")]
    environment = os.environ | {"STEPWIRE_SERVERS": ",".join(urls), "GLOO_SOCKET_IFNAME": "lo"}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]

    def steps_after(arguments, promised):
        printed = run(*torchrun, *arguments.split(), cwd=tmp_path, env=environment).stdout
        assert printed == promised + "\n"
        with sw.connect(urls) as client:
            return [client.table(each["name"]).step for each in client.stats()[0]["tables"]]

    with sw.Server(urls[0]):
        with sw.Server(urls[1]):
            assert steps_after(*every_day) == [100, 100]
            assert steps_after(*new_feature) == [150] * 3
            assert steps_after(*bad_day) == [200] * 3
        with sw.Server(urls[1]):
            assert steps_after(*lost_disk) == [250] * 3


def test_the_guides_server_in_cpp_gives_the_digest_of_ours(tmp_path):
    page = (ROOT / "docs/guides/library.md").read_text()
    (tmp_path / "server.cpp").write_text(re.search(r"```cpp\n(.*?)```", page, re.S)[1])
    flags = shlex.split(run("-m", "stepwire", "config", "--cflags", "--libs").stdout)
    subprocess.run(["c++", "-std=c++17", "server.cpp", *flags], cwd=tmp_path, check=True)
    step = pack(Header(session=1, dim=4), [7], np.ones((1, 4)))
    url = fresh_url("shm")
    with (
        subprocess.Popen([tmp_path / "a.out", url], stdout=subprocess.PIPE, text=True) as server,
        dial(url) as connection,
        sw.connect("local://") as client,
    ):
        table = client.table("items", 4)
        for payload in (step, step, pack(Header(session=1, dim=4, kind=Kind.CLOSE))):
            connection.send(payload)
            assert int.from_bytes(connection.receive()) == client.exchange("items", payload)
        assert server.stdout.read().strip() == table.digest()


def test_movielens_learns_and_every_transport_gives_one_digest():
    digests = set()
    for transport in ("shm", "tcp"):
        ended = run(ROOT / "examples/movielens.py", "--transport", transport)
        assert "100,004 MovieLens ratings" in ended.stdout
        assert "100%" in ended.stderr
        assert float(re.search(r"test AUC +(\S+)", ended.stdout)[1]) >= 0.775
        assert re.search(r"steps/s +[\d,]+\n", ended.stdout)
        digests.add(re.search(r"digest +([0-9a-f]{32})", ended.stdout)[1])
    assert len(digests) == 1


def test_a_follower_scores_as_its_leader_would():
    printed = run(ROOT / "examples/fresh_scores.py", "--steps=300", "--rate=1000").stdout
    assert re.search(r"readable on the follower after [\d.]+ ms; p99 [\d.]+ ms", printed)
    assert float(re.search(r"AUC there (\S+); the leader's scores: True", printed)[1]) > 0.7


def test_the_group_lasso_zeroes_most_rows_for_little_auc(tmp_path):
    printed = run(ROOT / "examples/group_lasso.py", cwd=tmp_path).stdout
    shares, aucs = np.array(re.findall(r"zeroed +(\S+)% +test AUC (\S+)", printed), float).T
    assert shares[0] == 0
    assert (np.diff(shares) > 0).all()
    assert aucs[shares > 50].max() > aucs[0] - 0.01 > 0.76
    assert (tmp_path / "group_lasso.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("program", ["python_store.py", "cpp_store/serve.py"])
def test_a_server_with_its_own_storage(program):
    command = [sys.executable, ROOT / "examples" / program, fresh_url("shm"), fresh_url("tcp")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            shm, tcp = server.stdout.readline().split()[2:]
            with sw.connect(shm) as first, sw.connect(tcp) as second:
                train_momentum([first, second])
                if program.startswith("python"):
                    assert first.call("count", b"items") == b"50"
                else:
                    overfill(second.table("big", 1))
            server.send_signal(signal.SIGINT)
            assert server.wait() == 0
        finally:
            server.kill()


def train_momentum(clients):
    """One rank on each transport."""
    tables = [client.table("items", 3, optimizer=sw.SGD(0.1)) for client in clients]
    sessions = [table.session(rank, 2) for rank, table in enumerate(tables)]
    weights, velocity = np.zeros((2, 50, 3), np.float32)
    for step in range(10):
        batches = [batch(rank, step, 3, rows=0 if step == 4 else 40) for rank in range(2)]
        for session, (keys, grads) in zip(sessions, batches, strict=True):
            assert_same_bits(session.pull(keys), weights[keys])
            session.submit(keys, grads)
        for key, grad in merge_ranks(batches, 2).items():
            velocity[key] = np.float32(0.5) * velocity[key] + grad
            weights[key] -= np.float32(0.1) * velocity[key]
    for session, table in zip(sessions, tables, strict=True):
        session.close()
        assert_same_bits(table.pull(np.arange(100_000) % 50), np.tile(weights, (2000, 1)))


def overfill(table):
    with raises("apply_failed", "apply.. failed on table 'big': the table is full"):
        table.session().commit(np.arange(1_000_001), np.ones((1_000_001, 1)))
    assert table.session().commit([1], [[1.0]]) == 0
