"""Run with commit d0a27aa: `python -m tests.stored.recording.store_1_d0a27aa DIRECTORY`."""

import contextlib

import stepwire as sw
from tests.stored import jobs
from tests.stored.recording import common
from tests.support.stores import DurableStore


@contextlib.contextmanager
def serving(folder):
    """The store is written while its server runs, as a kill would leave it."""
    store = DurableStore()
    with contextlib.ExitStack() as stack:
        [url] = stack.enter_context(sw.Server("tcp://127.0.0.1:0", store=store)).urls
        yield stack, url, stack.enter_context(sw.connect(url, jobs.PATIENCE)), store
        jobs.write_store(store, folder / "0")


def sessions():
    folder, acknowledged = common.target("store_1_d0a27aa"), {}
    for stage in ("idle", "between_two_tables", "before_an_async_step"):
        with serving(folder / stage) as (stack, url, client, store):
            for name, dim in (("left", 2), ("right", 3), ("async", 2)):
                client.table(name, dim, optimizer=sw.SGD(0.125))
            common.leave_sync_and_async_live(stack, url, ["left", "right"])
            if stage == "idle":
                acknowledged[stage] = jobs.contents(client)
                continue
            names, terms = ["left", "right"], {"job": "sync"}
            if stage == "before_an_async_step":
                names, terms = ["async"], {"mode": sw.Async()}
            tables = jobs.find(client, *names)
            session = client.session(tables, world=2, timeout=0.5, **terms)
            store.die_in_the_next_step(applied=stage == "between_two_tables")
            with contextlib.suppress(sw.StepTimeout):
                jobs.step(session, tables)
            assert store.dead
    common.record_servers(folder, acknowledged)


def frames_1():
    folder = common.target("store_1_d0a27aa_frames_1")
    with serving(folder / "idle") as (_, url, client, _):
        common.frames_1_history(url, client, sw.SGD(0.125))
        acknowledged = {"idle": jobs.contents(client)}
    common.record_servers(folder, acknowledged)


if __name__ == "__main__":
    sessions()
    frames_1()
