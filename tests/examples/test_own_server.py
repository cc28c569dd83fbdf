"""examples/own_server: a server in C++ and its twin in Python give what `stepwire serve` gives."""

import subprocess
import sys
from pathlib import Path

import pytest

from examples.own_server import train as job
from stepwire.transports import dial
from stepwire.wire import Header, pack
from tests.examples.own_server import (
    FOLDER,
    IN_PYTHON,
    STEPS,
    digest_on_our_server,
    digests_of_a_job,
    serving,
)
from tests.library.building import build, cmake, config
from tests.support.sites import PATIENCE, Site, fresh_url, in_thread


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    plain, with_cmake = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("cmake")
    cmake("-S", FOLDER, "-B", with_cmake, f"-Dstepwire_DIR={config('--cmakedir').strip()}")
    cmake("--build", with_cmake)
    return {
        "flags": [build(FOLDER / "server.cpp", plain)],
        "cmake": [with_cmake / "server"],
        "python": IN_PYTHON,
    }


@pytest.fixture(scope="module")
def digest():
    with Site("shm") as site:
        return digest_on_our_server(site.url)


@pytest.mark.parametrize("scheme", ["shm", "tcp"])
@pytest.mark.parametrize("kind", ["flags", "cmake", "python"])
def test_ranks_train_to_our_servers_digest(commands, digest, kind, scheme):
    with serving(commands[kind], fresh_url(scheme)) as (server, url):
        command = [sys.executable, FOLDER / "train.py", url, f"--steps={STEPS}"]
        ranks = [
            subprocess.Popen([*command, rank, "2"], stdout=subprocess.PIPE, text=True)
            for rank in "01"
        ]
        assert [rank.communicate(timeout=PATIENCE)[0] for rank in ranks] == [
            f"digest {digest}\n"
        ] * 2
        maps = Path(f"/proc/{server.pid}/maps").read_text().splitlines()
        mapped = {Path(line.split()[-1]).name for line in maps}
        assert "libstepwire.so" in mapped
        assert any("python" in name for name in mapped) == (kind == "python")


def test_the_twin_serves_on_a_plugin(digest):
    with serving(IN_PYTHON, "grpc://127.0.0.1:0") as (_, url):
        assert digests_of_a_job(url) == {digest}


@pytest.mark.parametrize("kind", ["flags", "python"])
def test_bad_requests_and_a_rank_that_goes_cost_only_their_own_job(commands, digest, kind):
    def submit(rank, dim=job.DIM):
        return pack(Header(session=9, rank=rank, world=3, dim=dim))

    with serving(commands[kind], fresh_url("shm")) as (_, url):
        with dial(url) as first, dial(url) as second:
            for operation, body in [
                (7, b""),
                (job.PULL, b"odd"),
                (job.COMMIT, b""),
                (job.COMMIT, submit(0, 3)),
            ]:
                with pytest.raises(SystemExit, match="refused"):
                    job.ask(first, operation, body)
            parked = in_thread(job.ask, first, job.COMMIT, submit(0))
            second.send([job.NUMBER.pack(job.COMMIT), submit(1)])
            second.close()
            with pytest.raises(SystemExit, match="session has failed"):
                parked.result(PATIENCE)
        assert digests_of_a_job(url) == {digest}
