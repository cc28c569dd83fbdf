"""A rank's rows, kept on its executor's disk and served a batch at a time."""

import itertools
import mmap
import operator
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow
from pyarrow import compute

from stepwire.spark._meter import Meter


def spool(arriving: Iterator[Any], columns: list[str]) -> Any:
    """An Arrow table over a file that has no name, so a share may be larger than memory."""
    if (first := next(arriving, None)) is None:
        return pyarrow.table({})
    scratch = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None
    with tempfile.TemporaryFile(dir=scratch) as file:
        with pyarrow.ipc.new_stream(file, first.schema) as writer:
            for batch in itertools.chain([first], arriving):
                writer.write_batch(batch)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped)).read_all().rename_columns(columns)


def _has_large_integers(column: Any) -> bool:
    kind = column.type
    if pyarrow.types.is_map(kind):
        entries = pyarrow.list_(pyarrow.struct([kind.key_field, kind.item_field]))
        return _has_large_integers(column.cast(entries))
    if pyarrow.types.is_struct(kind):
        return any(map(_has_large_integers, column.flatten()))
    if pyarrow.types.is_nested(kind):
        return _has_large_integers(compute.list_flatten(column))
    if not pyarrow.types.is_int64(kind):
        return False
    return any(abs(end.as_py() or 0) > 2**53 for end in compute.min_max(column).values())


def batch_count(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


class Batches:
    """Yields pandas DataFrames through all the epochs, once. An epoch's last may be short."""

    rows: int
    """How many rows this rank has in one epoch."""
    resume_step: int = 0
    """How many of the run's steps the tables had when this try began. It is 0 on the first."""

    def __init__(
        self, table: Any, batch_size: int, epochs: int, meter: Meter, check: Callable[[], None]
    ) -> None:
        self.rows = table.num_rows
        self._table, self._batch_size, self._meter, self._check = table, batch_size, meter, check
        self._count = epochs * batch_count(self.rows, batch_size)
        self._to_skip = 0
        # pandas makes floats of a column of integers that has a null, which rounds large ids.
        self._exact = [n for n, column in enumerate(table.columns) if _has_large_integers(column)]
        self._epochs = (self._epoch() for _ in range(epochs))
        self._all = itertools.chain.from_iterable(self._epochs)

    def by_epoch(self) -> Iterator[Iterator[Any]]:
        """Returns the same batches, as an iterator for each epoch."""
        return self._epochs

    def skip(self, count: int) -> None:
        """Passes over the next `count` batches, in whichever epochs they are."""
        if operator.index(count) < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        self._to_skip += count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._all)

    def _epoch(self) -> Iterator[Any]:
        for start in range(0, self.rows, self._batch_size):
            if self._to_skip:
                self._to_skip -= 1
                continue
            self._check()
            rows = self._table.slice(start, self._batch_size)
            frame = rows.to_pandas(use_threads=False)
            for place in self._exact:
                column = rows.select([place]).to_pandas(
                    use_threads=False, integer_object_nulls=True
                )
                frame.isetitem(place, column.iloc[:, 0])
            self._meter.add(batches=1, rows=len(frame))
            yield frame
        self._meter.add(epochs=1)
