"""Applies a schema to rows, and validates the labels that it selects."""

import collections
import dataclasses
import functools
import re
from collections.abc import Container, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformae_jax.errors import InputError
from conformae_jax.io.formats import raw_tables
from conformae_jax.io.formats.raw_tables import Batch, find_first, mask_matches, mask_members
from conformae_jax.io.formats.records import LIST_MARKER
from conformae_jax.io.limits import MAX_LABEL_BYTES
from conformae_jax.io.schema import truth
from conformae_jax.io.schema.headers import has_triple_names
from conformae_jax.io.schema.identifiers import SIDES
from conformae_jax.io.schema.tables import Profile
from conformae_jax.io.schema.triples import EDGE_LIST_RELATION, TripleSchema

ROLES = ("subject", "relation", "object")
_SPREADSHEET_ERRORS = ("#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!")
# How a spreadsheet saves a number of more than 11 digits.
_ROUNDED_ID = r"\d[.,]\d{1,5}E\+[1-9]\d"
_SUBJECT_NAMES = [
    case(word + suffix)
    for word in (
        "subject",
        "head",
        "source",
        "from",
        "start",
        "src",
        "subj",
        "entity1",
        "node1",
        "s",
        "h",
    )
    for suffix in ("", "id", "_id")
    for case in (str.lower, str.upper, str.title)
]


def extract_labels(batch: Batch, index: int, role: str, *, allow_blank: bool = False) -> pa.Array:
    """Returns a column as trimmed strings, validated as labels unless `role` is "text"."""
    column = batch.get_strings(index)

    def check_rows(mask: np.ndarray, problem: str) -> None:
        if (row := find_first(mask)) is not None:
            value = repr(column[row].as_py()[:80])
            message = problem.replace("{}", value)
            raise InputError(f"{batch.format_location(row)}: the {role} {message}")

    lengths = raw_tables.convert_to_numpy(pc.binary_length(column))
    if not allow_blank:
        check_rows(lengths == 0, "is empty. Fill in the field or remove the row.")
    data = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    has_control_characters = data.min(initial=255) < 14
    if has_control_characters:
        is_list = raw_tables.convert_to_numpy(pc.starts_with(column, LIST_MARKER))
        check_rows(is_list, "is a list or an object, not text. Write one row for each value.")
    if role == "text":
        return column
    check_rows(
        lengths > MAX_LABEL_BYTES,
        f"{{}}... exceeds the label length limit of {MAX_LABEL_BYTES:,} bytes. Use a shorter id.",
    )
    if has_control_characters:
        check_rows(
            mask_matches(column, r"(?s).*[\t\r\n].*"),
            "{} contains a tab or a line break. Replace it with a space, or check for an "
            "unclosed quote.",
        )
    if role in ROLES and (data == ord("#")).any():
        problem = "{} is a spreadsheet's error value. Correct the formula or remove the row."
        check_rows(mask_members(column, _SPREADSHEET_ERRORS), problem)
    source = batch.columns[index]
    if pa.types.is_floating(source.type):
        limit = 2.0 ** (np.finfo(f"float{source.type.bit_width}").nmant + 1)
        problem = "{} is a float too large to be an exact id. Store the column as integers or text."
        check_rows(abs(raw_tables.convert_to_floats(source)) >= limit, problem)
    return column


def check_field_counts(batch: Batch, is_short: np.ndarray, width: int) -> None:
    """Raises for the first row where `is_short` is true."""
    if (row := find_first(is_short)) is not None and batch.field_counts is not None:
        fields = [column[row].as_py() for column in batch.columns[: batch.field_counts[row]]]
        raise InputError(
            f"{batch.format_location(row)}: {raw_tables.format_width_error(fields, width)}"
        )


@dataclasses.dataclass
class TripleExtractor:
    """Yields the rows of a schema's table as the string columns `ROLES`.

    They are followed by `is_true` if there is a truth label, and by `subject_type`, `subject_name`,
    `object_type` and `object_name` if there are descriptors.

    Attributes:
      schema: The schema.
      labels: Labels that are known to be data.
      is_query: Whether a subject or an object may be blank.
      check_headers: Whether a row that resembles a header is an error.
      skipped_counts: The rows that the last iteration skipped, by cause.
      node_names: The names that rows of nodes gave.
    """

    schema: TripleSchema
    labels: Container[str] = ()
    is_query: bool = False
    check_headers: bool = False
    skipped_counts: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )
    node_names: dict[str, str] = dataclasses.field(default_factory=dict)

    def iterate_tables(self) -> Iterator[tuple[Batch, pa.Table]]:
        """Yields each batch's remaining rows, and their columns."""
        self.skipped_counts = collections.Counter(self.schema.table.grid.skipped_counts or {})
        for batch in self.schema.table.iterate_batches():
            if len(batch := self._drop_other_rows(batch)):
                yield batch, self._extract_columns(batch)

    def _drop_other_rows(self, batch: Batch) -> Batch:
        """Drops repeated headers, rows of nodes, units or totals, and RDF literals."""
        schema, table = self.schema, self.schema.table
        subject, _, object_ = schema.roles
        indices = [index for index in schema.roles if index is not None]
        if table.header and table.grid.is_typed_in:
            batch = batch if schema.node_columns else table.drop_units_row(batch, indices)
            is_header = mask_members(batch.get_strings(subject), [table.header[subject]])
            for index in indices[1:] if is_header.any() else ():
                is_header = is_header & mask_members(
                    batch.get_strings(index), [table.header[index]]
                )
            batch = batch.select_rows(~is_header)
        if schema.node_columns:
            is_edge = raw_tables.mask_filled_rows([batch.get_strings(index) for index in indices])
            nodes, (id_index, name_index) = batch.select_rows(~is_edge), schema.node_columns
            ids = extract_labels(nodes, id_index, "node id")
            if name_index is not None:
                names = pc.replace_substring_regex(nodes.get_strings(name_index), r"[\s\x00]+", " ")
                self.node_names.update(x for x in raw_tables.convert_to_rows([ids, names]) if x[1])
            batch = batch.select_rows(is_edge)
        if table.grid.is_typed_in and len(batch) and not self.is_query:
            fields = [batch.columns[index][-1].as_py().strip() for index in (0, *indices)]
            is_total = re.fullmatch(r"(?i)(grand )?(totals?|sum):?", fields[0])
            if is_total and fields.count("") >= 2:
                batch = batch.select_rows(np.arange(len(batch)) < len(batch) - 1)
        if batch.field_counts is not None:
            self._check_short_rows(batch, batch.field_counts)
        if schema.node_pattern:
            objects = batch.get_strings(object_)
            is_quoted = mask_matches(objects, "<<.*") | mask_matches(
                batch.get_strings(subject), "<<.*"
            )
            is_node = mask_matches(objects, rf"{schema.node_pattern}|\??") & ~is_quoted
            self.skipped_counts["skipped_quoted_triples"] += int(is_quoted.sum())
            self.skipped_counts["skipped_literals"] += int((~is_node & ~is_quoted).sum())
            batch = batch.select_rows(is_node)
        return batch

    def _check_short_rows(self, batch: Batch, counts: np.ndarray) -> None:
        """Raises unless the short rows omit only trailing fields that are not needed."""
        table, (subject, relation, object_) = self.schema.table, self.schema.roles
        last = max(index for index in self.schema.roles if index is not None)
        is_optional = self.is_query and last == object_
        check_field_counts(batch, counts <= last - is_optional, table.width)
        if last + 1 >= table.width:
            return
        # If a row omits a field of the triple, the next column's value takes the last position.
        is_full = counts > last + 1
        full_rows = batch.select_rows(is_full)
        own_columns = [relation] if last == relation else [subject, object_]
        own = Profile([x for i in own_columns for x in full_rows.get_strings(i or 0).to_pylist()])
        following = Profile(list(filter(None, full_rows.get_strings(last + 1).to_pylist())))
        values = batch.get_strings(last)
        is_shifted = mask_members(values, following.distinct - own.distinct)
        if (
            following.is_number
            and own.values
            and not any(Profile([x]).is_number for x in own.distinct)
        ):
            is_shifted = is_shifted | mask_matches(values, r"[-+]?[\d.,]+")
        check_field_counts(batch, is_shifted & ~is_full, table.width)

    def _extract_columns(self, batch: Batch) -> pa.Table:
        schema = self.schema

        def repeat_value(value: str) -> pa.Array:
            return pa.repeat(raw_tables.build_string_scalar(value), len(batch))

        columns = {}
        for role, index in zip(ROLES, schema.roles, strict=True):
            if index is None:
                columns[role] = repeat_value(EDGE_LIST_RELATION)
                continue
            column = extract_labels(batch, index, role, allow_blank=self.is_query and role in SIDES)
            if schema.node_pattern:
                column = pc.replace_substring_regex(column, "^<(.+)>$", r"\1")
            if index == self._float_id_column:
                column = pc.replace_substring_regex(column, r"^(\d+)\.0$", r"\1")
            columns[role] = column
        if self._has_rounded_ids:
            self._check_rounded_ids(batch, columns)
        if self.check_headers:
            self._check_no_header(batch, columns)
        if (index := schema.truth_column) is not None:
            is_true = truth.parse_truth_labels(batch, index, truth.is_negated(schema.table, index))
            columns["is_true"] = raw_tables.build_mask_array(is_true)
        for side, x in (
            zip(SIDES, schema.descriptors, strict=True) if schema.has_descriptors else ()
        ):
            for key, index, default in (
                ("type", x.type_column, x.id_space),
                ("name", x.name_column, ""),
            ):
                values = repeat_value(default) if index is None else batch.get_strings(index)
                columns[f"{side}_{key}"] = pc.replace_substring_regex(values, r"[\s\x00]+", " ")
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    @functools.cached_property
    def _float_id_column(self) -> int | None:
        """The entity column that pandas wrote as `7.0`, if the other has plain integers."""
        table, (subject, _, object_) = self.schema.table, self.schema.roles
        for index, other in ((subject, object_), (object_, subject)) if table.sample else ():
            if table.get_profile(index).has_float_ids and table.get_profile(other).match_all(
                r"\d+"
            ):
                return index
        return None

    @functools.cached_property
    def _has_rounded_ids(self) -> bool:
        table = self.schema.table
        subjects = table.get_profile(self.schema.roles[0]).distinct if table.grid.delimiter else ()
        return any(map(re.compile(_ROUNDED_ID).fullmatch, subjects))

    def _check_rounded_ids(self, batch: Batch, columns: dict[str, pa.Array]) -> None:
        if (row := find_first(mask_matches(columns["subject"], _ROUNDED_ID))) is not None:
            raise InputError(
                f"{batch.format_location(row)}: the subject {columns['subject'][row].as_py()!r} is "
                "a long id that a spreadsheet rounded, which merges entities. Export it as text."
            )

    def _check_no_header(self, batch: Batch, columns: dict[str, pa.Array]) -> None:
        rows = np.flatnonzero(mask_members(columns["subject"], _SUBJECT_NAMES))
        for row in rows[: raw_tables.HEAD_ROW_COUNT].tolist():
            fields = [columns[role][row].as_py() for role in ROLES]
            if has_triple_names(fields, min_rating=2) and not all(x in self.labels for x in fields):
                raise InputError(
                    f"{batch.format_location(row)} resembles a header, but its position or labels "
                    "indicate data. If it is a triple, set `header=False`. Otherwise make it the "
                    "first row and set `header=True`."
                )
