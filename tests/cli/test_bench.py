"""`stepwire bench`. Its figures are not judged here."""

import dataclasses
import signal

import pytest

import stepwire as sw
from stepwire.cli import main
from stepwire.cli._workloads import WORKLOADS
from tests.support.sites import fresh_url


@pytest.fixture(autouse=True)
def same_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def test_it_reports_each_workload_and_leaves_no_table(capsys):
    with sw.Server(fresh_url("shm")) as one, sw.Server(fresh_url("tcp")) as two:
        urls = one.urls + two.urls
        assert main(["bench", *urls, "--workload=tiny", "--workload=dlrm", "--max-rows=999"]) == 0
        with sw.connect(urls) as client:
            assert [(each["tables"], each["bytes"]) for each in client.stats()] == [([], 0)] * 2
    heading, *lines = capsys.readouterr().out.splitlines()
    assert "p99" in heading
    assert [line.split()[0] for line in lines] == ["tiny", "dlrm"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["local://"], "stepwire serve"),
        ([fresh_url("shm"), "--timeout=0.1"], "cannot reach"),
        ([fresh_url("shm"), "--max-rows=0"], "at least 1"),
    ],
    ids=["local", "nobody there", "no rows"],
)
def test_mistakes_get_one_line(capsys, arguments, words):
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_table_that_missed_its_steps_fails_the_check():
    workload = dataclasses.replace(WORKLOADS["tiny"], universe=100)
    with pytest.raises(ValueError, match="tiny ended with rows off by"):
        workload.check(workload.initial_table())
