"""Selects the reader of a source, from its contents and its extension."""

import re

from conformae_jax.errors import InputError
from conformae_jax.io.formats import columnar, containers, delimited, rdf, records, workbooks
from conformae_jax.io.formats.inputs import InputFile, get_source_path
from conformae_jax.io.formats.raw_tables import Grid, format_fields
from conformae_jax.io.formats.sniffing import Expectation, detect_text_format

PRIMARY_SUFFIXES = ("", ".txt", ".tsv", ".tab", ".csv", ".parquet", ".pq", *rdf.RDF_SUFFIXES)
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".srj")
# Files with these extensions are often copies of a primary file, or are not tables.
SECONDARY_SUFFIXES = (
    *(".del", ".kg", ".sif", ".psv", ".dat", ".data", ".edges", ".edgelist", ".triples", ".srx"),
    *(".xml", ".zip", ".tar", ".tgz", *_JSON_SUFFIXES, *workbooks.WORKBOOK_SUFFIXES),
)
UNSUPPORTED_SUFFIXES = (
    *(".npy", ".npz", ".pkl", ".pickle", ".pt", ".h5", ".mat", ".rds", ".feather", ".arrow"),
    *(".gexf", ".graphml", ".gml", ".gephi", ".mtx", ".7z", ".rar", ".numbers", ".sqlite"),
)
_JSON_START = rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\[\s*(?:\{\s*"|\[\s*["\d]))'


def open_grid(source: object, expectation: Expectation) -> Grid:
    """Returns the grid of a file, of a container's only table, or of an object in memory."""
    if isinstance(source, InputFile):
        members = containers.list_members(source)
        if members is None:
            return _read_file(source, expectation)
        return _read_file(select_only_table(members, source.origin, expectation), expectation)
    path = get_source_path(source)
    if path is None:
        return columnar.convert_in_memory_table(source, expectation)
    files, is_container = containers.list_inputs(path)
    if is_container and path.is_dir():
        raise InputError(f"{path} is a directory. Pass the path of one file.")
    return _read_file(select_only_table(files, str(path), expectation), expectation)


def list_tables(files: list[InputFile]) -> list[InputFile]:
    """Returns the files that may be tables, judging by their names."""
    suffixes = PRIMARY_SUFFIXES + SECONDARY_SUFFIXES
    tables = [file for file in files if file.suffix in suffixes]
    return [file for file in tables if not re.match("readme|licen[cs]e|citation", file.stem)]


def select_only_table(files: list[InputFile], origin: str, expectation: Expectation) -> InputFile:
    """Returns the only table of an archive, or the only sheet that has the expected header."""
    tables = files if len(files) == 1 else list_tables(files)
    if len(tables) > 1 and tables[0].is_sheet:
        heads = [workbooks.read_sheet(sheet).head for sheet in tables]
        has_header = [any(expectation.is_header(row) for _, row in head[:20]) for head in heads]
        # A sheet with no header may continue another, unless it is too narrow.
        widths = [max((len(row) for _, row in head), default=0) for head in heads]
        is_rival = [x or width >= 3 for x, width in zip(has_header, widths, strict=True)]
        if sum(is_rival) == 1:
            tables = [tables[is_rival.index(True)]]
    if len(tables) == 1:
        return tables[0]
    if not tables:
        raise InputError(f"{origin} contains no table: {format_fields([x.name for x in files])}.")
    raise InputError(
        f"{origin} contains several tables, {format_fields([table.name for table in tables])}. "
        f"Append the name of one to the path, as in {origin}/NAME."
    )


def _read_file(file: InputFile, expectation: Expectation) -> Grid:
    if file.is_sheet:
        return workbooks.read_sheet(file)
    if workbooks.is_workbook(file):
        return open_grid(file, expectation)
    if file.suffix in (".parquet", ".pq") or re.match(rb"PAR1[\x00-\x08\x15]", file.prefix):
        return columnar.read_parquet(file, expectation)
    if re.search(rb"<sparql\s[^>]*sparql-results", file.prefix[:1024]):
        return rdf.read_query_results(file, "srx")
    if syntax := rdf.detect_rdf_syntax(file):
        if expectation.is_entity_table:
            raise InputError(f"{file.origin} is RDF, but a table of entities is required.")
        return rdf.read_rdf(file, syntax)
    is_markup = re.match(rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml|<!doctype|<html[\s>])", file.prefix)
    if file.suffix in (*UNSUPPORTED_SUFFIXES, ".xlsx", ".zip", ".tar", ".tgz") or is_markup:
        raise InputError(
            f"Cannot read {file.origin}: its format is unsupported, or is not that of its "
            "extension; save it as TSV, CSV or Parquet."
        )
    is_tsv = re.match(rb"\s*\S[^\n]*\t", file.prefix[:4096])
    if file.suffix in _JSON_SUFFIXES or (re.match(_JSON_START, file.prefix) and not is_tsv):
        return _read_json(file, expectation)
    return delimited.read_delimited(file, detect_text_format(file, expectation))


def _read_json(file: InputFile, expectation: Expectation) -> Grid:
    encoding = expectation.dialect.encoding
    # In JSON Lines, a value ends at a line break and the next starts there, with no comma.
    is_array = file.prefix.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"[")
    if (file.suffix in (".jsonl", ".ndjson") and not is_array) or re.search(
        rb"[]}][ \t]*[\r\n]\s*[\[{]", file.prefix
    ):
        return records.read_json_lines(file, encoding)
    document = records.decode_json(b"".join(file.iterate_text(encoding)).decode(), file.origin)
    first = document[0] if isinstance(document, list) and document else document
    if isinstance(first, dict) and isinstance(first.get("head"), dict) and "results" in first:
        return rdf.read_query_results(file, "srj")
    if isinstance(first, dict) and first.keys() & {"@context", "@graph", "@id"}:
        return rdf.read_rdf(file, "jsonld")
    return records.convert_document(document, file.origin, expectation.is_entity_table)
