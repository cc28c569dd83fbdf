"""The text of Paddle's later sparse tables, which has counts and slots beside the weights."""

from collections.abc import Callable, Iterator
from pathlib import Path

from stepwire.formats import _text
from stepwire.formats._paddle_text import fields_of
from stepwire.formats._rows import BadFile, Choice, Incoming, check_dim

# How many slots each of Paddle's update rules keeps for so many weights.
RULES: dict[str, Callable[[int], int]] = {
    "adagrad": lambda _: 1,
    "naive": lambda _: 0,
    "std-adagrad": lambda weights: weights,
    "adam": lambda weights: 2 * weights + 2,
    "shared-adam": lambda _: 4,
}
# The slot, the days unseen, the delta score, the shows and the clicks.
_STATISTICS = 5
_COMMON_SHAPE = (
    "a line of Paddle's CommonSparseTable is an id, three counts, and values with commas between"
)


def read_common(path: Path, choice: Choice) -> Incoming:
    """CommonSparseTable. The file's `.meta` says where in a line the weights are."""
    width: int | None
    if choice.dim is not None:
        start, dim, width, count = 0, choice.dim, None, None
    else:
        start, dim, width, count = _read_meta(path.with_suffix(".meta"))
    check_dim(dim, "the dim is")

    def rows() -> Iterator[_text.Row]:
        wanted = width
        for number, line in _text.lines(path):
            if len(fields := fields_of(line)) not in (2, 5):
                raise BadFile(f"line {number:,} has {len(fields):,} fields, but {_COMMON_SHAPE}")
            key = _text.key_of_id(fields[0], number, _COMMON_SHAPE)
            values = fields[-1].removesuffix(",").split(",")
            if len(values) != (wanted := wanted or max(len(values), dim)) or not all(values):
                raise BadFile(f"line {number:,} should have {wanted:,} values; copy it again")
            yield number, key, " ".join(values[start : start + dim])

    return _text.incoming(path, dim, count, rows)


def read_memory(path: Path, choice: Choice) -> Incoming:
    """MemorySparseTable. A row is `embed_w` and then `embedx_w`, which a rare key may lack."""
    if (dim := choice.dim) is None:
        raise BadFile("Paddle's MemorySparseTable does not save its dim; give it with --dim")
    check_dim(dim, "--dim is")
    slots = RULES[rule := choice.paddle_rule or "adagrad"]
    short = 1 + _STATISTICS + 1 + slots(1)
    long, zeros = short + dim - 1 + slots(dim - 1), ["0"] * (dim - 1)

    def rows() -> Iterator[_text.Row]:
        for number, line in _text.lines(path):
            if len(fields := fields_of(line)) not in (short, long):
                raise BadFile(
                    f"line {number:,} has {len(fields):,} fields, but a MemorySparseTable of dim "
                    f"{dim} under {rule} has {short} or {long}; check --dim and --paddle-rule"
                )
            key = _text.key_of_id(fields[0], number, "each line starts with one")
            rest = fields[short : short + dim - 1] or zeros
            yield number, key, " ".join([fields[1 + _STATISTICS], *rest])

    return _text.incoming(path, dim, None, rows)


def _read_meta(path: Path) -> tuple[int, int, int, int]:
    """Where the weights start among a line's values, how many they and those are, and the rows."""
    if not path.is_file():
        raise BadFile(
            f"it is the text of Paddle's CommonSparseTable, and {path.name}, which tells weights "
            "from slots, is not beside it; put it there, or give --dim to take each line's first "
            "values"
        )
    facts = dict(line.strip().partition("=")[::2] for _, line in _text.lines(path))
    try:
        dims = [int(each) for each in facts["row_dims"].split(",")]
        at = facts["row_names"].split(",").index("Param")
        return sum(dims[:at]), dims[at], sum(dims), int(facts["count"])
    except (KeyError, ValueError, IndexError):
        raise BadFile(
            f"{path.name} should have count, row_dims, and row_names with Param; copy it again"
        ) from None
