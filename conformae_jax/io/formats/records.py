"""JSON Lines and JSON documents, and records in memory.

The standard library decodes them: pyarrow rejects a key whose values mix numbers and text, rounds
long integers and converts text to timestamps.
"""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from conformae_jax.errors import InputError
from conformae_jax.io import limits
from conformae_jax.io.formats import delimited, raw_tables
from conformae_jax.io.formats.inputs import InputFile
from conformae_jax.io.formats.raw_tables import Batch, Grid, format_field

_EDGE_KEYS = ("triples", "edges", "links", "relationships", "relations")
_MAX_NESTING_DEPTH = 3
_DECODER = json.JSONDecoder(parse_int=str)
# Starts the field of a list, which is an error only if its column is selected.
LIST_MARKER = "\0"


def read_json_lines(file: InputFile, encoding: str) -> Grid:
    """Returns the grid of a file with one object, or one array, on each line."""

    def iterate_values() -> Iterator[tuple[int, Any]]:
        for first_line, chunk in delimited.iterate_chunks(
            file, delimited.TextFormat(encoding=encoding)
        ):
            for number, line in enumerate(chunk.decode().split("\n"), first_line):
                if line and not line.isspace():
                    yield number, decode_json(line, file.origin, number)

    return build_record_grid(file.origin, "JSON Lines", iterate_values(), "line")


def decode_json(text: str, origin: str, first_line: int = 1) -> Any:
    """Decodes one JSON value. An integer is returned as its text."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{origin}, line {line}: invalid JSON: {error.msg}.") from None
    except RecursionError:
        raise InputError(f"{origin}, line {first_line}: the JSON is nested too deeply.") from None


def convert_document(document: Any, origin: str, is_entity_table: bool) -> Grid:
    """Returns the grid of a JSON array, of an object that has one, or of a mapping of entities."""
    if isinstance(document, dict):
        arrays = [key for key, value in document.items() if isinstance(value, list)]
        keys = [key for key in arrays if key in (("nodes",) if is_entity_table else _EDGE_KEYS)]
        if is_entity_table and not keys:
            document = convert_mapping(document)
        elif len(keys or arrays) == 1:
            document = document[(keys or arrays)[0]]
    if not isinstance(document, list):
        raise InputError(
            f"{origin} has no single array of records. Save one array, or an object with one of "
            f"the keys {', '.join(_EDGE_KEYS)}."
        )
    return build_record_grid(origin, "JSON", enumerate(document, 1), "record")


def convert_mapping(mapping: Mapping[Any, Any]) -> list[Any]:
    """Returns a row for each value of each entity, or a record where the value is a mapping."""
    return [
        {"entity": entity, **value} if isinstance(value, Mapping) else (entity, value)
        for entity, values in mapping.items()
        for value in (values if isinstance(values, list | tuple | set) else [values])
    ]


def build_record_grid(
    origin: str, format_name: str, values: Iterable[tuple[int, Any]], unit: str
) -> Grid:
    """Returns the grid of numbered values: all mappings, all sequences or all scalars."""
    rows, records = [], _RecordColumns(f"{origin}, {unit}")
    for number, value in values:
        if isinstance(value, Mapping):
            records.append(number, value)
        else:
            is_scalar = isinstance(value, str | bytes | set) or not isinstance(value, Iterable)
            rows.append((number, [_format_value(x) for x in ([value] if is_scalar else value)]))
        if rows and records.names:
            raise InputError(f"{origin}, {unit} {number}: records with keys and rows are mixed.")
    if not records.names:
        return raw_tables.build_row_grid(origin, format_name, rows, unit)
    records.flush()
    return Grid(origin, format_name, lambda *_: records.iterate_batches(), list(records.names))


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    is_nested = isinstance(value, list | tuple | Mapping)
    return f"{LIST_MARKER}{type(value).__name__}" if is_nested else format_field(value)


@dataclasses.dataclass
class _RecordColumns:
    """Accumulates records as columns. A nested key is joined to its parent's, as `start.id`."""

    prefix: str
    names: dict[str, None] = dataclasses.field(default_factory=dict)
    pending: dict[int, dict[str, str]] = dataclasses.field(default_factory=dict)
    batches: list[tuple[np.ndarray, dict[str, pa.Array]]] = dataclasses.field(default_factory=list)

    def append(self, number: int, record: Mapping[Any, Any]) -> None:
        fields = self.pending[number] = _flatten_record(record)
        if not fields.keys() <= self.names.keys():
            self.names.update(dict.fromkeys(fields))
            limits.check_column_count(len(self.names), f"{self.prefix} {number}")
        if len(self.pending) * len(self.names) >= 4 * raw_tables.BATCH_ROW_COUNT:
            self.flush()

    def flush(self) -> None:
        records = self.pending.values()
        columns = {
            name: raw_tables.build_string_array([record.get(name, "") for record in records])
            for name in set().union(*records)
        }
        self.batches.append((np.array(list(self.pending), np.int64), columns))
        self.pending = {}

    def iterate_batches(self) -> Iterator[Batch]:
        for numbers, columns in self.batches:
            blank = pa.repeat(raw_tables.build_string_scalar(""), len(numbers))
            yield Batch(self.prefix, [columns.get(name, blank) for name in self.names], numbers)


def _flatten_record(record: Mapping[Any, Any], prefix: str = "", depth: int = 1) -> dict[str, str]:
    fields = {}
    for key, value in record.items():
        if isinstance(value, str):
            fields[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping) and depth < _MAX_NESTING_DEPTH:
            fields |= _flatten_record(value, f"{prefix}{key}.", depth + 1)
        else:
            fields[f"{prefix}{key}"] = _format_value(value)
    return fields
