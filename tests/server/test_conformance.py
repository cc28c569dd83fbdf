"""The recorded scenarios, through `client.exchange` on every transport, with a recording store."""

import struct

import pytest

import stepwire as sw
from stepwire.testing._settings import PATIENCE, urls_under_test
from stepwire.testing._sites import fresh_url
from tests.coordinator.test_conformance import SCENARIOS

# local:// is shared memory, and has no way to be given a store.
URLS = [url for url in urls_under_test() if not url.startswith("local://")]


class RecordingStore:
    def __init__(self):
        self.exchange = {}

    def open(self, name, dim, settings):
        return 0

    def pull(self, name, keys, initial):
        raise AssertionError("no scenario pulls")

    def apply(self, name, keys, grads, step, lr):
        if len(keys):  # The recordings leave out empty steps.
            assert "keys" not in self.exchange
            self.exchange.update(keys=keys.tobytes().hex(), grads=grads.tobytes().hex())
            if self.exchange.get("fail_apply"):
                raise OSError("the store is down")

    def close(self, name):
        pass


def dims_of(scenario):
    """A served table has one dim: here, that of the payloads which get as far as its session."""
    dims = {exchange["table"]: 1 for exchange in scenario["exchanges"]}
    for exchange in scenario["exchanges"]:
        if exchange.get("error", "apply_failed") == "apply_failed":
            (dims[exchange["table"]],) = struct.unpack_from(
                "<I", bytes.fromhex(exchange["payload"]), 24
            )
    return dims


@pytest.mark.parametrize("url", URLS, ids=lambda url: url.partition(":")[0])
def test_every_scenario(url):
    store = RecordingStore()
    with (
        sw.Server(fresh_url(url), store=store, insecure=True) as server,
        sw.connect(server.urls, PATIENCE) as client,
    ):
        for scenario in SCENARIOS:
            for table, dim in dims_of(scenario).items():
                client.table(f"{scenario['name']}/{table}", dim)
            for want in scenario["exchanges"]:
                got = {
                    name: want[name] for name in ("table", "payload", "fail_apply") if name in want
                }
                store.exchange = got
                try:
                    table = f"{scenario['name']}/{want['table']}"
                    got["committed"] = client.exchange(table, bytes.fromhex(want["payload"]))
                except sw.StepwireError as refusal:
                    got["error"] = refusal.code
                assert got == want, scenario["name"]
