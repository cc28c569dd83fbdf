"""Two shards that are a step apart, and a checkpoint with skipped steps."""

import shutil
from pathlib import Path

from tests.client.repairs.pair import Pair, clocks, state, train, undisturbed
from tests.stored.recording.log_2_dfc27ca import skip_and_train

FIXTURE = Path(__file__).parent / "log_2_dfc27ca"


def test_directories_of_format_2_open_and_can_undo(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    with Pair(tmp_path) as pair:
        client = pair.connect()
        assert clocks(client) == [[4, 4, 0], [3, 3, 0]]
        train(client, 7)
        assert state(client) == undisturbed(lambda calm: (skip_and_train(calm), train(calm, 7)))


def test_a_checkpoint_of_version_2_has_the_skipped_steps(client):
    client.load(FIXTURE / "saved")
    train(client, 7)
    assert state(client) == undisturbed(lambda calm: (skip_and_train(calm), train(calm, 7)))
