"""The servers of examples/own_server, between rxe0 and rxe1. The host has built the one in C++."""

import os

import pytest

from tests.examples.own_server import IN_PYTHON, digest_on_our_server, digests_of_a_job, serving
from tests.transports.rdma.guest.fabric import LISTEN, bytes_from_rxe1, from_rxe1


@pytest.mark.parametrize("language", ["c++", "python"])
def test_ranks_train_to_our_servers_digest(fabric, monkeypatch, language):
    digest = digest_on_our_server(fabric.url)
    monkeypatch.setenv("STEPWIRE_TOKEN", "secret")
    command = IN_PYTHON if language == "python" else [os.environ["OWN_SERVER"]]
    with serving(command, LISTEN) as (_, url):
        before = bytes_from_rxe1()
        assert digests_of_a_job(from_rxe1(url)) == {digest}
        assert bytes_from_rxe1() - before > 2 * 18 * 256 * 16 * 4
