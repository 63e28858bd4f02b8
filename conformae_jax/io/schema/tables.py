"""A grid with its header located, and a sample of its values."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError, suggest_near_matches
from conformae_jax.io.formats import raw_tables
from conformae_jax.io.formats.raw_tables import Batch, Grid, format_fields
from conformae_jax.io.schema.names import normalize_name

_SAMPLE_ROW_COUNT = 30_000
_SAMPLE_FIELD_COUNT = 1_000_000
TRUE_VALUES = frozenset("1 +1 1.0 + true t yes y positive pos correct wahr vrai".split())  # noqa: SIM905
FALSE_VALUES = frozenset("0 -1 0.0 -1.0 - false f no n negative neg incorrect falsch faux".split())  # noqa: SIM905
_DATE = r"(\d{4}[-/.][\d#]{1,2}[-/.][\d#]{1,2}|\d\d?[-/.]\d\d?[-/.]\d{4})([T ][\d:.+\-Z ]+)?"


@dataclasses.dataclass(frozen=True)
class Profile:
    """The non-blank sampled values of one column."""

    values: list[str]

    @functools.cached_property
    def distinct(self) -> frozenset[str]:
        """The distinct values. `7.0` counts as `7`, as pandas writes ids beside a missing value."""
        values = frozenset(self.values)
        return frozenset(x[:-2] for x in values) if self.has_float_ids else values

    @property
    def cardinality(self) -> int:
        """The number of distinct values."""
        return len(self.distinct)

    @functools.cached_property
    def has_float_ids(self) -> bool:
        """Whether every value is an integer that is written as a float."""
        return self.match_all(r"\d+\.0")

    @functools.cached_property
    def is_integer(self) -> bool:
        """Whether every value is an integer."""
        return self.match_all(r"[-+]?\d+(\.0)?")

    @functools.cached_property
    def is_number(self) -> bool:
        """Whether every value is a number, with a decimal point or a decimal comma."""
        return self.match_all(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")

    @property
    def is_fractional(self) -> bool:
        """Whether the values are numbers, and not all integers."""
        return self.is_number and not self.is_integer

    @functools.cached_property
    def is_date(self) -> bool:
        """Whether every value is a date or a timestamp."""
        return self.match_all(_DATE)

    @property
    def is_text(self) -> bool:
        """Whether there are values, and they are neither numbers nor dates."""
        return bool(self.values) and not self.is_number and not self.is_date

    @property
    def is_unique(self) -> bool:
        """Whether no value recurs."""
        return self.cardinality == len(self.values)

    @functools.cached_property
    def is_binary(self) -> bool:
        """Whether the values are one spelling of true, one of false, or both."""
        values = {value.casefold() for value in self.distinct}
        counts = (len(values & TRUE_VALUES), len(values & FALSE_VALUES))
        return max(counts) == 1 and sum(counts) == len(values)

    def match_all(self, pattern: str) -> bool:
        """Returns whether there are values, and all of them match `pattern`."""
        return bool(self.values) and all(map(re.compile(pattern).fullmatch, self.values))

    def compute_overlap(self, other: "Profile") -> float:
        """Returns the Jaccard index of the distinct values of two columns."""
        return len(self.distinct & other.distinct) / max(1, len(self.distinct | other.distinct))


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows of `grid` after row number `start`, in `width` columns.

    Attributes:
      header: The column names, or None.
      retain_rows: Whether to parse the rows once and keep them, and not once for each pass.
    """

    grid: Grid
    header: Sequence[str] | None
    start: int
    width: int
    retain_rows: bool = True

    @property
    def origin(self) -> str:
        """The name of the source in messages."""
        return self.grid.origin

    @functools.cached_property
    def names(self) -> list[str]:
        """The normalized column names, which are empty if there is no header."""
        return [normalize_name(name) for name in self.header or [""] * self.width]

    def iterate_batches(self) -> Iterator[Batch]:
        """Yields the rows in non-empty batches."""
        if self.retain_rows:
            return iter(self._batches)
        return filter(len, self.grid.read_batches(self.start, self.width))

    def release_rows(self) -> None:
        """Frees the retained rows. The sample remains."""
        vars(self).pop("_batches", None)

    @functools.cached_property
    def _batches(self) -> list[Batch]:
        return list(filter(len, self.grid.read_batches(self.start, self.width)))

    @functools.cached_property
    def sample(self) -> list[Batch]:
        """A seeded uniform sample of all the rows, as a file may be sorted by any column."""
        capacity = max(100, min(_SAMPLE_ROW_COUNT, _SAMPLE_FIELD_COUNT // max(1, self.width)))
        rng, rate = np.random.default_rng(0), 1.0
        parts: list[tuple[Batch, np.ndarray]] = []
        for batch in self.iterate_batches():
            parts.append((batch, rng.random(len(batch))))
            previous_rate = rate
            while sum((keys < rate).sum() for _, keys in parts) > capacity:
                rate /= 2
            start = -1 if rate == previous_rate else 0
            parts[start:] = [(x.select_rows(k < rate), k[k < rate]) for x, k in parts[start:]]
        return [batch for batch, _ in parts if len(batch)]

    @functools.cached_property
    def get_values(self) -> Callable[[int], list[str]]:
        """Returns the sampled fields of a column; blank ones if it has no textual form."""

        @functools.cache
        def get_values(index: int) -> list[str]:
            data_type = self.sample[0].columns[index].type
            if pa.types.is_nested(data_type) or pa.types.is_binary(data_type):
                return [""] * sum(map(len, self.sample))
            values = [x for batch in self.sample for x in batch.get_strings(index).to_pylist()]
            name = self.header and self.grid.is_typed_in and self.header[index]
            return ["" if value == name else value for value in values]  # A repeated header.

        return get_values

    @functools.cached_property
    def get_profile(self) -> Callable[[int], Profile]:
        """Returns the profile of a column."""
        return functools.cache(lambda index: Profile(list(filter(None, self.get_values(index)))))

    def drop_units_row(self, batch: Batch, columns: Sequence[int]) -> Batch:
        """Drops the row directly below the header if `columns` are blank in it, as in `,,kg`."""
        if not (self.header and self.grid.is_typed_in and batch.numbers[0] == self.start + 1):
            return batch
        is_blank = not any(batch.columns[index][0].as_py().strip() for index in columns)
        return batch.select_rows(np.arange(len(batch)) >= is_blank)

    def count_label(self, label: str, columns: Sequence[int], limit: int) -> int:
        """Counts the fields of `columns` that equal `label`, and stops once it has `limit`."""
        count = 0
        for batch in self.iterate_batches():
            for index in columns:
                count += raw_tables.mask_members(batch.get_strings(index), [label]).sum()
            if count >= limit:
                break
        return count

    def format_column(self, index: int) -> str:
        """Returns a column's name, or else its position, as `columns` accepts it."""
        name = self.header[index] if self.header else ""
        is_usable = re.fullmatch(r"[^\d\W][\w.:-]{0,60}", name) and self.names.count(
            self.names[index]
        )
        return name if is_usable == 1 else str(index + 1)

    def describe_columns(self) -> str:
        """Returns the start of a message that lists the header, or else a row."""
        fields = self.header or [self.get_values(i)[0] for i in range(min(self.width, 10))]
        noun = "" if self.header else "such as "
        return f"{self.origin} has {self.width:,} columns, {noun}{format_fields(fields)}"

    def find_column(self, column: str, parameter: str) -> int | None:
        """Returns the index of a column given by name or position, or None for `none`."""
        if re.fullmatch(r"[0-9]{1,9}", column):
            if not 1 <= int(column) <= self.width:
                raise InputError(
                    f"`{parameter}` selects column {column}, but those of {self.origin} are "
                    f"numbered from 1 to {self.width}."
                )
            return int(column) - 1
        header, key = list(self.header or ()), normalize_name(column)
        matches = [i for i, name in enumerate(header) if name == column]
        matches = matches or [i for i, name in enumerate(self.names) if name == key and header]
        if not matches and column == Dialect.NO_COLUMN:
            return None
        if len(matches) != 1:
            raise InputError(
                f"`{parameter}` selects {column!r}, but {self.origin} has {len(matches) or 'no'} "
                f"columns of that name in its header {format_fields(header)}."
                f"{suggest_near_matches(column, [name[:80] for name in header])} Positions, "
                "counted from 1, are also accepted."
            )
        return matches[0]
