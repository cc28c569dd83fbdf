"""Two shards and two ranks, each a host of its own."""

import secrets
import select
import sys
import time

import pytest

import stepwire as sw
from tests.hosts import rank as trainer
from tests.hosts.network import hosts
from tests.support.sites import until

STRETCH = 20


def undisturbed_digest(steps):
    with sw.connect("local://") as client:
        table = trainer.open_table(client)
        sessions = [table.session(rank, 2) for rank in range(2)]
        for _ in range(steps):
            pending = [trainer.submit(session, rank) for rank, session in enumerate(sessions)]
        pending[0].wait()
        return table.digest()


@pytest.mark.timeout(240)
def test_links_are_cut_and_the_digest_is_that_of_an_undisturbed_run():
    with hosts(4) as (*shards, first, second):
        token, serve = secrets.token_hex(), [sys.executable, "-m", "stepwire", "serve", "--listen"]
        servers = [
            host.start(*serve, f"tcp://{host.address}:7070", STEPWIRE_TOKEN=token)
            for host in shards
        ]
        urls = ",".join(server.stdout.readline().split()[-1] for server in servers)

        def start(host, rank, token):
            command = [sys.executable, trainer.__file__, str(rank)]
            return host.start(*command, STEPWIRE_SERVERS=urls, STEPWIRE_TOKEN=token)

        def go_on():
            for rank in ranks:
                print(STRETCH, file=rank.stdin, flush=True)

        def steps_done():
            return [int(rank.stdout.readline()) for rank in ranks]

        ranks = [start(first, 0, token), start(second, 1, token)]
        assert start(first, 0, "wrong").communicate()[0] == "unauthorized\n"
        go_on()
        assert steps_done() == [STRETCH] * 2
        # TCP outlasts the first cut by itself. The second ends the connection, which the client
        # has to mend.
        cuts = [(shards[1], first, "drop"), (shards[0], second, "reject with tcp reset")]
        for stretches, (shard, host, verdict) in enumerate(cuts, 2):
            with shard.cut_off_from(host, verdict) as packets_met:
                go_on()
                until(packets_met)
                time.sleep(2.5)
                assert not select.select([rank.stdout for rank in ranks], [], [], 0)[0]
            assert steps_done() == [stretches * STRETCH] * 2
        digests = [rank.communicate()[0].strip() for rank in ranks]
    assert digests == [undisturbed_digest(3 * STRETCH)] * 2
