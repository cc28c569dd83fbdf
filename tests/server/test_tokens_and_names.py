"""Secrets that were made from files, and host names that lead to loopback."""

import http.client

import pytest

import stepwire as sw
from tests.support.preloading import FAULTY_NETWORK, captured_log, preloading
from tests.support.sites import fresh_url, raises

SPELLINGS = ["secret", "secret\n", "secret\r\n"]


@pytest.mark.parametrize("ours", SPELLINGS, ids=repr)
def test_a_line_end_is_no_part_of_a_token(monkeypatch, ours):
    monkeypatch.setenv("STEPWIRE_TOKEN", ours)
    with sw.Server(fresh_url("shm")) as server:
        for theirs in SPELLINGS:
            with sw.connect(server.urls, token=theirs) as client:
                assert client.stats()
        for wrong in ("secre", "secret ", "\nsecret", "secret\nmore"):
            with raises("unauthorized"):
                sw.connect(server.urls, token=wrong)


def test_a_line_end_alone_is_no_token(monkeypatch):
    monkeypatch.setenv("STEPWIRE_TOKEN", "\n")
    with pytest.raises(ValueError, match="must not be empty"):
        sw.Server("tcp://127.0.0.1:0")


@pytest.mark.parametrize("ours", SPELLINGS, ids=repr)
def test_a_line_end_is_no_part_of_the_metrics_token(monkeypatch, ours):
    monkeypatch.setenv("STEPWIRE_METRICS_TOKEN", ours)
    with sw.Server(fresh_url("shm"), metrics="127.0.0.1:0") as server:
        for given, status in (("secret", 200), ("secre", 401), ("", 401)):
            web = http.client.HTTPConnection(server.metrics_url.split("/")[2])
            web.request("GET", "/metrics", headers={"Authorization": f"Bearer {given}"})
            assert web.getresponse().status == status
            web.close()
    for same in SPELLINGS:
        with pytest.raises(ValueError, match="must differ"):
            sw.Server(fresh_url("shm"), token=same, metrics="127.0.0.1:0")


@pytest.mark.parametrize("token", ["\n", "two\nlines"], ids=repr)
def test_a_metrics_token_that_no_header_can_carry_is_refused(monkeypatch, token):
    monkeypatch.setenv("STEPWIRE_METRICS_TOKEN", token)
    with pytest.raises(ValueError, match="must be one line"):
        sw.Server(fresh_url("shm"), metrics="127.0.0.1:0")


@pytest.mark.parametrize(
    ("url", "metrics", "named"),
    [
        ("tcp://ps0:0", None, "tcp://ps0:0"),
        ("grpc://ps0:0", None, "grpc://ps0:0"),
        ("tcp://127.0.0.1:0", "ps0:0", "http://ps0:0"),
        ("tcp://localhost:0", "127.0.0.1:0", None),
        ("shm://ps0", None, None),
    ],
)
@preloading(FAULTY_NETWORK)
def test_a_name_that_leads_to_loopback_is_warned_of(url, metrics, named):
    log = captured_log()
    with sw.Server(fresh_url(url), metrics=metrics):
        pass
    says = f"ps0 is 127.0.1.1 here, a loopback address, so no other machine can reach {named};"
    assert [says in line for line in log.getvalue().splitlines()] == [True] * bool(named)
