"""A version of the frames never changes, so each side must go on talking to the recorded other."""

from pathlib import Path

import pytest

from tests.pins.conversation import answering_client, dial, play, read_recording, serve

FRAMES = read_recording(Path(__file__).with_name("frames.txt"))


def test_the_server_answers_the_recorded_client():
    with serve() as server, dial(server) as connection:
        play(FRAMES, "client", connection)


def test_the_client_speaks_to_the_recorded_server():
    with answering_client() as connection:
        play(FRAMES, "server", connection)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"generation"', b'"generatiom"'),  # A field's name.
        (bytes.fromhex("8000000000001000"), bytes.fromhex("8100000000001000")),  # The welcome.
        (b'"generation":2', b'"generation":7'),  # A number that is no identity.
        (b'"series":', b'"series":1'),  # An identity that is not the one given before.
        (bytes.fromhex("000030c1"), bytes.fromhex("010030c1")),  # One bit of a row.
    ],
)
def test_any_other_difference_is_noticed(old, new):
    altered = [frame._replace(body=frame.body.replace(old, new)) for frame in FRAMES]
    with (
        serve() as server,
        dial(server) as connection,
        pytest.raises(AssertionError, match="and should be"),
    ):
        play(altered, "client", connection)
