"""The JSON bodies of the operations that are off the data path."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import msgspec
import xxhash
from msgspec import UNSET, Meta, Struct, UnsetType

from stepwire.wire._codec import WORLD_MAX
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

if TYPE_CHECKING:
    from typing_extensions import Buffer

NAME_CHARACTERS_MAX = 255
REASON_CHARACTERS_MAX = 2000
FRAME_BYTES_MIN = 64 << 10
LOAD_NOTE = "load "  # The note that a load leaves has this text, and then the load's id.

Name = Annotated[str, Meta(min_length=1, max_length=NAME_CHARACTERS_MAX)]
Id = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Rank = Annotated[int, Meta(ge=0, lt=WORLD_MAX)]
# A clock or an epoch. The bound is far above what a load can set, and far below an overflow.
Serial = Annotated[int, Meta(ge=0, le=3 << 61)]
Rows = Annotated[int, Meta(ge=0, le=2**40)]  # One shard has so few that the sum fits len().


class Welcome(Struct):
    """What a server says at the end of the hello. The library reads and writes it."""

    server: str  # The server's id is 32 hex digits.
    chunk_bytes: int
    frame_bytes: int


class Lineage(Struct, frozen=True):
    """Where a table's rows come from. Shards that differ in this are not one table."""

    model: Count  # The id is drawn when a table is created, and saves and loads carry it.
    load: Count = 0  # The id of the load that last replaced the table.
    alters: Count = 0  # The table has been altered so many times since.

    @property
    def mark(self) -> int:
        """A pull gives the sum of its tables' marks."""
        return hash_of(self.model, self.load, self.alters)


class TableRequest(Struct):
    """Finds a table and, when `settings` are given, creates it if it is not there."""

    name: Name
    shard: Count = 0
    shards: Id = 1
    group: Annotated[str, Meta(max_length=64)] = ""
    settings: dict[str, Any] | None = None
    model: Count = 0  # With 0, the server draws the id of a table that it creates.


class TableReply(Struct):
    table: Id
    settings: dict[str, Any]
    lineage: Lineage
    is_untouched: bool  # The shard is as its creation left it.


class Terms(Struct, frozen=True):
    """What the ranks of one session agree on."""

    world: Annotated[int, Meta(ge=1, le=WORLD_MAX)]
    reduce: Literal["mean", "sum"] = "mean"
    mode: Name = "sync"
    job: Name | None = None
    staleness: Count | None = None
    rank_timeout: Annotated[float, Meta(gt=0)] | None = None
    # Logs have a hash of the terms as JSON, so float32 leaves the field out.
    wire: Literal["bfloat16"] | UnsetType = UNSET

    @property
    def is_narrow(self) -> bool:
        return self.wire == "bfloat16"

    @property
    def divisor(self) -> int:
        return self.world if self.reduce == "mean" and self.mode == "sync" else 1

    def __str__(self) -> str:
        text = f"world={self.world}, reduce={self.reduce!r}, job={self.job!r}"
        if self.mode != "sync":
            text += f", mode {self.mode}"
        if self.staleness is not None:
            text += f", staleness={self.staleness}"
        if self.is_narrow:
            text += f", wire={self.wire!r}"
        return text if self.rank_timeout is None else f"{text}, rank_timeout={self.rank_timeout:g}"


class Open(Struct):
    terms: Terms
    rank: Rank
    client: Id
    step: Count | None = None
    restart: Id | None = None  # If this ticket still holds the seat, the seat counts from 0 again.
    others: list[Id] = []  # The session's tables after the frame's, in order of name.
    # A session of an earlier generation is over on another shard, so it ends.
    generation: Serial = 0


class Opened(Struct):
    session: Id
    steps: Serial  # The seat's steps, in the asynchronous modes.
    series: int  # The ticket of the open that those steps count from.
    generation: Serial
    lineages: list[Lineage] = []  # The server gives one for each table.


class Freeze(Struct):
    tables: list[Name]
    epoch: Serial  # With 0, nothing is frozen and the tables are only reported.
    # A rank gives its session and number, and must then hold its seat.
    session: Count = 0
    rank: Rank = 0


class Hashes(Struct, frozen=True):
    """coordinator/core/repair_state.hpp describes the fields."""

    history: Count
    stamp: Count


class Report(Struct):
    """Where one shard of a table stands. See "Repairs" in docs/internals/protocol.md."""

    name: Name
    lineage: Lineage
    clock: Serial
    skipped: Serial
    uneven: bool
    hashes: Hashes
    undone: Hashes | None  # While the last step can be undone, that would leave these hashes.
    epoch: Serial
    frozen: bool
    in_session: bool


class Reports(Struct):
    tables: list[Report]
    granted: bool


class Target(Struct):
    """Where a repair takes a table on every shard."""

    name: Name
    # A step past this clock is undone. With None the table stays as it is.
    keep: Serial | None = None
    applied: Serial = 0  # Empty steps bring those that were not skipped up to this count.
    level: Serial = 0  # Skips then bring the clock up to this.


class Settle(Struct):
    epoch: Serial
    targets: list[Target]
    resend: bool  # The repair changes some shard, so the chunks that are held must go.


class Confirm(Struct):
    rank: Rank
    step: Count  # Every shard has acknowledged the steps before this one.


class Leave(Struct):
    rank: Rank


class Abort(Struct):
    session: Annotated[int, Meta(ge=1)] | None  # With None, the table must have no session.
    reason: Annotated[str, Meta(max_length=REASON_CHARACTERS_MAX)]
    rank: Rank | None = None
    forget: bool = False  # The table's jobs that have no name lose their counts.


class Note(Struct, frozen=True):
    """A table keeps one note, whose text only clients read. A load leaves a note of its own."""

    text: Annotated[str, Meta(max_length=REASON_CHARACTERS_MAX)] = ""
    channel: int = 0  # The server fills in whose request this came from.


class Usage(Struct):
    """Who is using a table."""

    note: str
    author: Literal["asker", "connected", "gone"]
    has_connected_rank: bool


class StatusRequest(Struct):
    ranks: bool = False
    disconnected: bool = False
    report: bool = False
    usage: bool = False


class Status(Struct):
    clock: Count
    session: int | None
    rows: Rows | None = None  # A plug-in store may not count them.
    awaited: list[int] = []  # Open ranks that have yet to send the whole of the step in flight.
    unopened: list[int] = []
    unclosed: list[int] = []
    disconnected: list[int] = []
    report: Report | None = None
    usage: Usage | None = None


class Holding(Struct):
    """What a shard has under a name, whichever servers that belongs with."""

    table: TableReply | None
    group: str | None  # The table's group or, if there is no such table, that of any other.
    shards: Id


class Drop(Struct):
    # The id is not in the frame, since there a repeat would be refused as being for no table.
    table: Id
    check: bool = False  # A check only refuses what a drop would.
    is_broken: bool = False  # Nobody can use the table, so a session with no rank on it ends.


class Assign(Struct):
    """The keys follow this message, and then their rows."""

    replace: bool = True
    slots: Count = 0  # So many floats of slots follow each row's weights.
    keeps_slots: bool = False


class HandlerCall(Struct):
    """The handler's argument follows this message."""

    name: Name


class Digest(Struct):
    high: int
    low: int


Message = TypeVar("Message", bound=Struct)
encode = msgspec.json.encode


def hash_of(*fields: object) -> int:
    """A `Count` that stands for these values. Stored ids depend on its exact bits."""
    return xxhash.xxh3_64_intdigest(encode(fields)) >> 1


def decode(body: bytes, kind: type[Message]) -> Message:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as cause:
        raise error(Code.BAD_REQUEST, f"not a valid {kind.__name__} message: {cause}") from None


def encode_with(message: Struct, *data: "Buffer") -> bytes:
    """A message, a line feed, then bytes."""
    return b"".join((encode(message), b"\n", *data))


def decode_with(body: bytes, kind: type[Message]) -> tuple[Message, bytes]:
    line, _, data = body.partition(b"\n")
    return decode(line, kind), data
