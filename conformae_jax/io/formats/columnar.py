"""Parquet and Arrow files, and tables in memory."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from conformae_jax.errors import InputError
from conformae_jax.io import limits
from conformae_jax.io.formats import raw_tables, records
from conformae_jax.io.formats.inputs import InputFile
from conformae_jax.io.formats.raw_tables import Batch, Grid
from conformae_jax.io.formats.sniffing import Expectation

# The size of an offset, a lower bound on the memory of a decoded field.
_MIN_FIELD_BYTES = 4


def read_parquet(file: InputFile, expectation: Expectation) -> Grid:
    """Returns the grid of a Parquet file, whose text columns stay dictionary-encoded."""
    from pyarrow import parquet

    data = pa.BufferReader(file.read_bytes())
    try:
        metadata = parquet.ParquetFile(data).metadata
        limits.check_column_count(metadata.num_columns, file.origin)
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        size = max(size, metadata.num_rows * _MIN_FIELD_BYTES * min(3, metadata.num_columns))
        limits.check_decompressed_size(size, file.stored_size, file.origin)
        names = metadata.schema.to_arrow_schema().names
        reader = parquet.ParquetFile(data, metadata=metadata, read_dictionary=names)
        table = reader.read(use_threads=False)
        table.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {file.origin} as Parquet: {str(error)[:200]}") from None
    return convert_arrow_table(table, file.origin, "Parquet", expectation.is_entity_table)


def convert_arrow_table(
    table: pa.Table, origin: str, format_name: str, keep_index: bool = False
) -> Grid:
    """Returns the grid of a table. A struct is flattened to columns such as `start.id`."""
    table = table.flatten()
    limits.check_column_count(table.num_columns, origin)
    # pandas stores the index of a filtered frame as a column.
    is_index = [name.startswith("__index_level_") for name in table.column_names]
    names = ["" if x else name for x, name in zip(is_index, table.column_names, strict=True)]
    indices = [index for index in range(len(names)) if keep_index or not is_index[index]]

    def read_batches(*_: int) -> Iterator[Batch]:
        start = 1
        for batch in table.select(indices).to_batches(raw_tables.BATCH_ROW_COUNT):
            yield Batch(f"{origin}, row", batch.columns, np.arange(start, start + len(batch)))
            start += len(batch)

    return Grid(origin, format_name, read_batches, [names[index] for index in indices])


def convert_in_memory_table(source: Any, expectation: Expectation) -> Grid:
    """Returns the grid of a data frame, a pyarrow table, an array, rows, records or a mapping."""
    if hasattr(source, "to_frame") and expectation.is_entity_table and expectation.min_width > 1:
        source = source.to_frame()
    if hasattr(source, "iloc") and source.ndim == 2:
        return _convert_data_frame(source, expectation.is_entity_table)
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns"):
        return convert_arrow_table(pa.table(source), "the table", "Arrow table")
    if isinstance(source, Mapping) and expectation.is_entity_table:
        values = records.convert_mapping(source)
        grid = records.build_record_grid("the mapping", "mapping", enumerate(values, 1), "item")
        return dataclasses.replace(grid, names=grid.names or ["entity", "value"])
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"Cannot read a {type(source).__name__}. Pass a path, a data frame, a pyarrow table, "
            "an array or a list of rows."
        )
    if hasattr(source, "__array__"):
        source = np.asarray(source)
        if source.ndim == 2 and source.dtype.kind in "iu" and source.size:
            table = pa.table(list(source.T), [""] * source.shape[1])
            return convert_arrow_table(table, "the array", "array")
        source = source.tolist()
    rows = enumerate(source, 1)
    if expectation.min_width > 1:
        rows = map(_check_row, rows)  # type: ignore[assignment]
    return records.build_record_grid("the list", "list", rows, "row")


def _check_row(row: tuple[int, Any]) -> tuple[int, Any]:
    number, fields = row
    if isinstance(fields, str | bytes | set) or not isinstance(fields, Iterable):
        raise InputError(f"Row {number} is {repr(fields)[:80]}, not a tuple of labels.")
    return row


def _convert_data_frame(frame: Any, keep_index: bool) -> Grid:
    series = [(str(name), fields) for name, fields in frame.items()]
    if keep_index and (frame.index.name or frame.index.dtype.kind not in "iu"):
        series.insert(0, (str(frame.index.name or ""), frame.index.to_series()))
    limits.check_column_count(len(series), "the data frame")
    columns = [pa.table([_convert_series(fields)], ["_"])[0] for _, fields in series]
    table = pa.table(columns, [name for name, _ in series])
    return convert_arrow_table(table, "the data frame", "data frame")


def _convert_series(series: Any) -> Any:
    """Converts to text all but numbers, as Arrow rejects a column that mixes the two."""
    if series.dtype.kind in "iuf":
        return series
    if series.dtype.name in ("object", "category"):
        series = series.astype(object).map(raw_tables.format_field, na_action="ignore")
    return series.astype("string")
