"""Run with commit d0a27aa: `python -m tests.stored.recording.torch_d0a27aa DIRECTORY`."""

import torch

import stepwire as sw
from tests.stored.recording import common
from tests.stored.torch_job import Job


def record(folder, dense_on_server):
    values = {}
    with sw.connect("local://") as client:
        job = Job(client, dense_on_server)
        checkpoints = job.checkpoints(folder / "run")
        for name in ("best", None):
            job.train(2)
            checkpoints.save(job.scheduler.state_dict(), name=name)
            values[name or "latest"] = job.state()
        client.save(folder / "tables")
        torch.save({k: each.state_dict() for k, each in job.pieces().items()}, folder / "state.pt")
        job.train(4)
        values["trained"] = job.state()
    return values


if __name__ == "__main__":
    folder = common.target("torch_d0a27aa")
    ways = {"dense_here": False, "dense_on_server": True}
    common.write_values(folder, {way: record(folder / way, ways[way]) for way in ways})
