"""The data directories of release 0.1.0."""

import shutil
from pathlib import Path

from tests.support.sites import raises

HERE = Path(__file__).parent
FIXTURE = {
    "items": (754, "a9786f3f19dae88cb5a0c3f6671ee8a7"),
    "loaded": (1, "2ec5be5c7409ced66fe99297161783d5"),
    "counts": (2, "0111309afc838a6e035b9d908bbb2375"),
}


def test_a_directory_of_format_1_opens(running, data):
    shutil.copytree(HERE / "log_1_e34e811", data)
    with running() as client:
        found = {name: client.table(name) for name in ("items", "loaded", "counts")}
        assert {name: (t.step, t.digest()) for name, t in found.items()} == FIXTURE
        assert found["items"].session(1, 2, job="fixture").step == FIXTURE["items"][0]


def test_a_released_log_whose_step_overflowed_is_replayed_as_it_was(running, data):
    """The first step took an accumulator of key 7 to infinity."""
    shutil.copytree(HERE / "log_1_f2878c3_overflowed", data)
    with running() as client:
        table = client.table("items")
        assert (table.step, table.digest()) == (2, "d3b1796c73b8647803ba0b0e416043a6")
        with raises("not_finite", "key 7.*assign or delete it"), table.session() as session:
            session.commit([7], [[1.0, 1.0]])
        table.assign([7], table.pull([7]))
        with table.session() as session:
            assert session.commit([7], [[1.0, 1.0]]) == 2


def test_a_live_session_in_a_log_of_format_1_is_replayed_and_then_failed(running, data):
    shutil.copytree(HERE / "log_1_e34e811", data)
    with running() as client:
        [items] = [each for each in client.stats()[0]["tables"] if each["name"] == "items"]
        assert (items["clock"], items["session"]) == (FIXTURE["items"][0], None)
