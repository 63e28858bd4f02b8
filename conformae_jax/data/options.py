"""Sources and options for reading a graph. Standard library only, as `--help` imports it."""

import codecs
import dataclasses
import os
from collections.abc import Iterable
from typing import Any, ClassVar, Protocol

from conformae_jax.errors import InputError

DELIMITER_NAMES = {
    "\\t": "\t",
    "tab": "\t",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "space": " ",
}


class ColumnarTable(Protocol):
    """A data frame or a pyarrow table, typed without importing either library."""

    @property
    def columns(self) -> Any: ...  # noqa: D102


# A path, a table, or an array or other iterable of rows. Names and types may also be a mapping.
TableSource = str | os.PathLike[str] | ColumnarTable | Iterable[Any]
TripleSource = str | os.PathLike[str] | ColumnarTable | Iterable[Iterable[Any]]


def define_option(default: Any, help_text: str, **limits: Any) -> Any:
    """Returns a dataclass field with the help text and limits from which its flag is derived."""
    return dataclasses.field(default=default, metadata={"help": help_text, **limits})


def _convert_to_tuple(values: Any) -> tuple[str, ...]:
    """Converts a list from a flag, JSON or Python. A single string is one value."""
    return (values,) if isinstance(values, str) else tuple(str(value) for value in values or ())


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The format of a table of triples. An option that is None is inferred from the file."""

    # In `columns` and `truth_column`, a column that the table does not have.
    NO_COLUMN: ClassVar[str] = "none"

    header: bool | None = define_option(
        None,
        "Whether the first row names the columns (--header) or is data (--noheader). "
        "Needed only where the file is ambiguous.",
    )
    columns: tuple[str, ...] | None = define_option(
        None,
        "The subject, relation and object columns, by name or by position counted from 1, "
        "such as drug,action,gene or 1,3,2. For an edge list, the relation is none.",
    )
    delimiter: str | None = define_option(
        None,
        "The character between fields, or tab, comma, semicolon, pipe or space. "
        "By default whichever of these the file uses.",
    )
    encoding: str = define_option("utf-8", "The encoding of text files, such as cp1252 or utf-16.")
    truth_column: str | None = define_option(
        None,
        "The column that labels each row as true or false, by name or position, or none. "
        "Needed only where the file is ambiguous.",
    )

    def __post_init__(self) -> None:
        if self.truth_column is not None:
            object.__setattr__(self, "truth_column", str(self.truth_column))
        columns = _convert_to_tuple(self.columns)
        object.__setattr__(self, "columns", columns or None)
        if columns and (len(columns) != 3 or len(set(columns)) != 3):
            raise InputError(
                f"`columns={','.join(columns)}` must list three different columns: "
                "the subject, the relation and the object."
            )
        if self.delimiter is not None:
            delimiter = DELIMITER_NAMES.get(self.delimiter, self.delimiter)
            if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
                raise InputError(
                    f"`delimiter={self.delimiter!r}` must be one ASCII character other than a "
                    "quote or a line break, or one of tab, comma, semicolon, pipe and space."
                )
            object.__setattr__(self, "delimiter", delimiter)
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise InputError(
                f"`encoding={self.encoding}` is unknown. Try utf-8, cp1252 or utf-16."
            ) from None


@dataclasses.dataclass(frozen=True)
class SplitOptions:
    """How to hold out the validation and test splits that a graph lacks."""

    valid_fraction: float | None = define_option(
        None,
        "The fraction of triples held out for validation. By default a tenth, but at most 10,000 "
        "triples, and fewer beyond 500,000 entities.",
    )
    test_fraction: float | None = define_option(
        None, "The fraction of triples held out for the test; by default as many as for validation."
    )
    test_relations: tuple[str, ...] = define_option(
        (), "Test on these relations only; --test_fraction is then a fraction of their triples."
    )
    keep_mirrors: bool | None = define_option(
        None,
        "Keep a triple in the same split as its mirror, under its own relation or an inverse one, "
        "so that neither leaks the other. On by default, unless the graph has a given split.",
    )
    split_seed: int = define_option(0, "The seed of the split.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "test_relations", _convert_to_tuple(self.test_relations))
        for name in ("valid_fraction", "test_fraction"):
            fraction = getattr(self, name)
            if fraction is not None and not 0 <= fraction < 1:
                raise InputError(f"`{name}={fraction}` must be at least 0 and less than 1.")
        if (self.valid_fraction or 0) + (self.test_fraction or 0) >= 1:
            raise InputError(
                f"`valid_fraction={self.valid_fraction}` and `test_fraction={self.test_fraction}` "
                "leave no training triples. Their sum must be less than 1."
            )
        if self.split_seed < 0:
            raise InputError(f"`split_seed={self.split_seed}` must be at least 0.")

    @property
    def trains_on_all(self) -> bool:
        """Whether no triple is held out."""
        return self.valid_fraction == 0 and self.test_fraction == 0


DEFAULT_DIALECT = Dialect()
DEFAULT_SPLIT = SplitOptions()
