"""RDF files and SPARQL results, through the optional pyoxigraph."""

import collections
import dataclasses
import functools
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformae_jax.errors import InputError
from conformae_jax.io.formats import raw_tables
from conformae_jax.io.formats.inputs import InputFile
from conformae_jax.io.formats.raw_tables import Batch, Grid

RDF_SUFFIXES = (".nt", ".nq", ".ttl", ".trig", ".n3", ".rdf", ".owl", ".jsonld")
# Relative IRIs resolve against one base in every file, so that the splits share their entities.
_BASE_IRI = "file:///conformae-base/"
_REIFIES = "http://www.w3.org/1999/02/22-rdf-syntax-ns#reifies"
_N3_LOGIC = "http://www.w3.org/2000/10/swap/log#"
# The id that the parser generates, differently on each run, for an anonymous node.
_RANDOM_ID = "[0-9a-f]{24,32}"
_NODE = rb"(?:<[^<>\s]*>|_:\S+)"
_STATEMENT = rb'%s[ \t]*<[^<>\s]*>[ \t]*(?:%s|".*)[ \t]*%s?[ \t]*\.[ \t]*(?:#.*)?(?:[\r\n]|\Z)' % (
    (_NODE,) * 3
)
_LINE_LITERAL = rb'(?m)^([ \t]*%s[ \t]*<[^<>\s]*>[ \t]*)"[^\r\n]*\.[ \t]*(?=\r?$)' % _NODE
# Turtle's IRIs, comments and escapes, which may contain a quote, and then its string literals.
_TURTLE_LITERAL = (
    rb"""(?s)(<[^<>\s]*+>|#[^\r\n]*+|\\.)|(?:"{3}(?:[^"\\]++|\\.|"(?!""))*+"{3}"""
    rb"""|'{3}(?:[^'\\]++|\\.|'(?!''))*+'{3}|"(?:[^"\\\r\n]++|\\.)*+"|'(?:[^'\\\r\n]++|\\.)*+')"""
    rb"(?:@[\w-]*+)?"
)


def detect_rdf_syntax(file: InputFile) -> str | None:
    """Returns the usual extension of a file's RDF syntax, or None if the file is not RDF."""
    text = re.sub(rb"\A(?:\xef\xbb\xbf)?(?:\s++|#[^\r\n]*+)*+", b"", file.prefix)
    is_xml = bool(re.match(rb"<\?xml|<!(--|DOCTYPE)|<[\w:.-]+\s[^<>]*xmlns", text))
    if is_xml and re.search(rb"[<:]RDF[\s>]", text):
        return "rdf"
    if file.suffix in (".trig", ".n3", ".jsonld"):
        return file.suffix[1:]
    if re.match(rb"(?i)@?(prefix\s+[\w.-]*:|base)\s*<[^\s<>]*>\s*(\.|[\r\n])", text):
        return "ttl"
    if file.suffix in (".rdf", ".owl"):
        if re.search(rb"<Ontology\s|^(Prefix|Ontology)\s*[(:]", text):
            raise InputError(
                f"{file.origin} is in an OWL syntax that is not RDF. Save it as RDF/XML or Turtle."
            )
        return "rdf" if is_xml else "ttl"
    if file.suffix in RDF_SUFFIXES:
        return file.suffix[1:]
    return "nq" if re.match(_STATEMENT, text) else None


def read_rdf(file: InputFile, extension: str) -> Grid:
    """Returns the asserted triples between entities, and counts the other statements.

    An IRI is its own label, without the angle brackets. A blank node's label starts with `_:`.
    """
    syntax = _import_pyoxigraph(file).RdfFormat.from_extension(extension)
    data = file.read_bytes().removeprefix(b"\xef\xbb\xbf")
    reader = _StatementReader(data, syntax)
    try:
        try:
            batch = reader.read_statements(data)
        except (SyntaxError, MemoryError):
            if extension in ("rdf", "jsonld"):
                raise
            # After an invalid literal, the parser would also skip the triples that follow it.
            reader = _StatementReader(data, syntax)
            batch = reader.read_statements(_erase_literals(data, extension))
    except (SyntaxError, ValueError, MemoryError) as error:
        cause = getattr(error, "msg", None) or str(error)
        raise InputError(f"Cannot read {file.origin} as {syntax.name}: {cause[:300]}") from None
    table = pa.table(batch, ["subject", "predicate", "object"])

    def read_batches(*_: int) -> Iterator[Batch]:
        for index, rows in enumerate(table.to_batches(raw_tables.BATCH_ROW_COUNT)):
            numbers = np.arange(len(rows)) + index * raw_tables.BATCH_ROW_COUNT + 1
            yield Batch(f"{file.origin}, triple", rows.columns, numbers)

    counts = +reader.skipped_counts
    return Grid(file.origin, syntax.name, read_batches, table.column_names, skipped_counts=counts)


def read_query_results(file: InputFile, extension: str) -> Grid:
    """Returns the grid of SPARQL results in XML or JSON, with terms in N-Triples syntax."""
    ox = _import_pyoxigraph(file)
    syntax = ox.QueryResultsFormat.from_extension(extension)
    try:
        solutions = ox.parse_query_results(file.read_bytes().removeprefix(b"\xef\xbb\xbf"), syntax)
        if not isinstance(solutions, ox.QuerySolutions):
            raise InputError(f"{file.origin} is the result of an ASK query, and has no rows.")
        rows = [
            (number, ["" if term is None else str(term) for term in solution])
            for number, solution in enumerate(solutions, 1)
        ]
    except SyntaxError as error:
        raise InputError(f"Cannot read {file.origin} as {syntax.name}: {error.msg[:300]}") from None
    grid = raw_tables.build_row_grid(file.origin, syntax.name, rows, "result")
    return dataclasses.replace(grid, names=list(map(str, solutions.variables)))


def _import_pyoxigraph(file: InputFile) -> Any:
    try:
        import pyoxigraph
    except ImportError:
        raise InputError(
            f"Reading {file.origin} needs the RDF extra: pip install 'conformae-jax[rdf]'."
        ) from None
    return pyoxigraph


def _erase_literals(data: bytes, extension: str) -> bytes:
    """Replaces each string literal with an empty one, and preserves the line numbers."""
    if extension in ("nt", "nq"):
        return re.sub(_LINE_LITERAL, rb'\1"" .', data)
    return re.sub(_TURTLE_LITERAL, lambda x: x[1] or b'"" ' + b"\n" * x[0].count(b"\n"), data)


def _build_label_array(values: list[str]) -> pa.Array:
    """Validates the IRIs among `values`, and makes those under `_BASE_IRI` relative again."""
    labels = raw_tables.build_string_array(values)
    is_invalid = raw_tables.mask_matches(labels, r'(?s).*[\x00- <>"{}|^`\\].*')
    if (row := raw_tables.find_first(is_invalid)) is not None:
        raise ValueError(f"the IRI {values[row][:100]!r} contains an invalid character.")
    if pc.any(pc.starts_with(labels, _BASE_IRI)).as_py():
        return raw_tables.build_string_array(x.removeprefix(_BASE_IRI) or "<>" for x in values)
    return labels


class _StatementReader:
    """Converts the statements of one file to labels."""

    def __init__(self, data: bytes, syntax: Any) -> None:
        from pyoxigraph import BlankNode

        self.data, self.syntax = data, syntax
        self.skipped_counts: collections.Counter[str] = collections.Counter()
        self.blank_node_type = BlankNode
        self.blank_labels: dict[str, str] = {}
        self.anonymous_count = 0

    def read_statements(self, data: bytes) -> list[pa.ChunkedArray]:
        """Returns the subject, predicate and object columns."""
        import pyoxigraph as ox

        get_label, is_n3 = self._get_label, self.syntax == ox.RdfFormat.N3
        fields: list[str] = []
        quoting_nodes = set()  # N3 formulas, and the blank reifiers of RDF 1.2.
        for quad in self._iterate_quads(data, is_n3):
            subject, predicate, object_ = quad.subject, quad.predicate, quad.object
            if is_n3 and isinstance(quad.graph_name, ox.BlankNode):
                quoting_nodes.add(get_label(quad.graph_name))
                self.skipped_counts["skipped_quoted_triples"] += 1
            elif isinstance(object_, ox.Literal):
                self.skipped_counts["skipped_literals"] += 1
            elif isinstance(object_, ox.Triple) or (is_n3 and _N3_LOGIC in predicate.value):
                if isinstance(subject, ox.BlankNode) and predicate.value == _REIFIES:
                    quoting_nodes.add(get_label(subject))
                self.skipped_counts["skipped_quoted_triples"] += 1
            else:
                fields += (get_label(subject), predicate.value, get_label(object_))

        step = 3 * raw_tables.BATCH_ROW_COUNT
        columns = []
        for offset in range(3):
            parts = (fields[i + offset : i + step : 3] for i in range(0, len(fields), step))
            columns.append(pa.chunked_array(map(_build_label_array, parts), pa.string()))
        is_quoting = np.logical_or(
            *(raw_tables.mask_members(x, quoting_nodes) for x in columns[::2])
        )
        self.skipped_counts["skipped_quoted_triples"] += int(is_quoting.sum())
        mask = raw_tables.build_mask_array(~is_quoting)
        return [column.filter(mask) for column in columns] if is_quoting.any() else columns

    def _iterate_quads(self, data: bytes, is_n3: bool) -> Iterator[Any]:
        import pyoxigraph as ox

        # `lenient` accepts any language tag. `_build_label_array` validates the IRIs.
        parser = ox.parse(data, self.syntax, base_iri=_BASE_IRI, lenient=True)
        while True:
            try:
                yield from parser
                return
            except SyntaxError as error:
                # An error without a position is valid N3 that RDF cannot express, as a variable.
                if not is_n3 or error.lineno is not None:
                    raise
                self.skipped_counts["skipped_quoted_triples"] += 1

    def _get_label(self, node: Any) -> str:
        if not isinstance(node, self.blank_node_type):
            return node.value
        if (value := node.value) in self.blank_labels:
            return self.blank_labels[value]
        if re.search(r"^[.-]|[/:\s]|\.$", value):
            # JSON-LD and RDF/XML allow ids that an export as N-Triples could not write.
            label = f"_:hex-{value.encode().hex()}"
        elif not re.fullmatch(_RANDOM_ID, value) or value.encode() in self._written_ids:
            label = f"_:{value}"
        else:
            # The checksum distinguishes the anonymous nodes of different files.
            label = f"_:anon-{self._checksum:08x}-{self.anonymous_count}"
            self.anonymous_count += 1
        self.blank_labels[value] = label
        return label

    @functools.cached_property
    def _written_ids(self) -> set[bytes]:
        return set(re.findall(_RANDOM_ID.encode(), self.data))

    @functools.cached_property
    def _checksum(self) -> int:
        return zlib.crc32(self.data)
