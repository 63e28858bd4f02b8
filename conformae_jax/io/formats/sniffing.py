"""Infers the delimiter and the quoting of a text."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Container, Sequence

from conformae_jax.data.options import DELIMITER_NAMES, Dialect
from conformae_jax.errors import InputError
from conformae_jax.io.formats import delimited
from conformae_jax.io.formats.delimited import TextFormat
from conformae_jax.io.formats.inputs import InputFile
from conformae_jax.io.formats.raw_tables import HEAD_ROW_COUNT

Rows = list[list[str]]

_DELIMITERS = ("\t", ",", ";", "|")
_SCORED_ROW_COUNT = 20
_QUOTED_TSV_FIELD = re.compile(
    rf'(?<![^\t\n]) *+"({delimited.QUOTED_CONTENT})" *+(?![^\t\n])'.encode()
)


@dataclasses.dataclass(frozen=True)
class Expectation:
    """What the caller knows of a table before it is read.

    Attributes:
      dialect: The user's overrides.
      min_width: The fewest columns that the table can have.
      is_header: Returns whether fields are the column names of such a table.
      existing_labels: Labels that are known to be data.
      is_entity_table: Whether each row describes an entity, and is not a triple.
    """

    dialect: Dialect
    min_width: int
    is_header: Callable[[Sequence[str]], bool]
    existing_labels: Container[str] = ()
    is_entity_table: bool = False

    def has_existing_label(self, fields: Sequence[str]) -> bool:
        """Returns whether any of `fields` is known to be data."""
        return any(field in self.existing_labels for field in fields)


def is_comment(fields: Sequence[str]) -> bool:
    """Returns whether a row above the data is a comment. `#tag` and `%share` may be labels."""
    return bool(re.match(r"(#+|%+)(\s|$)", fields[0]))


def find_modal_length(lengths: Sequence[int], target: int) -> int:
    """Returns the most frequent of `lengths`; in a tie, the nearest to `target`."""
    counts = collections.Counter(lengths)
    return max(counts, key=lambda x: (counts[x], -abs(x - target), x), default=0)


def detect_text_format(file: InputFile, expectation: Expectation) -> TextFormat:
    """Infers what the dialect leaves unset."""
    encoding = expectation.dialect.encoding
    chunks = (chunk for _, chunk in delimited.iterate_chunks(file, TextFormat(encoding=encoding)))
    sample = list(itertools.islice((chunk for chunk in chunks if not chunk.isspace()), 2))
    directive = re.match(rb'"?sep=([,;|\t])"?\n', sample[0]) if sample else None
    delimiter = expectation.dialect.delimiter or (directive and directive[1].decode())
    delimiter = delimiter or _select_delimiter(sample, expectation, file.origin)
    is_quoted = delimiter != "\t" or _is_fully_quoted(sample) or _has_csv_quoting(file, encoding)
    return TextFormat(delimiter, is_quoted, encoding)


def _split_sample(sample: list[bytes], delimiter: str, is_quoted: bool = True) -> Rows:
    return [fields for _, fields in delimited.split_head(sample, TextFormat(delimiter, is_quoted))]


def _select_delimiter(sample: list[bytes], expectation: Expectation, origin: str) -> str:
    """Returns the delimiter that gives a header, or else the most rows of one length."""
    lines = [fields[0] for fields in _split_sample(sample, "\0", is_quoted=False)]
    min_width = expectation.min_width

    def get_width(rows: Rows) -> int:
        return find_modal_length([len(row) for row in rows if len(row) >= min_width], 3)

    def score_header(rows: Rows) -> int:
        candidates = (row for row in rows[:_SCORED_ROW_COUNT] if len(row) >= min_width)
        return any(map(expectation.is_header, candidates))

    def score_regularity(rows: Rows) -> int:
        return [len(row) for row in rows].count(get_width(rows))

    def score_labels(rows: Rows) -> int:
        row_count = HEAD_ROW_COUNT if expectation.is_entity_table else _SCORED_ROW_COUNT
        wide_rows = (row for row in rows[:row_count] if len(row) >= min_width)
        return sum(map(expectation.has_existing_label, wide_rows))

    def score_punctuation(rows: Rows) -> int:
        return -sum(x.startswith('"') or x.endswith((",", ";")) for row in rows for x in row)

    rows = {key: _split_sample(sample, key) for key in _DELIMITERS}
    rows["\t"] = max(rows["\t"], _split_sample(sample, "\t", False), key=score_regularity)
    if max(map(score_regularity, rows.values())) * 2 < len(lines) and min_width > 1:
        spaced_rows = list(itertools.dropwhile(is_comment, _split_sample(sample, " ")))
        spaced_rows = [row[:-1] if row[-1] == "" else row for row in spaced_rows]
        # The first row may be a count. Labels that contain spaces give rows of different lengths.
        is_regular = score_regularity(spaced_rows[1:]) == len(spaced_rows[1:])
        has_header = any(score_header(x) for x in rows.values())
        if is_regular and get_width(spaced_rows) and not has_header:
            return " "

    scores = [score_regularity, score_labels][:: -1 if expectation.is_entity_table else 1]
    best = [key for key in _DELIMITERS if get_width(rows[key])] or ["\t"]
    for score_rows in (score_header, *scores, score_punctuation):
        if len(best) > 1:
            values = {key: score_rows(rows[key]) for key in best}
            best = [key for key in best if values[key] == max(values.values())]
    if best[0] == "\t" or all(rows[key] == rows[best[0]] for key in best):
        return best[0]
    # A comma in a label is followed by a space, and triples have at least three columns.
    text = "\n".join(lines)
    unspaced = [key for key in best if f"{key} " not in text] or best
    wide = [key for key in best if get_width(rows[key]) >= 3 and not expectation.is_entity_table]
    if len(candidates := set(unspaced) & set(wide or best)) == 1:
        return candidates.pop()
    names = {character: name for name, character in DELIMITER_NAMES.items()}
    options = " or ".join(f"`delimiter={names[key]}`" for key in best)
    remedy = "Add a header" if expectation.is_entity_table else f"Set {options}, or add a header"
    raise InputError(
        f"{origin}: both {' and '.join(f'{names[key]}s' for key in best)} split every row, such "
        f"as {lines[0][:80]!r}. {remedy}."
    )


def _is_fully_quoted(sample: list[bytes]) -> bool:
    """Returns whether a TSV quotes every field below its first row that is not a number."""
    rows = _split_sample(sample, "\t", is_quoted=False)
    if len(rows) > 1 and len(rows[0]) > 1 and not any('"' in field for field in rows[0]):
        rows = rows[1:]
    texts = [x for row in rows for x in row if not re.fullmatch(r"[-\d.]*|NA|TRUE|FALSE", x)]
    return bool(texts) and all(re.fullmatch(r'"(?:[^"]|"")*+"', text) for text in texts)


def _has_csv_quoting(file: InputFile, encoding: str) -> bool:
    """Returns whether a TSV quotes as Excel and pandas do. Otherwise its quotes are text.

    Those programs enclose every field that contains a quote, which they double, a tab or a line
    break. Excel also encloses every field that contains the locale's list separator.
    """
    if not any(b'"' in block for block in file.iterate_text(encoding)):
        return False
    has_escape, separators = False, {b",", b";"}
    try:
        for _, chunk in delimited.iterate_chunks(file, TextFormat("\t", True, encoding)):
            unquoted_text = _QUOTED_TSV_FIELD.sub(b"", chunk)
            if b'"' in unquoted_text:
                return False
            separators = {x for x in separators if x not in unquoted_text}
            for match in _QUOTED_TSV_FIELD.finditer(chunk):
                if b"\n" in match[1] and _spans_whole_rows(match):
                    return False
                has_escape = has_escape or bool(re.search(rb'["\t\n]', match[1]))
                separators = {x for x in separators if x in match[1]}
    except delimited.RowBoundaryError:
        return False
    return has_escape or bool(separators)


def _spans_whole_rows(match: re.Match[bytes]) -> bool:
    """Returns whether a quoted field is two stray quotes in rows of equal length."""
    chunk = match.string
    text = chunk[chunk.rfind(b"\n", 0, match.start()) + 1 : chunk.find(b"\n", match.end())]
    tab_counts = {line.count(b"\t") for line in text.split(b"\n") if line}
    return b"\t" in match[1] and len(tab_counts) == 1
