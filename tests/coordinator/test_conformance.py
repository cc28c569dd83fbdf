"""The scenarios recorded from RecStore's own coordinator, bit for bit."""

import json
from pathlib import Path

import pytest

import stepwire as sw
from stepwire.coordinator import Coordinator

LINES = Path(__file__).with_name("v1.jsonl").read_text().splitlines()
SCENARIOS = [json.loads(line) for line in LINES]


def test_no_scenario_is_missing():
    assert len({scenario["name"] for scenario in SCENARIOS}) == len(SCENARIOS) == 116


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario["name"])
def test_scenario(scenario):
    def apply(table, keys, grads, header):
        assert "keys" not in got
        got.update(table=table, keys=keys.tobytes().hex(), grads=grads.tobytes().hex())
        if given.get("fail_apply"):
            raise OSError("the store is down")

    coordinator = Coordinator(apply)
    for want in scenario["exchanges"]:
        given = {name: want[name] for name in ("table", "payload", "fail_apply") if name in want}
        got = dict(given)
        try:
            got["committed"] = coordinator.exchange(given["table"], bytes.fromhex(given["payload"]))
        except sw.StepwireError as refusal:
            got["error"] = refusal.code
        assert got == want
