"""What the tests do with a fixture. The recording scripts did the same with the release.

Everything here uses the public API, and must go on giving the same batches.
"""

import contextlib
import hashlib
import json
from pathlib import Path

import numpy as np

import stepwire as sw
from stepwire.wire import Header, Kind, pack
from tests.support.stores import DurableStore

HERE = Path(__file__).parent
KEYS = np.arange(-2, 18)
"""Every key that a batch can have."""
PATIENCE = 60


def recorded(fixture):
    return json.loads((HERE / f"{fixture}.json").read_text())


def batch(table, number):
    """Each overlaps the one before and repeats a key. A dense parameter's has no keys."""
    if isinstance(table, sw.Dense):
        return np.full(table.shape, 0.25 * number - 1, np.float32)
    keys = KEYS[(np.array([0, 1, 2, 3, 4, 2]) + 2 * number) % len(KEYS)]
    grads = (np.arange(len(keys) * table.dim) + number) % 7 - 2.5
    return keys, grads.reshape(len(keys), table.dim).astype(np.float32)


def step(session, tables):
    session.commit({table.name: batch(table, session.step) for table in tables})
    session.flush()


def train(client, tables, steps=1, **options):
    """Returns the step at which the session began."""
    with client.session(tables, **options) as session:
        first = session.step
        for _ in range(steps):
            step(session, tables)
    return first


def names(client):
    return [table["name"] for table in client.stats()[0]["tables"]]


def find(client, *wanted):
    return [client.dense(name) if name == "tower" else client.table(name) for name in wanted]


def contents(client):
    """Each table's clock, its digest, and a hash of the rows that a pull gives."""

    def described(table):
        rows = hashlib.sha256(table.pull(KEYS, missing="zeros").tobytes()).hexdigest()[:16]
        try:
            digest = table.digest()
        except sw.StepwireError as refusal:  # A plug-in store has none.
            digest = refusal.code
        return f"step {table.step}, {len(table)} rows, digest {digest}, pulled {rows}"

    return {name: described(client.table(name)) for name in names(client)}


def rows_of(table):
    """Every row's bytes in hex, by key."""
    pairs = (pair for keys, rows in table.batches() for pair in zip(keys, rows, strict=True))
    return {str(key): row.tobytes().hex() for key, row in pairs}


def sessions(client):
    """Each table's clock and live session, on each shard."""

    def described(table):
        fields = "mode", "world", "job", "unopened", "disconnected"
        session = table["session"] and [f"{each} {table['session'][each]}" for each in fields]
        return ", ".join([f"clock {table['clock']}", *(session or ["no session"])])

    return [{each["name"]: described(each) for each in shard["tables"]} for shard in client.stats()]


def raw(client, session, kind=Kind.SUBMIT, **fields):
    """One exchange with the table "raw". Returns the answer, or the code of the refusal."""
    rows = batch(client.table("raw"), session) if kind == Kind.SUBMIT else ()
    try:
        header = Header(session=session, dim=2, kind=kind, **fields)
        return client.exchange("raw", pack(header, *rows))
    except sw.StepwireError as refusal:
        return refusal.code


class FileStore(DurableStore):
    """A plug-in store in a folder: `rows.json`, and each table's state as the server gave it."""

    def __init__(self, folder):
        super().__init__()
        for name, table in json.loads((folder / "rows.json").read_text()).items():
            self.clocks[name] = table["clock"]
            self.rows[name] = {int(key): np.float32(row) for key, row in table["rows"].items()}
            self.states[name] = (folder / f"{name}.state").read_bytes()


def write_store(store, folder):
    folder.mkdir(parents=True, exist_ok=True)
    tables = {}
    for name, state in store.states.items():
        (folder / f"{name}.state").write_bytes(state)
        rows = {key: row.tolist() for key, row in store.rows[name].items()}
        tables[name] = {"clock": store.clocks[name], "rows": rows}
    (folder / "rows.json").write_text(json.dumps(tables) + "\n")


@contextlib.contextmanager
def serving(folder):
    """A client of one server for each directory in `folder`, which the servers change."""
    with contextlib.ExitStack() as stack:
        urls = []
        for shard in sorted(folder.iterdir()):
            options = {"data_dir": shard}
            if (shard / "rows.json").exists():
                options = {"store": FileStore(shard)}
                stack.callback(write_store, options["store"], shard)
            urls += stack.enter_context(sw.Server("tcp://127.0.0.1:0", threads=1, **options)).urls
        yield stack.enter_context(sw.connect(urls, PATIENCE))


def replace_sessions(client):
    """Another job trains each table. Returns the steps at which it began."""
    return [train(client, find(client, name), 2, job="next") for name in names(client)]


def rejoin_one_shard(client):
    """Rank 1 has closed, so rank 0's steps end only if the server remembers that."""
    model = find(client, "left", "right", "tower")
    found = [train(client, model, 2, world=2, job="sync")]
    for rank in (0, 1):
        found.append(train(client, find(client, "async"), rank=rank, world=2, mode=sw.Async()))
    found.append(train(client, find(client, "geo"), 2, mode=sw.Geo(every=1)))
    found += [train(client, find(client, name), 3) for name in ("edited", "failed", "loaded")]
    found += [raw(client, session, Kind.QUERY) for session in (11, 12, 13, 21, 22, 23)]
    return [*found, raw(client, 11), raw(client, 99)]


def rejoin_two_shards(client):
    """The first open settles the frozen tables, and undoes the step that only shard 0 has."""
    return [train(client, find(client, "left", "right"), 2, job="sync")]


def rejoin_store(client):
    """A store cannot undo, so the rank starts at the step that some table lacks."""
    model = find(client, "left", "right")
    found = [train(client, model, 2, world=2, job="sync", step=min(each.step for each in model))]
    for rank in (0, 1):
        found.append(train(client, find(client, "async"), rank=rank, world=2, mode=sw.Async()))
    return found


def reopen_frames_1(client):
    """The terms are those of the sessions of frames version 1, which today's ranks cannot join."""
    return [
        train(client, find(client, "sync"), 2, job="old"),
        train(client, find(client, "async"), 2, mode=sw.Async(), job="old"),
    ]


REJOIN = {
    "log_2_d0a27aa_one_shard": rejoin_one_shard,
    "log_2_d0a27aa_two_shards": rejoin_two_shards,
    "log_2_d0a27aa_frames_1": reopen_frames_1,
    "store_1_d0a27aa": rejoin_store,
    "store_1_d0a27aa_frames_1": reopen_frames_1,
}
