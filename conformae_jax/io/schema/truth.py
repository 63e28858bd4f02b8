"""Finds and parses the column that labels each row as true or false."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow.compute as pc

from conformae_jax.errors import InputError
from conformae_jax.io.formats.raw_tables import Batch, find_first, mask_members
from conformae_jax.io.schema import names as vocabulary
from conformae_jax.io.schema.tables import FALSE_VALUES, TRUE_VALUES, Table

_TRUTH_VALUES = TRUE_VALUES | FALSE_VALUES


def find_truth_column(table: Table, used: Collection[int]) -> int | None:
    """Returns the column, outside `used`, whose name or position marks it as the truth label."""
    columns = [index for index in range(table.width) if index not in used]
    if not any(table.names):
        is_last = table.width - 1 in columns and (table.width == 4 or len(columns) == 1)
        is_binary = is_last and table.get_profile(table.width - 1).is_binary
        return table.width - 1 if is_binary and table.width > 2 else None
    has_relation = not set(table.names).isdisjoint(vocabulary.STRONG_RELATION_NAMES)
    matches = []
    for index in columns:
        name = table.names[index]
        if vocabulary.TRUTH_NAME.fullmatch(name) or is_negated(table, index):
            profile = table.get_profile(index)
            count = sum(value.casefold() in _TRUTH_VALUES for value in profile.values)
            # Beside a relation, a few other values are errors in a truth label, not classes.
            is_mostly_binary = 2 * count > len(profile.values) and (has_relation or profile.is_text)
            is_blank = not profile.values and is_negated(table, index)
            if profile.is_binary or is_mostly_binary or is_blank:
                matches.append(index)
    relation_names = [name for name in table.names if name in vocabulary.RELATION_NAMES]
    for index in matches:
        is_only_relation = relation_names == [table.names[index]] and len(columns) == 1 + sum(
            not table.get_profile(i).is_text
            or bool(vocabulary.METADATA_NAME.fullmatch(table.names[i]))
            for i in columns
            if i != index
        )
        if is_only_relation and table.get_profile(index).distinct == {"0", "1"}:
            column = table.format_column(index)
            raise InputError(
                f"{table.describe_columns()}, and the values 0 and 1 of {column!r} may be truth "
                f"labels or relation ids. If 0 marks a negative edge, set `truth_column={column}`. "
                "If they are relations, set `truth_column=none`."
            )
    if len(matches) > 1:
        raise InputError(
            f"{table.origin} has several truth labels, {list(map(table.format_column, matches))}. "
            "Set `truth_column` to the one that marks the negative rows."
        )
    return matches[0] if matches else None


def is_negated(table: Table, index: int) -> bool:
    """Returns whether a true value in a column denies its row, as KGX's `negated` does."""
    return bool(vocabulary.NEGATION_NAME.fullmatch(table.names[index]))


def check_binary_columns(table: Table, used: Collection[int]) -> None:
    """Raises if one column outside `used` may be a truth label. Several are attributes."""
    matches = []
    for index in range(table.width):
        if index not in used and not (table.names[index] and _is_flag(table.names[index])):
            profile = table.get_profile(index)
            is_index = index == 0 and profile.is_unique and not table.names[index]
            if profile.cardinality == 2 and profile.is_binary and not is_index:
                matches.append(index)
        if len(matches) > 1:
            return
    if matches:
        column, values = table.format_column(matches[0]), table.get_profile(matches[0]).distinct
        raise InputError(
            f"{table.origin}: column {column!r} has only the values {sorted(values)}, so it may "
            f"label some rows as negative. If it does, set `truth_column={column}`. If every row "
            "is a fact, set `truth_column=none`."
        )


def _is_flag(name: str) -> bool:
    return bool(vocabulary.FLAG_NAME.fullmatch(name)) and not re.search("valid$", name)


def parse_truth_labels(batch: Batch, index: int, is_negation: bool) -> np.ndarray:
    """Returns whether each row is a fact."""
    values = pc.utf8_lower(batch.get_strings(index))
    is_true = mask_members(values, TRUE_VALUES)
    is_false = mask_members(values, [*FALSE_VALUES, *([""] if is_negation else [])])
    if (row := find_first(~is_true & ~is_false)) is not None:
        raise InputError(
            f"{batch.format_location(row)}: the truth label {values[row].as_py()[:40]!r} in column "
            f"{index + 1} is neither true (1, true, yes) nor false (0, -1, false, no). Correct "
            "it or, if that column marks no negative rows, set `truth_column=none`."
        )
    return is_false if is_negation else is_true
