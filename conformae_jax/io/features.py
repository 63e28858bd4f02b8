"""Parses the numeric columns of a table of entities, in the notation of any usual locale."""

import logging
import unicodedata
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformae_jax.data.options import Dialect, TableSource
from conformae_jax.errors import InputError
from conformae_jax.io.formats import raw_tables
from conformae_jax.io.formats.raw_tables import Batch, find_first, mask_matches
from conformae_jax.io.schema.entities import FEATURES, infer_entity_schema
from conformae_jax.io.schema.tables import Table
from conformae_jax.io.tables import iterate_entity_batches

logger = logging.getLogger(__name__)

_MISSING = r"(?i)|na|n/a|#n/a|-?nan|null|none|<na>|\\n|-|\?|\."
_BOOLEAN = "(?i)true|false|yes|no"
_PLAIN = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)?"
# For each decimal mark, the pattern of a number with any digit grouping.
_NOTATIONS = {
    mark: rf"[-+]?(([1-9]\d?\d?([{group} ']\d\d\d)+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    for mark, group in (".,", ",.")
}


def read_numeric_columns(
    source: TableSource, ids: Mapping[str, int], dialect: Dialect
) -> tuple[str, dict[str, np.ndarray], np.ndarray]:
    """Reads the rows whose entity is in `ids`.

    Returns:
      The name of the source; float64 `[n]` for each numeric column, NaN where it is missing; and
      the id of each row's entity.
    """
    table, entity, columns = infer_entity_schema(source, FEATURES, dialect, ids)
    batches, row_ids = [], []
    for batch, entities in iterate_entity_batches(table, entity, columns, ids):
        batch_ids = np.array([ids.get(label, -1) for label in entities], int)
        batches.append(batch.select_rows(batch_ids >= 0))
        row_ids.append(batch_ids[batch_ids >= 0])
    names = {index: _name_column(table, index, columns) for index in columns}
    if len(set(names.values())) < len(names):
        raise InputError(f"{table.describe_columns()}, and two have the same name. Rename one.")

    parser = _NumberParser([batch for batch in batches if len(batch)], names)
    values = {name: parser.parse_column(index) for index, name in names.items() if parser.batches}
    numeric = {name: column for name, column in values.items() if column is not None}
    if parser.text_errors and not numeric:
        raise parser.text_errors[0]
    if ignored := [name for name in values if name not in numeric]:
        logger.warning(
            "%s: ignored the columns %s, which have no number.",
            table.origin,
            raw_tables.format_fields(ignored),
        )
    return table.origin, numeric, np.concatenate(row_ids)


def _name_column(table: Table, index: int, columns: list[int]) -> str:
    return (table.header[index] if table.header else "") or f"feature_{columns.index(index) + 1}"


class _NumberParser:
    """Parses columns. Where a column does not show its decimal mark, the others decide."""

    def __init__(self, batches: list[Batch], names: dict[int, str]) -> None:
        self.batches, self.names = batches, names
        self.text_errors: list[InputError] = []
        self._table_marks: set[str] | None = None

    def parse_column(self, index: int) -> np.ndarray | None:
        """Returns the values of a column, or None if it has text and no number."""
        data_type = self.batches[0].columns[index].type
        if pa.types.is_floating(data_type) or pa.types.is_integer(data_type):
            values = np.concatenate(
                [raw_tables.convert_to_floats(x.columns[index]) for x in self.batches]
            )
        else:
            fields = self._get_fields(index)
            is_valid = {mark: mask_matches(fields, f"|{x}") for mark, x in _NOTATIONS.items()}
            if (row := find_first(~is_valid["."] & ~is_valid[","])) is not None:
                error = self._build_error(
                    index, row, "is not a number. Correct it or leave it empty"
                )
                # A column of quantities with units, such as `5 kg`, is not a column of text.
                if mask_matches(
                    fields, r"(?i)[-+<>~$€£]?\s*(\d[\d.,]*\s*[^\d]*|inf(inity)?)"
                ).any():
                    raise error
                self.text_errors.append(error)
                return None
            mark = self._select_decimal_mark(index, fields, is_valid)
            if mark == "," or not mask_matches(fields, _PLAIN).all():
                fields = pc.replace_substring_regex(fields, rf"[^\d{mark}eE+-]", "")
                fields = pc.replace_substring(fields, ",", ".")
            fields = pc.replace_substring_regex(fields, "^$", "nan")
            values = raw_tables.convert_to_numpy(fields.cast(pa.float64()))
        if (row := find_first(abs(values) > np.finfo(np.float32).max)) is not None:
            raise self._build_error(
                index, row, "is not finite in float32. Rescale it or leave it empty"
            )
        return values

    def _get_fields(self, index: int) -> pa.Array:
        """Returns a column in ASCII, with missing values empty and booleans as 1 and 0."""
        fields = pa.concat_arrays([batch.get_strings(index) for batch in self.batches])
        if mask_matches(fields, _PLAIN).all():
            return fields
        if not raw_tables.convert_to_numpy(pc.string_is_ascii(fields)).all():
            texts = (unicodedata.normalize("NFKC", text) for text in fields.to_pylist())
            fields = raw_tables.build_string_array(x.replace("\u2212", "-") for x in texts)
        fields = pc.replace_substring_regex(fields, f"^({_MISSING})$", "")
        if mask_matches(fields, f"|{_BOOLEAN}").all():
            fields = pc.replace_substring_regex(fields, "(?i)true|yes", "1")
            fields = pc.replace_substring_regex(fields, "(?i)false|no", "0")
        return fields

    def _select_decimal_mark(
        self, index: int, fields: pa.Array, is_valid: dict[str, np.ndarray]
    ) -> str:
        marks = [mark for mark in _NOTATIONS if is_valid[mark].all()]
        if not marks:
            mark = max(_NOTATIONS, key=lambda x: is_valid[x].sum())
            problem = "has another decimal mark than the rest of its column. Use one notation"
            raise self._build_error(index, int(is_valid[mark].argmin()), problem)
        if len(marks) == 1 or not mask_matches(fields, ".*[.,].*").any():
            return marks[0]
        if len(table_marks := self._find_table_marks()) == 1:
            return min(table_marks)
        if (row := find_first(mask_matches(fields, ".*,.*"))) is not None:
            problem = "may have a decimal comma or a thousands separator. Write it with no comma"
            raise self._build_error(index, row, problem)
        return "."

    def _find_table_marks(self) -> set[str]:
        """Returns the decimal marks that some column requires."""
        if self._table_marks is None:
            self._table_marks = set()
            for fields in map(self._get_fields, self.names):
                marks = [x for x in _NOTATIONS if mask_matches(fields, f"|{_NOTATIONS[x]}").all()]
                self._table_marks.update(marks if len(marks) == 1 else ())
        return self._table_marks

    def _build_error(self, index: int, row: int, problem: str) -> InputError:
        for batch in self.batches:
            if row < len(batch):
                break
            row -= len(batch)
        value, name = batch.get_strings(index)[row].as_py()[:40], self.names[index][:40]
        return InputError(f"{batch.format_location(row)}: {value!r} in column {name!r} {problem}.")
