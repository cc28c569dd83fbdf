"""Parquet, through pyarrow: a column of keys, and a column of lists or a column for each value."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import stepwire as sw
from stepwire.formats import _initializers
from stepwire.formats._output import replacing
from stepwire.formats._rows import (
    BATCH_BYTES,
    BadFile,
    Choice,
    Incoming,
    Outgoing,
    RowBlock,
    Values,
    as_float32,
    check_dim,
    listing,
)

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_STRINGS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def write(path: Path, rows: Outgoing) -> None:
    columns = {"keys": pa.int64(), "values": pa.list_(pa.float32(), rows.dim)}
    schema = pa.schema(columns, _initializers.as_metadata(rows))
    options = {"use_dictionary": False, "write_page_checksum": True}
    with replacing(path) as (file,), pq.ParquetWriter(file, schema, **options) as writer:
        for keys, values in rows.batches:
            lists = pa.FixedSizeListArray.from_arrays(values.reshape(-1), rows.dim)
            writer.write_batch(pa.record_batch([keys.view(np.int64), lists], schema))


def read(path: Path, choice: Choice) -> Incoming:
    """A file with no rows has dim 0, unless its schema says."""
    with _opened(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        names, key = _value_columns(schema, choice), _key_column(schema, choice)
        kind, dim = schema.field(names[0]).type, len(names)
        if isinstance(kind, pa.FixedSizeListType):
            dim = kind.list_size
        elif isinstance(kind, _LISTS):
            first = next(file.iter_batches(1, columns=names), None) if count else None
            dim = len(first.column(0)[0].as_py() or ()) if first else 0
    if count:
        check_dim(dim, "row 0: the dim is")

    def batches() -> Iterator[RowBlock]:
        if not count:  # pyarrow 18 cannot iterate over a file with no row group.
            return
        start, wanted = 0, names if key is None else [*names, key]
        with _opened(path) as file:
            for batch in file.iter_batches(BATCH_BYTES // (256 + 8 * dim), columns=wanted):
                places = start + np.arange(len(batch))
                for name in wanted:
                    if batch[name].null_count:
                        row = places[batch[name].is_null().index(True).as_py()]
                        raise BadFile(f"row {row:,}: {name!r} is null; mend or remove that row")
                keys = places if key is None else batch[key].to_numpy(zero_copy_only=False)
                yield RowBlock(sw.as_keys(keys), _values(batch, names, dim, start), places)
                start += len(batch)

    which = f"{names[0]!r} to {names[-1]!r}" if len(names) > 1 else repr(names[0])
    origin = f"{which}, " + ("numbered from 0" if key is None else f"by {key!r}")
    has_words = key is not None and _plain(schema.field(key).type) in _STRINGS
    pairs = (schema.metadata or {}).items()
    metadata = {
        name.decode(errors="replace"): text.decode(errors="replace") for name, text in pairs
    }
    initializer = _initializers.in_metadata(metadata)
    return Incoming(
        dim, count, batches, origin=origin, has_words=has_words, initializer=initializer
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # With a buffer, pyarrow reads a page at a time, and not a whole row group.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    with path.open("rb") as source:
        try:
            yield pq.ParquetFile(source, **options)
        except (pa.ArrowException, OSError, UnicodeError) as fault:
            cause = " ".join(str(fault).split())
            raise BadFile(f"it is damaged, or is not Parquet ({cause}); copy it again") from None


def _plain(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _listing(fields: Any) -> str:
    return listing([f"{each.name!r} ({each.type})" for each in fields])


def _named(schema: Any, name: str, fitting: list[Any], what: str) -> str:
    if name not in [each.name for each in fitting]:
        raise BadFile(f"it has no column {name!r} of {what}; it has {_listing(schema)}")
    return name


def _value_columns(schema: Any, choice: Choice) -> list[str]:
    if len(set(schema.names)) < len(schema):
        raise BadFile(f"two of its columns have one name; it has {_listing(schema)}")
    is_float = pa.types.is_floating
    lists = [f for f in schema if isinstance(f.type, _LISTS) and is_float(f.type.value_type)]
    floats = [each for each in schema if is_float(each.type)]
    if choice.values is not None:
        return [_named(schema, choice.values, lists + floats, "floats or lists of them")]
    if len(lists) > 1:
        raise BadFile(f"name the column of the values with --values; it has {_listing(lists)}")
    # Beside a nested column that cannot be read, a float is more likely a score than a value.
    if not lists and (not floats or any(pa.types.is_nested(each.type) for each in schema)):
        raise BadFile(
            f"no column has lists of floats; it has {_listing(schema)}. Spark ML's vectors need "
            "vector_to_array first"
        )
    return [each.name for each in lists or floats]


def _key_column(schema: Any, choice: Choice) -> str | None:
    fitting = [
        each
        for each in schema
        if pa.types.is_integer(_plain(each.type)) or _plain(each.type) in _STRINGS
    ]
    if choice.keys is not None:
        return _named(schema, choice.keys, fitting, "integers or strings") if choice.keys else None
    if len(fitting) != 1:
        raise BadFile(
            "name the column of the keys, which are integers or strings, with --keys, or pass "
            f"--keys '' to number the rows from 0; it has {_listing(fitting or schema)}"
        )
    return str(fitting[0].name)


def _values(batch: Any, names: list[str], dim: int, start: int) -> Values:
    if not isinstance((column := batch[names[0]]).type, _LISTS):
        return as_float32(np.stack([batch[name].to_numpy() for name in names], axis=1))
    if (wrong := np.flatnonzero(column.value_lengths().to_numpy() != dim)).size:
        row = int(wrong[0])
        raise BadFile(f"row {start + row:,} has {len(column[row]):,} values, but row 0 has {dim:,}")
    return as_float32(column.flatten().to_numpy(zero_copy_only=False).reshape(-1, dim))
