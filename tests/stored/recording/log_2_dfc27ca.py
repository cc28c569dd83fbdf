"""Run with commit dfc27ca: `python -m tests.stored.recording.log_2_dfc27ca DIRECTORY`.

The script writes two data directories and a checkpoint. They have skipped steps, a repair, and a
step that one shard has compacted and the other lacks.
"""

import sys
from pathlib import Path

import stepwire as sw
from tests.client.repairs.pair import Pair, batches, tables, train
from tests.support.sites import until


def skip_and_train(client, between=lambda: None):
    with client.session(tables(client)) as session:
        session.commit(batches(0))
        session.commit(batches(1, "b"))
    between()
    train(client, 2)


def main(folder):
    with Pair(folder) as pair:
        skip_and_train(client := pair.connect(), lambda: pair.die_between_shards(9))
        client.save(folder / "saved")
        pair.die_between_shards(3)
        pair.restart(0, limits=sw.Limits(log_bytes=1))
        other = pair.connect().table("z", 1, partition="mod")
        until(lambda: other.delete([0] * 5000) or list(pair.folders[0].glob("state-*")))
        until(lambda: len(list(pair.folders[0].glob("log-*"))) == 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
