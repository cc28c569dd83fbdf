"""Run with commit f2878c3: `python -m tests.stored.recording.checkpoint_1_f2878c3 DIRECTORY`."""

import shutil
import sys
import tempfile
from pathlib import Path

import stepwire as sw
from tests.stored.test_checkpoint_1 import STATES, advance, create, states

if __name__ == "__main__":
    folder = Path(sys.argv[1], "checkpoint_1_f2878c3")
    shares = [folder / "share0", folder / "share1"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        sw.Server("tcp://127.0.0.1:0", data_dir=Path(scratch, "0")) as first,
        sw.Server("tcp://127.0.0.1:0", data_dir=Path(scratch, "1")) as second,
        sw.connect([*first.urls, *second.urls]) as client,
    ):
        create(client)
        advance(client)
        advance(client)
        assert states(client) == STATES[0]
        client.checkpoint("shares")
        for shard, share in enumerate(shares):
            shutil.copytree(Path(scratch, str(shard), "checkpoints/shares"), share)
        advance(client)
        assert states(client) == STATES[1]
        client.save(folder / "delta", base=shares)
