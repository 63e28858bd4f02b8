"""The fields of any source before a schema is applied, and the Arrow operations on them.

Arrays are built from buffers, as `pa.array` and `pa.scalar` take 0.3 s to import pandas.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformae_jax.data.labels import format_label
from conformae_jax.errors import InputError
from conformae_jax.io.limits import check_column_count

# The line or row number, counted from 1, and the fields.
Row = tuple[int, list[str]]

HEAD_ROW_COUNT = 200
BATCH_ROW_COUNT = 65_536
_MAX_BATCH_BYTES = 1 << 28


@dataclasses.dataclass(frozen=True)
class Batch:
    """Consecutive non-blank rows.

    Attributes:
      prefix: What precedes a row's number in a message, such as "graph.csv, line".
      columns: Arrays of equal length and any type.
      numbers: The line or row number of each row.
      field_counts: The field count of each row, if some rows were padded with empty fields.
    """

    prefix: str
    columns: Sequence[pa.Array]
    numbers: np.ndarray
    field_counts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def format_location(self, row: int) -> str:
        """Returns the location of a row for a message, such as "graph.csv, line 7"."""
        return f"{self.prefix} {self.numbers[row]}"

    def select_rows(self, mask: np.ndarray) -> "Batch":
        """Returns the rows where `mask` is true, without a copy if that is all of them."""
        if mask.all():
            return self
        indices = build_integer_array(np.flatnonzero(mask))
        columns = [column.take(indices) for column in self.columns]
        counts = None if self.field_counts is None else self.field_counts[mask]
        return Batch(self.prefix, columns, self.numbers[mask], counts)

    def get_strings(self, index: int) -> pa.Array:
        """Returns a column as trimmed strings. A null or a NaN becomes "", and 7.0 becomes `7`."""
        column = self.columns[index]
        if pa.types.is_dictionary(column.type):
            column = self._decode_dictionary(column)
        if pa.types.is_floating(column.type):
            values = convert_to_floats(column)
            is_integer = np.isfinite(values) & (values == np.trunc(values))
            integers = build_integer_array(np.where(is_integer, values.clip(-9e18, 9e18), 0))
            texts = pc.replace_substring_regex(column.cast(pa.string()), "^-?nan$", "")
            is_exact = is_integer & (abs(values) < 9e18)
            column = pc.if_else(build_mask_array(is_exact), integers.cast(pa.string()), texts)
        try:
            column = column.cast(pa.string())
        except pa.ArrowException:
            raise InputError(
                f"{self.format_location(0)}: column {index + 1} has type "
                f"{str(column.type)[:80]}, not text."
            ) from None
        if column.null_count:
            column = pc.coalesce(column, build_string_scalar(""))
        # Trimming copies the column. As int8, every byte of Unicode whitespace is at most 32.
        may_have_padding = np.frombuffer(column.buffers()[2] or b"", np.int8).min(initial=127) <= 32
        return pc.utf8_trim_whitespace(column) if may_have_padding else column

    def _decode_dictionary(self, column: pa.DictionaryArray) -> pa.Array:
        if pa.types.is_string(column.dictionary.type):
            size = pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py()
            if (size or 0) > _MAX_BATCH_BYTES:
                raise InputError(
                    f"{self.format_location(0)}: {len(self):,} fields of a column exceed the "
                    f"decompressed size limit of {_MAX_BATCH_BYTES >> 20} MiB."
                )
        return column.dictionary_decode()


@dataclasses.dataclass(frozen=True)
class Grid:
    """The fields of a source, in which the header has not been located yet.

    Attributes:
      origin: The name of the source in messages.
      format_name: Such as "CSV" or "Parquet".
      read_batches: Given a row number and a width, yields the later rows with that many columns.
      names: The column names, if the format separates them from the rows.
      head: Otherwise the first `HEAD_ROW_COUNT` non-blank rows, with trimmed fields.
      delimiter: The delimiter of a text.
      is_typed_in: Whether it is a text or a sheet, in which people repeat or omit the header.
      skipped_counts: For RDF, whose columns need no inference, the counts of skipped statements.
    """

    origin: str
    format_name: str
    read_batches: Callable[[int, int], Iterator[Batch]]
    names: Sequence[str] | None = None
    head: Sequence[Row] = ()
    delimiter: str | None = None
    is_typed_in: bool = False
    skipped_counts: Mapping[str, int] | None = None


def build_row_grid(origin: str, format_name: str, rows: Sequence[Row], unit: str = "row") -> Grid:
    """Returns the grid of rows in memory. In a message, `unit` precedes the number of a row."""
    check_column_count(max((len(fields) for _, fields in rows), default=0), origin)

    def read_batches(start: int, width: int) -> Iterator[Batch]:
        later_rows = (row for row in rows if row[0] > start)
        while batch := list(itertools.islice(later_rows, BATCH_ROW_COUNT)):
            yield build_batch(f"{origin}, {unit}", batch, width)

    head = [(number, [x.strip() for x in fields]) for number, fields in rows[:HEAD_ROW_COUNT]]
    return Grid(origin, format_name, read_batches, head=head)


def build_batch(prefix: str, rows: Sequence[Row], width: int) -> Batch:
    """Converts rows to `width` columns. Short rows are padded, and further fields must be blank."""
    counts = np.array([len(fields) for _, fields in rows])
    for number, fields in itertools.compress(rows, counts > width):
        if "".join(fields[width:]).strip():
            raise InputError(f"{prefix} {number}: {format_width_error(fields, width)}")
    columns = [
        build_string_array([fields[index] if index < len(fields) else "" for _, fields in rows])
        for index in range(width)
    ]
    numbers = np.array([number for number, _ in rows])
    return Batch(prefix, columns, numbers, counts if counts.min() < width else None)


def format_field(value: object) -> str:
    """Converts a Python value to a field. None and NaN are empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, np.floating):
        value = float(str(value))
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    return value.decode() if isinstance(value, bytes) else format_label(value)


def format_fields(fields: Sequence[str]) -> str:
    """Lists the first fields for a message, each truncated, and counts the rest."""
    sample = str([field[:40] for field in fields[:10]])
    return sample + (f" and {len(fields) - 10:,} more" if len(fields) > 10 else "")


def format_width_error(fields: Sequence[str], width: int) -> str:
    """Returns the message for a row that does not have `width` fields."""
    remedy = (
        "Remove the extra fields, or put a CSV label that contains the delimiter in double quotes."
        if len(fields) > width
        else "Complete or remove the row."
    )
    return f"expected {width} fields but found {len(fields)}: {format_fields(fields)}. {remedy}"


def build_string_array(values: Iterable[str]) -> pa.Array:
    """Returns an array of strings."""
    try:
        encoded = [value.encode() for value in values]
    except UnicodeEncodeError as error:
        raise InputError(f"The field {error.object[:80]!a} has an unpaired surrogate.") from None
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def build_string_scalar(value: str) -> pa.Scalar:
    """Returns a string scalar."""
    return build_string_array([value])[0]


def build_integer_array(values: Sequence[int] | np.ndarray) -> pa.Array:
    """Returns an int64 array."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values, np.int64))]
    return pa.Array.from_buffers(pa.int64(), len(values), buffers)


def build_mask_array(mask: np.ndarray) -> pa.Array:
    """Returns a boolean array."""
    buffers = [None, pa.py_buffer(np.packbits(mask, bitorder="little"))]
    return pa.Array.from_buffers(pa.bool_(), len(mask), buffers)


def convert_to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns a read-only NumPy array of numbers or booleans, which must have no null."""
    if isinstance(column, pa.ChunkedArray):
        column = pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])
    if pa.types.is_boolean(column.type):
        return np.from_dlpack(column.cast(pa.uint8())).view(bool)
    return np.from_dlpack(column)


def convert_to_floats(column: pa.Array) -> np.ndarray:
    """Returns a numeric column as float64, with NaN for a null."""
    nan = build_string_scalar("nan").cast(pa.float64())
    return convert_to_numpy(pc.coalesce(column.cast(pa.float64(), safe=False), nan))


def convert_to_rows(columns: Sequence[pa.Array | pa.ChunkedArray]) -> list[tuple[Any, ...]]:
    """Returns a tuple of Python values for each row."""
    return list(zip(*(column.to_pylist() for column in columns), strict=True))


def mask_filled_rows(columns: Sequence[pa.Array]) -> np.ndarray:
    """Returns whether each row of string columns has a field with more than whitespace."""
    mask = np.zeros(len(columns[0]), bool)
    for column in columns:
        is_filled = pc.and_not(pc.binary_length(column).cast(pa.bool_()), pc.utf8_is_space(column))
        mask |= convert_to_numpy(is_filled)
        if mask.all():
            break
    return mask


def mask_matches(column: pa.Array, pattern: str) -> np.ndarray:
    """Returns whether each field matches the whole of the RE2 expression `pattern`."""
    return convert_to_numpy(pc.match_substring_regex(column, f"^(?:{pattern})$"))


def mask_members(column: pa.Array | pa.ChunkedArray, values: Iterable[str]) -> np.ndarray:
    """Returns whether each field is one of `values`."""
    return convert_to_numpy(pc.is_in(column, build_string_array(values)))


def find_first(mask: np.ndarray) -> int | None:
    """Returns the first index where `mask` is true, or None."""
    return int(mask.argmax()) if mask.any() else None
