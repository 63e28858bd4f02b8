"""Locates the header of a table of triples, and the rows of titles and comments above it."""

import logging
import re
from collections.abc import Container, Sequence

from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError
from conformae_jax.io.formats.raw_tables import Grid, Row, format_fields
from conformae_jax.io.formats.sniffing import find_modal_length, is_comment
from conformae_jax.io.schema import names as vocabulary
from conformae_jax.io.schema.tables import Profile, Table

logger = logging.getLogger(__name__)

MAX_TITLE_ROW_COUNT = 50
_MAX_SEARCHED_FIELD_COUNT = 20_000


def count_filled(fields: Sequence[str]) -> int:
    """Returns the number of non-blank fields."""
    return sum(map(bool, fields))


def _measure_width(fields: Sequence[str]) -> int:
    return max((index + 1 for index, field in enumerate(fields) if field), default=0)


def build_table(
    grid: Grid, index: int, has_header: bool, min_width: int, retain_rows: bool = True
) -> Table:
    """Returns the table that starts at row `index` of the head, which is its header or data."""
    if grid.names is not None:
        header = list(grid.names) if any(grid.names) else None
        return Table(grid, header, 0, len(grid.names), retain_rows)
    number, fields = grid.head[index]
    rows = [row for _, row in grid.head[index + has_header :]]
    if not has_header:
        length = find_modal_length([len(row) for row in rows], max(3, min_width))
        width = max(min_width, *(_measure_width(row) for row in rows if len(row) == length))
        return Table(grid, None, number - 1, width, retain_rows)
    # R omits the name of the column of row numbers.
    if rows and all(row[0].isdecimal() and _measure_width(row) == len(fields) + 1 for row in rows):
        fields = (
            ["", *fields]
            if rows[0][0] == "1" and Profile([x[0] for x in rows]).is_unique
            else fields
        )
    width = max(min_width, _measure_width(fields))
    return Table(grid, [*fields, *[""] * width][:width], number, width, retain_rows)


def has_triple_names(fields: Sequence[str], min_rating: int = 1) -> bool:
    """Returns whether fields name some columns of a triple or, with `min_rating=2`, all three."""
    return _rate_names(fields) >= min_rating


def _rate_names(fields: Sequence[str]) -> int:
    """Returns 2 for the usual names of all three columns, 1 for some names, and otherwise 0."""
    if count_filled(fields) < 2:
        return 0
    names = list(map(vocabulary.normalize_name, fields))
    pairs = vocabulary.find_column_pairs(names)
    is_specific = any(pair.tier < vocabulary.GENERIC_TIER for pair in pairs)
    if is_specific and not set(names).isdisjoint(vocabulary.RELATION_NAMES):
        return 2
    has_relation = not set(names).isdisjoint(vocabulary.STRONG_RELATION_NAMES)
    is_sparql = all(re.fullmatch(r"\?\w+|", field) for field in fields)
    return int(bool(pairs) or has_relation or is_sparql or vocabulary.is_generated_header(fields))


def locate_triple_header(
    grid: Grid, dialect: Dialect, labels: Container[str], *, is_query: bool, retain_rows: bool
) -> Table:
    """Returns the table below any titles. `labels` are known to be data."""
    min_width = 3 if is_query else 2
    if grid.names is not None:
        return build_table(grid, 0, True, min_width, retain_rows)
    head = grid.head
    if not any(field.strip(",;| ") for _, fields in head for field in fields):
        raise InputError(f"{grid.origin} is empty.")
    if max(len(fields) for _, fields in head) < 2:
        raise InputError(
            f"{grid.origin}, line {head[0][0]}: expected 3 columns but found "
            f"{format_fields(head[0][1])}. Separate the fields by tabs, commas, semicolons or "
            "pipes, or set `delimiter`."
        )
    first = _count_title_rows(grid)
    index = None if dialect.header is False else _find_named_header(head, dialect, labels, first)
    if index is not None and index >= first:
        has_header = _confirm_numbered_header(grid, index, dialect)
        return build_table(grid, index, has_header, min_width, retain_rows)
    selects_names = any(not x.isdecimal() and x != Dialect.NO_COLUMN for x in dialect.columns or ())
    if index is None and dialect.header is not False and (dialect.header or selects_names):
        width = min(3, find_modal_length([count_filled(row) for _, row in head], 3))
        index = next((i for i, (_, row) in enumerate(head) if count_filled(row) >= width), 0)
        while index + 1 < first or (index < first and _is_prose(head[index][1])):
            index += 1
    elif index is None and dialect.header is None and _is_above_numbers(head[first:], labels):
        index = first
    if index is not None:
        return build_table(grid, index, True, min_width, retain_rows)
    titles = [row for _, row in head[:first] if not is_comment(row)]
    if titles and not (dialect.header is False and titles[0][0].isdecimal()):
        logger.warning("%s: skipped the title %s.", grid.origin, format_fields(titles[0]))
    return build_table(grid, first, False, min_width, retain_rows)


def _is_prose(fields: Sequence[str]) -> bool:
    return count_filled(fields) < 2 or len(" ".join(fields).split()) > 2 * len(fields)


def _count_title_rows(grid: Grid) -> int:
    """Counts the leading comments, and the narrow rows that a blank row separates from the rest."""
    head = grid.head
    if not grid.is_typed_in:
        return 0
    width = find_modal_length([count_filled(row) for _, row in head[len(head) // 2 :]], 3)
    count = 0
    for index, (number, fields) in enumerate(head[:-1]):
        is_narrow = count_filled(fields) < width
        if not is_narrow and not is_comment(fields):
            break
        is_count = index == 0 and fields[0].isdecimal() and count_filled(fields) == 1
        is_remark = is_comment(fields) or fields[0].startswith(("#", "%"))
        is_separated = head[index + 1][0] > number + 1
        is_isolated = not any(
            _find_recurring(row, head[index + 1 :]) for _, row in head[: index + 1]
        )
        if ((is_count or is_remark) and count == index) or (is_separated and is_isolated):
            count = index + 1
    return count


def _find_recurring(fields: Sequence[str], rows: Sequence[Row]) -> set[str]:
    return set(fields).intersection(x for _, row in rows if row != fields for x in row) - {""}


def _find_named_header(
    head: Sequence[Row], dialect: Dialect, labels: Container[str], first: int
) -> int | None:
    """Returns the index of the row of column names, if only titles are above it."""
    selected = {vocabulary.normalize_name(x) for x in dialect.columns or () if not x.isdecimal()}
    selected -= {Dialect.NO_COLUMN}
    width = find_modal_length([count_filled(row) for _, row in head[first:]], 3)
    title_width, field_count, candidate = 0, 0, None
    for index, (_, fields) in enumerate(head[: first + MAX_TITLE_ROW_COUNT]):
        if field_count > _MAX_SEARCHED_FIELD_COUNT or title_width >= max(width, len(fields)):
            break
        field_count += len(fields)
        if selected and selected <= set(map(vocabulary.normalize_name, fields)):
            return index
        rating = _rate_names(fields) if count_filled(fields) > title_width else 0
        is_last_comment = index == first - 1 and count_filled(fields) >= width
        is_eligible = is_last_comment or (index >= first and (rating == 2 or title_width < width))
        if rating and is_eligible:
            is_forced = dialect.header and (rating == 2 or index == first)
            if is_forced or not _is_data_row(fields, head[index + 1 :], labels, rating):
                if index >= first:
                    return index
                candidate = index
        if index >= first:
            title_width = max(title_width, count_filled(fields))
    return candidate


def _is_data_row(
    fields: Sequence[str], later_rows: Sequence[Row], labels: Container[str], rating: int
) -> bool:
    """Returns whether a row of column names, such as `h r t` or `e1 likes e2`, resembles data."""
    if vocabulary.is_generated_header(fields) and "0" in fields:
        return False
    recurring = _find_recurring(fields, later_rows) | {x for x in fields[:20] if x and x in labels}
    if rating == 2:
        return len(recurring) >= 2 or any(len(field) == 1 for field in recurring)
    if not later_rows or list(fields) == ["a", fields[1], "b"]:
        return True
    if _is_above_numbers([(0, list(fields)), *later_rows], labels):
        return False

    def get_shape(field: str) -> str:
        return re.sub(r"\d+|(?<![^\W_])[^\W\d_]$", "0", field)

    shapes = {get_shape(x) for _, row in later_rows if row != fields for x in row[:20]}
    return bool(recurring) or any(get_shape(field) in shapes for field in fields[:20] if field)


def _is_above_numbers(rows: Sequence[Row], labels: Container[str]) -> bool:
    """Returns whether the first row has a word above a column of numbers, and no known label."""
    fields, later_rows = rows[0][1][:20], [row for _, row in rows[1:]]
    if len(later_rows) < 2 or _find_recurring(fields, rows[1:]) or any(x in labels for x in fields):
        return False
    for index, field in enumerate(fields):
        column = Profile([row[index] for row in later_rows if len(row) > index and row[index]])
        is_word = re.fullmatch(r"[^\d]+", field) and len(column.values) >= 2
        if is_word and (column.is_number or column.is_date):
            return True
    return False


def _confirm_numbered_header(grid: Grid, index: int, dialect: Dialect) -> bool:
    """Returns False if a row `0 1 2` is data, and raises if it may be either. Otherwise True."""
    number, fields = grid.head[index]
    if dialect.header or fields[0] != "0" or not vocabulary.is_generated_header(fields):
        return True
    rows = [row[: count_filled(fields)] for _, row in grid.head[index:]]
    if not grid.is_typed_in or len(rows) == 1:
        return False
    if not Profile([x for row in rows for x in row if x]).match_all(r"-?\d{1,18}(\.\d+)?"):
        return True
    edges = [[float(x or 0) for x in row] for row in rows]
    if index > 0 or grid.delimiter == " " or (len(edges[0]) == 2 and edges == sorted(edges)):
        return False
    raise InputError(
        f"{grid.origin}, line {number}: {format_fields(fields)} may be the default header of "
        "pandas or a row of ids. Set `header=True` if it is a header, or `header=False`."
    )


def check_first_row(table: Table, columns: Sequence[int], labels: Container[str]) -> None:
    """Raises if the first row of a table that was read without a header may be one."""
    batch = next(table.iterate_batches())
    first = [batch.get_strings(index)[0].as_py() for index in columns]
    if {"", "?"} & set(first) or (not labels and sum(map(len, table.sample)) == 1):
        return
    copy_count = sum(row[: table.width] == table.grid.head[0][1] for _, row in table.grid.head)
    limit = max(1, copy_count) + 1

    def is_recurring(label: str, indices: Sequence[int]) -> bool:
        if label in labels or Profile([label]).is_number:
            return True
        return table.count_label(label, indices, limit) >= limit

    if len(columns) == 3 and is_recurring(first[1], columns[1:2]):
        return
    sides = [columns[0], columns[-1]]
    recurs = [is_recurring(label, sides) for label in (first[0], first[-1])]
    # A graph may have an entity `Gene`, and still the header `Drug, Relation, Gene`.
    is_named = min(map(len, first)) > 1 and not re.search(r"\d", "".join(first))
    is_named = is_named and has_triple_names(first)
    if not (all(recurs) and len(columns) == 3 if is_named else any(recurs)):
        evidence = "it has column names" if is_named else "its labels do not recur"
        raise InputError(
            f"{batch.format_location(0)}: {format_fields(first)} may be a header, as {evidence}. "
            "Set `header=True` if it is one (and `columns` if the order is not "
            "subject, relation, object), or `header=False` if it is data."
        )
