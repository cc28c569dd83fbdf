"""One part of a checkpoint: a safetensors file, which also travels as it is."""

import math
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from stepwire.store._native import slot_floats
from stepwire.store._settings import TableSettings
from stepwire.wire._codes import Code
from stepwire.wire._errors import error

# A part is copied out of a table, or into one, in a single turn of the server's loop. Smaller ones
# would cost more files and syncs.
PART_BYTES = 8 << 20
_PART_ENTRIES_MAX = 1 << 18
HEADER_BYTES_MAX = 4096
_LENGTH_BYTES = 8
_DTYPES: dict[str, np.dtype[Any]] = {
    "U64": np.dtype("<u8"),
    "I64": np.dtype("<i8"),
    "U32": np.dtype("<u4"),
    "F32": np.dtype("<f4"),
}


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class Layout:
    """What a table's settings mean for its parts."""

    dim: int
    slot_floats: int
    evicts: bool

    @classmethod
    def of(cls, settings: TableSettings) -> Self:
        return cls(settings.dim, slot_floats(settings), settings.evict_after is not None)

    def for_weights(self) -> "Layout":
        return Layout(self.dim, 0, self.evicts)

    @property
    def entry_bytes(self) -> int:
        """The bytes of a row, which no counter or deleted key exceeds."""
        return 8 + 4 * (self.dim + self.slot_floats) + (8 if self.evicts else 0)

    def entries_per_part(self) -> int:
        return min(max(PART_BYTES // self.entry_bytes, 1), _PART_ENTRIES_MAX)

    def tensors(self, rows: int, counters: int, deletions: int) -> dict[str, _Tensor]:
        """The widest types come first, so that each tensor is aligned."""
        tensors, offset = {}, 0
        for name, dtype, shape in (
            ("keys", "U64", (rows,)),
            ("counter_keys", "U64", (counters,)),
            ("deleted", "U64", (deletions,)),
            ("touched", "I64", (rows if self.evicts else 0,)),
            ("counter_touched", "I64", (counters if self.evicts else 0,)),
            ("values", "F32", (rows, self.dim)),
            ("slots", "F32", (rows, self.slot_floats)),
            ("counts", "U32", (counters,)),
        ):
            end = offset + math.prod(shape) * _DTYPES[dtype].itemsize
            tensors[name], offset = _Tensor(dtype, shape, (offset, end)), end
        return tensors

    def header(self, rows: int, counters: int, deletions: int) -> tuple[bytes, int]:
        """How such a part starts, and its whole size."""
        tensors = self.tensors(rows, counters, deletions)
        text = msgspec.json.encode(tensors)
        text += b" " * (-len(text) % 8)
        header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        return header, len(header) + tensors["counts"].data_offsets[1]


class Part:
    """Read-only columns that lie in `data`. docs/internals/formats.md says what each holds."""

    keys: NDArray[np.uint64]
    values: NDArray[np.float32]
    slots: NDArray[np.float32]
    touched: NDArray[np.int64]
    counter_keys: NDArray[np.uint64]
    counts: NDArray[np.uint32]
    counter_touched: NDArray[np.int64]
    deleted: NDArray[np.uint64]

    def __init__(self, layout: Layout, data: bytes) -> None:
        self.layout, self.data = layout, data
        start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        try:
            text = data[_LENGTH_BYTES : min(start, HEADER_BYTES_MAX)]
            tensors = msgspec.json.decode(text, type=dict[str, _Tensor])
            rows, counters, deletions = (
                tensors[name].shape[0] for name in ("keys", "counter_keys", "deleted")
            )
        except (ValueError, LookupError, RecursionError, msgspec.DecodeError) as cause:
            raise error(Code.BAD_CHECKPOINT, f"a part's header is not valid: {cause!r}") from None
        self.sizes = rows, counters, deletions
        if (
            min(self.sizes) < 0
            or start % 8
            or tensors != layout.tensors(*self.sizes)
            or len(data) != start + tensors["counts"].data_offsets[1]
        ):
            raise error(Code.BAD_CHECKPOINT, f"a part's tensors are not those of {layout}")
        for name, tensor in tensors.items():
            offset = start + tensor.data_offsets[0]
            column = np.frombuffer(data, _DTYPES[tensor.dtype], math.prod(tensor.shape), offset)
            setattr(self, name, column.reshape(tensor.shape))

    def check_fits(self, settings: TableSettings, steps: int) -> None:
        """Raises unless a store with these settings could have the entries after so many steps."""
        if self.layout != Layout.of(settings):
            raise ValueError(f"the part has {self.layout}, which is not the table's")
        for touched in (self.touched, self.counter_touched):
            if len(touched) and not 0 <= touched.min() <= touched.max() <= steps:
                raise error(
                    Code.BAD_CHECKPOINT,
                    f"a part has entries that were touched outside steps 0 to {steps}",
                )
        needed = getattr(settings.admission, "n", 1)
        if len(self.counts) and not 0 < self.counts.min() <= self.counts.max() < needed:
            raise error(
                Code.BAD_CHECKPOINT, f"a part has admission counts outside 1 to {needed - 1}"
            )
