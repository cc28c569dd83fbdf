"""Data directories and plug-in stores. A server makes of each what the release made of it."""

import shutil

import pytest

from tests.stored import jobs

STAGES = [f"{fixture}/{stage}" for fixture in jobs.REJOIN for stage in jobs.recorded(fixture)]
FRAMES_1 = [stage for stage in STAGES if "frames_1" in stage]


def recorded(stage):
    fixture, _, name = stage.partition("/")
    return jobs.recorded(fixture)[name]


@pytest.fixture
def copy(stage, tmp_path):
    return shutil.copytree(jobs.HERE / stage, tmp_path / "copy")


@pytest.mark.parametrize("stage", STAGES)
def test_the_tables_come_back_at_every_start(stage, copy):
    for _ in range(2):
        with jobs.serving(copy) as client:
            assert jobs.contents(client) == recorded(stage)["tables"]


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage not in FRAMES_1])
def test_the_sessions_come_back_at_every_start(stage, copy):
    for _ in range(2):
        with jobs.serving(copy) as client:
            assert jobs.sessions(client) == recorded(stage)["sessions"]


@pytest.mark.parametrize("stage", FRAMES_1)
def test_a_live_session_of_frames_version_1_is_replayed_and_then_failed(stage, copy):
    [live] = recorded(stage)["sessions"]
    failed = {name: f"{each.partition(',')[0]}, no session" for name, each in live.items()}
    for _ in range(2):
        with jobs.serving(copy) as client:
            assert jobs.sessions(client) == [failed]


@pytest.mark.parametrize("way", ["rejoined", "replaced"])
@pytest.mark.parametrize("stage", STAGES)
def test_training_goes_on_to_the_same_bits_and_survives_a_restart(stage, copy, way):
    go_on = jobs.REJOIN[stage.partition("/")[0]] if way == "rejoined" else jobs.replace_sessions
    wanted = recorded(stage)[way]
    with jobs.serving(copy) as client:
        assert str(go_on(client)) == wanted["answers"]
        assert jobs.contents(client) == wanted["tables"]
    with jobs.serving(copy) as client:
        assert jobs.contents(client) == wanted["tables"]


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage.startswith("log")])
def test_inspect_finds_no_damage(copy, stepwire):
    for shard in copy.iterdir():
        assert "every checksum matches" in stepwire("inspect", shard)
