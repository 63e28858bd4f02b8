"""Delimited text, through pyarrow: in chunks, with strict quotes, ragged rows and line numbers."""

import collections
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from conformae_jax.errors import InputError
from conformae_jax.io import limits
from conformae_jax.io.formats import raw_tables
from conformae_jax.io.formats.inputs import InputFile, count_lines
from conformae_jax.io.formats.raw_tables import Batch, Grid, Row

QUOTED_CONTENT = r'(?:[^"]++|"")*+'
_HEAD_BYTES = 1 << 20
_MAX_CHUNK_FIELD_COUNT = 1 << 26


class RowBoundaryError(InputError):
    """The end of a row was not found, because of its quoting or its length."""


@dataclasses.dataclass(frozen=True)
class TextFormat:
    """The delimiter and the encoding of a text, and whether double quotes can enclose a field."""

    delimiter: str = "\t"
    is_quoted: bool = False
    encoding: str = "utf-8"

    @property
    def content_pattern(self) -> str:
        """A regular expression for one character that does not end a field."""
        return rf"[^{re.escape(self.delimiter)}\n]"


def iterate_chunks(file: InputFile, text_format: TextFormat) -> Iterator[tuple[int, bytes]]:
    """Yields chunks of whole rows as UTF-8, each after the number of its first line."""
    pending, line = b"", 1
    for block in itertools.chain(file.iterate_text(text_format.encoding), [b"\n"]):
        data = pending + block
        if data == b"\n" and line > 1:
            line += 1
            continue
        end = _find_last_row_end(data, text_format)
        if max(len(data) - end, data.find(b"\n")) > limits.MAX_LINE_BYTES:
            line += data.count(b"\n", 0, end) if len(data) - end > limits.MAX_LINE_BYTES else 0
            raise RowBoundaryError(limits.format_line_length_error(f"{file.origin}, line {line}"))
        chunk, pending = data[:end], data[end:]
        if chunk:
            yield line, chunk
        line += count_lines(chunk)
        if pending and not _can_complete_row(pending, text_format):
            break
    if pending:
        raise RowBoundaryError(
            f"{file.origin}, line {line}: invalid quoting. A field that starts with a double "
            "quote must end with one, and a quote inside it must be doubled."
        )


def _build_field_pattern(text_format: TextFormat) -> str:
    content = text_format.content_pattern
    padding = "" if text_format.delimiter == " " else " *+"
    return rf'(?:{padding}"{QUOTED_CONTENT}"{padding}|(?!{padding}"){content}*+)'


def _find_last_row_end(data: bytes, text_format: TextFormat) -> int:
    """Returns the end of the last valid row, as pyarrow accepts an unclosed quote silently."""
    if not text_format.is_quoted or b'"' not in data:
        return data.rfind(b"\n") + 1
    field, delimiter = _build_field_pattern(text_format), re.escape(text_format.delimiter)
    match = re.match(rf'(?:[^"\n]*+\n|{field}(?:{delimiter}{field})*+\n)*+'.encode(), data)
    return match.end() if match else 0


def _can_complete_row(data: bytes, text_format: TextFormat) -> bool:
    """Returns whether `data` is the start of a row that further text could make valid."""
    field, delimiter = _build_field_pattern(text_format), re.escape(text_format.delimiter)
    pattern = rf'(?:{field}{delimiter})*+ *+"{QUOTED_CONTENT}'
    return b"\n" not in data or bool(re.fullmatch(pattern.encode(), data))


def split_head(chunks: Iterable[bytes], text_format: TextFormat) -> list[Row]:
    """Returns the first non-blank rows, which may differ in length, with trimmed fields."""
    reader = csv.reader(
        (line.decode() for chunk in chunks for line in io.BytesIO(chunk)),
        delimiter=text_format.delimiter,
        quoting=csv.QUOTE_MINIMAL if text_format.is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
    )
    rows: list[Row] = []
    line, size = 1, 0
    previous_limit = csv.field_size_limit(2 * limits.MAX_LINE_BYTES)
    try:
        for fields in reader:
            if text := "".join(fields).strip():
                rows.append((line, [field.strip() for field in fields]))
                size += len(text) + len(fields)
            line = reader.line_num + 1
            if len(rows) == raw_tables.HEAD_ROW_COUNT or (size > _HEAD_BYTES and len(rows) > 2):
                break
    finally:
        csv.field_size_limit(previous_limit)
    return rows


def read_delimited(file: InputFile, text_format: TextFormat) -> Grid:
    """Returns the grid of a text, whose rows are parsed again on each iteration."""

    def iterate_normalized_chunks() -> Iterator[tuple[int, bytes]]:
        is_fenced = False
        for line, chunk in iterate_chunks(file, text_format):
            if line == 1:
                # Excel's delimiter directive, or the code fence of a table copied from Markdown.
                is_fenced = bool(re.match(rb"```\w*\n", chunk))
                chunk = re.sub(rb'\A("?sep=.?"?|```\w*)\n', b"\n", chunk)
            if is_fenced:
                chunk = re.sub(rb"(?m)^```\n*\Z", b"\n", chunk)
            yield line, _strip_padding(chunk, text_format)

    head = split_head((chunk for _, chunk in iterate_normalized_chunks()), text_format)
    for line, fields in head:
        limits.check_column_count(len(fields), f"{file.origin}, line {line}")

    def read_batches(start: int, width: int) -> Iterator[Batch]:
        """Yields the rows that start after line `start`."""
        counts = collections.Counter(len(fields) for line, fields in head if line > start)
        modal_count = max(counts, key=counts.__getitem__, default=width)
        # The first row after a header is known, so a header may span several lines.
        first_line = next((line for line, _ in head if line > start), None)
        if first_line is None:
            first_line = start + 1 + "".join(head[-1][1] if head else ()).count("\n")
        for line, chunk in iterate_normalized_chunks():
            if line < first_line:
                chunk = (chunk.split(b"\n", first_line - line)[first_line - line :] or [b""])[0]
                line = first_line
            if chunk and not chunk.isspace():
                prefix = f"{file.origin}, line"
                yield _parse_chunk(chunk, text_format, prefix, line, width, modal_count)

    format_name = {"\t": "TSV", ",": "CSV"}.get(text_format.delimiter, "delimited text")
    return Grid(file.origin, format_name, read_batches, None, head, text_format.delimiter, True)


def _strip_padding(chunk: bytes, text_format: TextFormat) -> bytes:
    """Removes the spaces before each field, after which pyarrow would read a quote as text."""
    is_padded = b'"' in chunk and b' "' in chunk
    if text_format.delimiter == " ":
        is_padded = b"  " in chunk or b"\n " in chunk or chunk.startswith(b" ")
    if not (text_format.is_quoted and is_padded):
        return chunk
    field = rf'(?<!{text_format.content_pattern})(?=[ "]) *+("{QUOTED_CONTENT}")?'
    return re.sub(field.encode(), rb"\1", chunk)


def _parse_chunk(
    chunk: bytes, text_format: TextFormat, prefix: str, line: int, width: int, modal_count: int
) -> Batch:
    """Parses rows into `width` columns. `modal_count` affects only the speed."""
    line_count = count_lines(chunk)
    if line_count * max(width, modal_count) > _MAX_CHUNK_FIELD_COUNT:
        raise InputError(
            f"{prefix} {line}: the rows omit most of the {max(width, modal_count):,} columns, and "
            f"padding them exceeds the limit of {_MAX_CHUNK_FIELD_COUNT:,} fields in 4 MiB. "
            "Remove the unused columns."
        )
    groups = list(_parse_groups(chunk, text_format, modal_count, f"{prefix} {line} or a later one"))
    line_counts = np.ones(sum(len(indices) for indices, _ in groups), np.int64)
    if len(line_counts) < line_count:
        for indices, columns in groups:
            for column in columns:
                line_counts[indices] += raw_tables.convert_to_numpy(
                    pc.count_substring(column, "\n")
                )
    lines = line + np.cumsum(line_counts) - line_counts

    batches, long_rows = [], {}
    for indices, columns in groups:
        batch = Batch(prefix, columns, lines[indices])
        batch = batch.select_rows(raw_tables.mask_filled_rows(columns))
        if len(columns) > width:
            row = raw_tables.find_first(raw_tables.mask_filled_rows(batch.columns[width:]))
            if row is not None:
                long_rows[batch.numbers[row]] = [column[row].as_py() for column in batch.columns]
        batches.append(batch)
    if long_rows:
        message = raw_tables.format_width_error(long_rows[min(long_rows)], width)
        raise InputError(f"{prefix} {min(long_rows)}: {message}")
    return _merge_batches([batch for batch in batches if len(batch)] or batches[:1], width)


def _merge_batches(batches: list[Batch], width: int) -> Batch:
    """Pads or truncates each batch to `width` columns, and interleaves them by line number."""
    if len(batches) == 1 and len(batches[0].columns) >= width:
        return dataclasses.replace(batches[0], columns=batches[0].columns[:width])
    numbers = np.concatenate([batch.numbers for batch in batches])
    counts = np.concatenate([np.full(len(batch), len(batch.columns)) for batch in batches])
    order = np.argsort(numbers)
    indices = raw_tables.build_integer_array(order)
    padded = [
        [*batch.columns, *[pa.repeat(raw_tables.build_string_scalar(""), len(batch))] * width]
        for batch in batches
    ]
    columns = [pa.concat_arrays([x[index] for x in padded]).take(indices) for index in range(width)]
    field_counts = counts[order] if (counts < width).any() else None
    return Batch(batches[0].prefix, columns, numbers[order], field_counts)


def _parse_groups(
    chunk: bytes, text_format: TextFormat, modal_count: int, location: str
) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
    """Yields the rows of each field count: their indices in `chunk`, and their columns."""
    ragged_rows = collections.defaultdict(list)

    def defer_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged_rows[row.actual_columns].append(row)
        return "skip"

    def parse_columns(text: bytes, column_count: int) -> list[pa.Array]:
        limits.check_column_count(column_count, location)
        names = list(map(str, range(column_count)))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            # With threads, pyarrow does not report the number of a row.
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(text) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=text_format.delimiter,
                quote_char=text_format.is_quoted and '"',
                newlines_in_values=text_format.is_quoted,
                ignore_empty_lines=False,
                invalid_row_handler=defer_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
        return [x.chunk(0) if x.num_chunks == 1 else x.combine_chunks() for x in table.columns]

    columns = parse_columns(chunk, modal_count)
    skipped = np.array([row.number - 1 for rows in ragged_rows.values() for row in rows], np.int64)
    yield np.delete(np.arange(len(columns[0]) + len(skipped)), skipped), columns
    for column_count, rows in ragged_rows.items():
        columns = parse_columns("".join(f"{row.text}\n" for row in rows).encode(), column_count)
        yield np.array([row.number - 1 for row in rows]), columns
