"""Writes tables and RDF, with labels unchanged and no collision with generated ones."""

import contextlib
import csv
import functools
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from conformae_jax.errors import InputError
from conformae_jax.io.destinations import parse_local_path, report_write_errors

Destination = str | os.PathLike[str] | TextIO

BASE_IRI = "urn:conformae:"
RDF_TYPE = "<http://www.w3.org/1999/02/22-rdf-syntax-ns#type>"
_TRIPLE_NAMESPACES = ("entity:", "relation:", "entity:")
_FORMULA_STARTS = ("=", "+", "-", "@")
_BATCH_ROW_COUNT = 50_000

# RFC 3987, except IPv6 hosts and private-use characters: labels with those are encoded.
_CHARACTER = (
    "(?:[-A-Za-z0-9._~!$&'()*+,;=\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"
    "\U00010000-\U0001fffd\U00020000-\U0002fffd]|%[0-9A-Fa-f]{2})"
)
_IRI = (
    rf"[A-Za-z][-A-Za-z0-9+.]*:"
    rf"(?://(?:(?:{_CHARACTER}|:)*@)?{_CHARACTER}*(?::[0-9]*)?(?=[/?#]|\Z)|(?!//))"
    rf"(?:{_CHARACTER}|[:@/?])*(?:#(?:{_CHARACTER}|[:@/?])*)?"
)
# The BLANK_NODE_LABEL of N-Triples.
_NAME_START = (
    "A-Za-z0-9_\xc0-\xd6\xd8-\xf6\xf8-\u02ff\u0370-\u037d\u037f-\u1fff\u200c\u200d\u2070-\u218f"
    "\u2c00-\u2fef\u3001-\ud7ff\uf900-\ufdcf\ufdf0-\ufffd\U00010000-\U000effff"
)
_BLANK_NODE = f"_:[{_NAME_START}][-.{_NAME_START}\xb7\u0300-\u036f\u203f\u2040]*(?<!\\.)"


def find_unused_prefix(prefix: str, labels: Iterable[str]) -> str:
    """Prepends the fewest underscores to `prefix` such that none of `labels` starts with it.

    It also applies to a whole label. Letter case is ignored, as some tools ignore it.

    Example:
      >>> find_unused_prefix("concept_", ["aspirin", "concept_0"])
      '_concept_'
    """
    conflicts = [text for label in labels if prefix.casefold() in (text := label.casefold())]
    while any(rival.startswith(prefix.casefold()) for rival in conflicts):
        prefix = f"_{prefix}"
    return prefix


def write_table(
    destination: Destination,
    columns: Mapping[str, Sequence[Any] | np.ndarray],
    *,
    header: bool = True,
    spreadsheet: bool = False,
) -> None:
    """Writes columns of equal length as UTF-8 TSV, with no quoting: labels stay exactly as typed.

    Args:
      destination: A path, or an open text file.
      columns: The fields under each column's name. None makes an empty field.
      header: Whether the first row names the columns.
      spreadsheet: Writes a CSV for spreadsheets instead, in which text that one would run as a
        formula, such as `=1+1`, has an apostrophe before it. A path also gets a byte order mark.
    """
    body = zip(*columns.values(), strict=True)
    rows = itertools.chain([tuple(columns)] if header else [], body)
    with _open_destination(destination, "utf-8-sig" if spreadsheet else "utf-8") as file:
        if spreadsheet:
            # Quotes keep a label in one field also where the locale splits at semicolons.
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            writer.writerows(map(_escape_formula, row) for row in rows)
            return
        while batch := list(itertools.islice(rows, _BATCH_ROW_COUNT)):
            file.write(_format_tsv(batch))


def write_array(destination: str | os.PathLike[str], array: np.ndarray) -> None:
    """Writes a `.npy` file. Unlike `np.save`, it reports the cause of a failed write."""
    path, array = parse_local_path(destination), np.asarray(array, order="C")
    with report_write_errors(path), path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)


def write_ntriples(
    destination: Destination,
    triples: Iterable[Sequence[str]],
    memberships: Iterable[Sequence[str]] = (),
    *,
    base: str = BASE_IRI,
) -> None:
    """Writes triples and concept memberships as N-Triples.

    A label that is an IRI or a blank node stays as it is. Any other is percent-encoded after
    `base` and `entity:` or `relation:`.

    Args:
      destination: A path, or an open text file.
      triples: (subject, relation, object) labels.
      memberships: (entity, concept) labels, written with `rdf:type`. Concepts go under `base` and
        `concept:`, with underscores before that word if an entity already has that prefix.
      base: The start of the IRIs that are made from labels.
    """
    terms = TermFormatter(base)
    format_term = functools.cache(terms.format_term)
    with _open_destination(destination, "utf-8") as file:
        file.writelines(
            " ".join(map(format_term, _TRIPLE_NAMESPACES, triple)) + " .\n" for triple in triples
        )
        members = [(format_term("entity:", entity), concept) for entity, concept in memberships]
        namespace = terms.find_concept_namespace()
        file.writelines(
            f"{entity} {RDF_TYPE} {terms.build_iri(namespace, concept)} .\n"
            for entity, concept in members
        )


class TermFormatter:
    """Formats labels as the terms of N-Triples, as `write_ntriples` describes."""

    def __init__(self, base: str = BASE_IRI) -> None:
        self._base, self._is_iri = base, re.compile(_IRI).fullmatch
        self._used_suffixes: set[str] = set()
        if not self._is_iri(f"{base}entity:"):
            raise InputError(f"`base={base}` must be an IRI prefix, such as https://example.org/.")

    def build_iri(self, namespace: str, label: str) -> str:
        """Returns the IRI of `label`, percent-encoded after the base and `namespace`."""
        return f"<{self._base}{namespace}{urllib.parse.quote(label, safe='')}>"

    def format_term(self, namespace: str, label: str) -> str:
        """Returns the term of a label in the namespace `entity:` or `relation:`."""
        if namespace == "entity:" and re.fullmatch(_BLANK_NODE, label):
            return label
        if not self._is_iri(label):
            return self.build_iri(namespace, label)
        if label.startswith(self._base):
            self._used_suffixes.add(label.removeprefix(self._base))
        return f"<{label}>"

    def find_concept_namespace(self) -> str:
        """Returns a namespace that none of the terms so far is in."""
        return find_unused_prefix("concept:", self._used_suffixes)


@contextlib.contextmanager
def _open_destination(destination: Destination, encoding: str) -> Iterator[TextIO]:
    if isinstance(destination, str | os.PathLike):
        path = parse_local_path(destination)
        with report_write_errors(path), path.open("w", encoding=encoding, newline="") as file:
            yield file
    else:
        yield destination


def _format_tsv(rows: list[tuple[Any, ...]]) -> str:
    lines = ["\t".join(["" if field is None else str(field) for field in row]) for row in rows]
    text = "\n".join(lines) + "\n"
    if "\r" in text or text.count("\t") + text.count("\n") != len(rows) * len(rows[0]):
        invalid = next(field for row in rows for field in row if re.search("[\t\r\n]", str(field)))
        raise InputError(f"{invalid!r} contains a tab or a line break, which is invalid in TSV.")
    return text


def _escape_formula(field: Any) -> Any:
    is_formula = isinstance(field, str) and field.lstrip().startswith(_FORMULA_STARTS)
    return f"'{field}" if is_formula else field
