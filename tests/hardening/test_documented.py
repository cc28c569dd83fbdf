"""docs/limits.md gives the figures that the code has."""

import dataclasses
import re
from pathlib import Path

import pytest

import stepwire as sw
from stepwire.store._manifest import PartEntry
from stepwire.store.formats._paddle_text import _LINE_CHARACTERS_MAX

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/limits.md").read_text()
UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
SUFFIXES = (".py", ".pyx", ".pxd", ".hpp")
PART_BYTES_FIELD = PartEntry.__annotations__["bytes"].__metadata__[0]

# What comes before each figure on the page, and the folder and name of its constant. Many are C
# constants, which only the source has.
FIGURES = {
    "| Connections to the [metrics](operating.md#who-may-read-them) | ": (
        "src/stepwire/server/_monitor.py _CONNECTIONS_MAX"
    ),
    "| Clients of a gRPC listener | ": "transports/grpc _CONNECTIONS_DEFAULT",
    "| A `shm://` ring | ": "transports/shm RING_BYTES_DEFAULT",
    "| An `rdma://` ring | ": "transports/rdma RING_BYTES_DEFAULT",
    "| A Geo rank's copies of rows | ": sw.Geo().max_rows,
    "| Ranks of a session | ": "wire WORLD_LIMIT",
    "| A row's `dim` | ": "wire DIM_LIMIT",
    "| Axes of a dense parameter | ": "src _AXES_MAX",
    "| Pieces of a dense parameter | ": "src _PIECES_MAX",
    "| Chunks of one rank's step, for one shard | ": "wire CHUNKS_LIMIT",
    "| `frame_bytes` can be raised to | ": 2**32 - 1,  # These three are tried in test_limits.py.
    "| `tables` can be raised to | ": 2**16,
    "| Keys in one call | ": 2**32 - 2,
    "| Characters in the name of a table, job or handler | ": "wire NAME_CHARACTERS_MAX",
    "| Bytes in a checkpoint's name | ": "wire _NAME_BYTES_MAX",
    "| Characters kept of the reason for an abort | ": "wire REASON_CHARACTERS_MAX",
    "| Batches in one step, by `Async(merge=)` or `Geo(every=)` | ": "src MERGED_MAX",
    "| Steps by which a session's open brings a shard level | ": "coordinator LEVEL_STEPS_MAX",
    "| Bytes in a message of the hello | ": "transports _BODY_BYTES_MAX",
    "| Rows of a table on one shard | ": "csrc kItemsMax",
    "| Steps of `evict_after` | ": "src _EVICT_AFTER_MAX",
    "| Opens that wait for a session to end, or for a load | ": "src _WAITING_OPENS_MAX",
    "| Ranks of a [Spark](spark.md) run | ": "src/stepwire/spark _WORLD_MAX",
    "| A safetensors header, as that format says | ": "src _HEADER_BYTES_MAX",
    "| The index of a TensorFlow checkpoint | ": "src _INDEX_BYTES_MAX",
    "| Characters in a line of Paddle's text, with its end | ": _LINE_CHARACTERS_MAX - 1,
    "| A part of a checkpoint | ": PART_BYTES_FIELD.le,
    "| Ended sessions of each table | ": "coordinator RETIRED_MAX",
    "| Holders that each table has fenced | ": "coordinator FENCED_MAX",
    "| Clients that opened a session on each table, beside one for each rank | ": (
        "coordinator CLIENTS_BESIDE_RANKS"
    ),
    "| Loads and checkpoints that took effect | ": "src _REMEMBERED_MAX",
    "| Calls of handlers | ": "src _REMEMBERED_CALLS_MAX",
    "| Bytes of those calls' results | ": "src _REMEMBERED_BYTES_MAX",
    "\nThe last ": "src _SPARE_DESCRIPTORS",
    "a warning every ": "src _SECONDS_BETWEEN_WARNINGS",
    "its rings, and up to ": "csrc/base/byte_queue.hpp kIdleBytesMax",
    "| Reuse | ": "csrc/base/buffer_pool.hpp kIdleBytesMax",
    "a message of ": "transports/grpc MESSAGE_BYTES_MAX",
    "socket pair's buffers, for ": "transports/grpc LINGER_SECONDS",
    "| For |\n|---|---|\n| ": "src/stepwire/client COURTESY_SECONDS",
    "or its open |\n| ": "src/stepwire/client _DIAL_SECONDS_MIN",
    "time to arrive; ": "transports/rdma _LINGER_SECONDS",
}


def stated(before):
    (found,) = re.findall(rf"{re.escape(before)}(\d[\d,.]*) ?([KMG]iB|)", PAGE)
    return float(found[0].replace(",", "")) * UNITS[found[1]]


def sources(where):
    paths = [ROOT / where, *(ROOT / where).rglob("*")]
    return "\n".join(path.read_text() for path in paths if path.suffix in SUFFIXES)


def constant(where, name):
    (text,) = set(re.findall(rf"\b{name} = ([^#;\n]*[^#;\s])", sources(where)))
    text = re.sub(r"size_t\{(\d+)\}", r"\1", text)
    return eval(text, {"__builtins__": {}, "INT32_MAX": 2**31 - 1})


def section(title):
    return PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_the_servers_limits_and_their_defaults():
    names = re.findall(r"^\| `(\w+)` \|", section("A server's limits"), re.MULTILINE)
    assert {name: stated(f"\n| `{name}` | ") for name in names} == dataclasses.asdict(sw.Limits())


@pytest.mark.parametrize("before", FIGURES)
def test_a_figure(before):
    source = FIGURES[before]
    assert stated(before) == (constant(*source.split()) if isinstance(source, str) else source)


def test_no_row_goes_unchecked():
    tables = "".join(map(section, ["Set elsewhere", "Fixed", "What a server remembers"]))
    assert set(re.findall(r"^(\| [^|]+ \| )\d", tables, re.MULTILINE)) <= FIGURES.keys()


def test_each_limit_that_a_message_names_is_on_the_page():
    code = "\n".join(map(sources, ["src", "coordinator", "transports"]))
    named = set(re.findall(r"(?:server's|its) limit (\w+)(?: is |\"|\))", code))
    assert {"frame_bytes", "connections"} <= named <= dataclasses.asdict(sw.Limits()).keys()
