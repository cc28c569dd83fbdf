"""Run with commit d0a27aa: `python -m tests.stored.recording.checkpoint_d0a27aa DIRECTORY`."""

import json
import shutil
import tempfile
from pathlib import Path

import stepwire as sw
from tests.stored import jobs
from tests.stored.recording import common


def version_1(client):
    lasso = sw.GroupAdagrad(0.1, l21=0.1)
    client.table("fleeting", 2, optimizer=lasso, admission=sw.MinCount(2), evict_after=4)
    client.table("plain", 2, optimizer=sw.Adam(0.1), initializer=sw.Uniform(-1, 1, seed=3))
    client.dense("tower", [[1.0, 2.0], [3.0, 4.0]], optimizer=sw.SGD(0.1))


def version_2(client):
    ftrl = sw.Ftrl(0.1, l1=0.01, l2=0.1)
    client.table("fleeting", 2, optimizer=ftrl, admission=sw.MinCount(2), evict_after=4)
    client.table("plain", 2, optimizer=sw.AdamW(0.1), partition="mod")
    decaying = sw.Adagrad(0.1, weight_decay=0.1)
    client.table("sampled", 1, optimizer=decaying, admission=sw.Probability(0.5, seed=1))
    client.dense("tower", [[1.0, 2.0], [3.0, 4.0]], optimizer=sw.Adam(0.1, weight_decay=0.1))


def record(version, create, scratch):
    folder, values = common.target(f"checkpoint_{version}_d0a27aa"), {}
    for shard in "01":
        (scratch / shard).mkdir()
    with jobs.serving(scratch) as client:
        create(client)
        tables = jobs.find(client, *jobs.names(client))

        def advance(steps):
            with client.session(tables) as session:
                for _ in range(steps):
                    jobs.step(session, tables)
                if version == 2:  # Each table skips a step.
                    jobs.step(session, tables[:2])
                    jobs.step(session, tables[2:])

        advance(5)
        client.save(folder / "full")
        values["full"] = jobs.contents(client)
        advance(2)
        client.table("plain").delete([-2, -1])
        client.save(folder / "delta", base=folder / "full")
        client.checkpoint("shares")
        for shard in "01":
            shutil.copytree(scratch / shard / "checkpoints/shares", folder / f"share{shard}")
        values["delta"] = jobs.contents(client)
        jobs.train(client, tables, 6)
        values["trained"] = jobs.contents(client)
    for manifest in folder.glob("*/manifest.json"):
        assert json.loads(manifest.read_text())["version"] == version
    common.write_values(folder, values)


if __name__ == "__main__":
    for version, create in enumerate((version_1, version_2), 1):
        with tempfile.TemporaryDirectory() as scratch:
            record(version, create, Path(scratch))
