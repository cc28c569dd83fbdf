"""A version of the frames never changes, so each side must go on talking to the recorded other."""

from pathlib import Path

import pytest

from tests.pins.conversation import answering_client, dial, play, read_recording, serve

FRAMES, FRAMES_2 = (read_recording(Path(__file__).with_name(f"frames_{n}.txt")) for n in (1, 2))


@pytest.mark.parametrize("frames", [FRAMES, FRAMES_2], ids=["version 1", "version 2"])
def test_the_server_answers_the_recorded_client(frames):
    with serve() as server, dial(server) as connection:
        play(frames, "client", connection)


def test_the_client_speaks_to_the_recorded_server():
    with answering_client() as connection:
        play(FRAMES_2, "server", connection)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"chunk_bytes"', b'"chunk_limit"'),  # A field's name.
        (b'"clock":2', b'"clock":3'),  # A number that is no identity.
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
