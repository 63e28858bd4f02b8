import csv
import gzip
import io
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError
from conformae_jax.io.formats import inputs
from conformae_jax.io.tables import read_labels, read_queries, read_triples

ROWS = [
    ("aspirin", "treats", "head ache"),
    ("NA", "r", "null"),
    ("nan", "r", "None"),
    ("007", "r", "7"),
    ("7.0", "r", "1e3"),
    ("Smith, J", "works at", "ACME; Inc"),
    ('the 5" disk', "treats", "Zoë"),
    ("Paris", "isa", "paris"),
    ("東京", "ISA", "🙂"),
    ("=1+1", "r_inverse", "<script>"),
]


def format_text(rows=ROWS, delimiter="\t", end="\n", **options):
    if delimiter == "\t" and not options:
        return "".join("\t".join(row) + end for row in rows)
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=end, **options).writerows(rows)
    return file.getvalue()


def read_rows(source, existing_labels=(), **dialect):
    table = read_triples(source, Dialect(**dialect), existing_labels)
    return [tuple(row.values()) for row in table.to_pylist()]


HEADER = ("head", "relation", "tail")
VARIANTS = {
    "tabs": format_text(),
    "commas": format_text(delimiter=","),
    "semicolons": format_text(delimiter=";"),
    "all quoted": format_text(delimiter=",", quoting=csv.QUOTE_ALL),
    "all quoted, with tabs": format_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "spaces around quotes": format_text(delimiter=",", quoting=csv.QUOTE_ALL).replace(
        '","', '" , "'
    ),
    "byte order mark": "\ufeff" + format_text(),
    "CRLF": format_text(end="\r\n"),
    "CR": format_text([HEADER, *ROWS], ",", "\r"),
    "blank rows": "\n" + format_text(end="\n\n"),
    "rows of spaces": format_text(end="\n  \n"),
    "rows of empty fields": format_text(delimiter=",", end="\n,,\n"),
    "no last newline": format_text().rstrip(),
    "gzip": gzip.compress(format_text().encode()),
    "spaces around fields": format_text().replace("\t", " \t "),
    "trailing delimiters": format_text(delimiter=";", end=";;\n"),
    "empty margin": format_text([("", *row) for row in ROWS], ","),
    "header": format_text([HEADER, *ROWS]),
    "upper case header": "\ufeff" + format_text([("SUBJECT", "Predicate", "OBJECT"), *ROWS], ","),
    "other order": format_text(
        [("Source", "Target", "Type"), *((s, o, r) for s, r, o in ROWS)], ";"
    ),
    "title": "Drug links, 2024\n\n" + format_text([HEADER, *ROWS], ","),
    "padded title": "Drug links;;\r\n;;\r\n" + format_text([HEADER, *ROWS], ";", "\r\n"),
    "comments above": "# one, two, three\n# four\n" + format_text([HEADER, *ROWS], ","),
    "index": format_text([("", *HEADER), *((str(i), *row) for i, row in enumerate(ROWS))], ","),
    "weight": format_text([(*HEADER, "weight"), *((*row, "0,5") for row in ROWS)], ";"),
    "notes": format_text([(*HEADER, "source"), *((*row, "two\nlines") for row in ROWS)], ","),
    "two files in one": format_text([HEADER, *ROWS[:4]])
    + "\ufeff"
    + format_text([HEADER, *ROWS[4:]]),
}


@pytest.mark.parametrize("name", ["graph.csv", "graph.tsv"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_text_variant_gives_the_same_triples(write, variant, name):
    assert read_rows(write(VARIANTS[variant], name)) == ROWS


def test_a_quote_is_text_in_a_tsv(write):
    rows = [('"a', "r", "b"), ("b", "r", '"c"'), ("c", "r", 'd"')]
    assert read_rows(write(format_text(rows))) == rows


def test_ragged_rows_keep_their_order_across_blocks(write, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 64)
    rows = [(f"e{i}", "r", f"e{i + 1}") for i in range(300)]
    contents = "".join(",".join(row) + "," * (i % 3) + "\n\n" for i, row in enumerate(rows))
    assert read_rows(write(contents)) == rows
    with pytest.raises(InputError, match="line 601: expected 3 fields but found 2"):
        read_rows(write(contents + "a,r\n"))


def test_tabs_that_pad_a_csv(write):
    assert read_rows(write("a,\tr,\tb\nb,\tr,\tc\n")) == [("a", "r", "b"), ("b", "r", "c")]


LABEL = st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf"]), min_size=1, max_size=6)
TRIPLE = st.tuples(*[(LABEL | st.text('a,;" ', min_size=1)).map(lambda x: x.strip() or "x")] * 3)


@given(st.lists(TRIPLE, min_size=1), st.sampled_from("\t,;"), st.sampled_from(["\n", "\n \r\n"]))
def test_arbitrary_labels_round_trip(tmp_path_factory, rows, delimiter, end):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(format_text([HEADER, *rows], delimiter, end).encode())
    assert read_rows(path, delimiter=delimiter) == rows


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("a\tr\tb\n\nb\tr\nc\tr\td\n", "line 3: expected 3 fields but found 2"),
        ("a\tr\nb\tr\tc\nc\tr\td\n", "line 1: expected 3 fields but found 2"),
        ("a,r,b\nSmith, J,r,c\nc,r,d\n", "line 2: expected 3 fields but found 4"),
        ("a,r,b\n" * 300 + "a,r,b,c\n", "line 301: expected 3 fields but found 4"),
        ("Title\nhead,relation,tail\n,,\n\na, ,b\n", "line 5: the relation is empty"),
        ('s,p,o,note\ra,r,b,"two\r\nlines"\r\rb,r\r', "line 5: expected 4 fields but found 2"),
        ('s,p,o,note\na,r,b,"two\nlines",\nb,,c,\n', "line 4: the relation is empty"),
        ("a,r,b\nb,r,c\nc,r,d\na,r,b,c\na,r\n", "line 4: expected 3 fields but found 4"),
        ('a,r,b\nb,r,"c\nc,r,d\n', "line 2: .*double quote"),
        ('a,r,b\n"Weird Al" Y,r,d\n', "line 2: .*double quote"),
        ('a,r,b\nb,r,"two\nlines"\n', "line 2: the object .* tab or a line break"),
        ("a,r,b\nb,r,c\nc,r,d\te\n", "line 3: the object .* tab or a line break"),
        ("a,r,b\nb,r,Zoë\n".encode("cp1252"), "line 2: .*`encoding`"),
        ("a,r,b\n".encode("utf-16"), "`encoding`"),
        ("a,r,b\n".encode("utf-16-le"), "`encoding`"),
        ("", "is empty"),
        ("\n ,,\n", "is empty"),
        ("head,relation,tail\n", "no rows"),
        ("New York r b\nb r c\nc r New York\n", "`delimiter"),
        ("a,b;r;c,d\ne,f;r;g,h\n", "`delimiter"),
        ("Drug,Action,Gene\na,r,b\nb,r,c\n", "line 1: .*`header=True`.*`columns"),
        ("Drug,Action,Gene\na,r,b\nDrug,Action,Gene\nb,r,c\n", "`header=True`"),
        ("Drug,Relation,Gene\na,isa,Gene\n", "`header=True`"),
        ("a,r,b\nhead,relation,tail\nb,r,c\n", "line 2 resembles a header"),
        ("h,r,t\na,r,b\n", "line 1 resembles a header"),
        ("a,r,b,1\nb,r,c,2\n", "4 columns.*`columns"),
        pytest.param(gzip.compress(b"a,r,b\n" * 99)[:-9], "Cannot read", id="truncated-gzip"),
    ],
)
def test_an_error_names_the_file_and_the_cause(write, contents, message):
    with pytest.raises(InputError, match=message) as error:
        read_rows(write(contents))
    assert "graph.txt" in str(error.value)


@pytest.mark.parametrize(
    ("contents", "dialect"),
    [
        ("Drug,Action,Gene\na,r,é\n", {"header": True}),
        ("My drugs\nDrug,Action,Gene\na,r,é\n", {"header": True}),
        ("# Drug,Action,Gene\na,r,é\n", {"header": True}),
        ("Gene,n,Drug,Action\né,1,a,r\n", {"columns": ("drug", "action", "gene")}),
        ("a,é,0.5,r\n", {"columns": ("1", "4", "2")}),
        ("a r é\n", {"delimiter": "space"}),
        ("a|r|é\n", {"delimiter": "|"}),
        ("a,r,é\n".encode("cp1252"), {"encoding": "cp1252"}),
        ("a\tr\té\r\n".encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_a_dialect_option_resolves_an_ambiguity(write, contents, dialect):
    assert read_rows(write(contents), **dialect) == [("a", "r", "é")]


@pytest.mark.parametrize("columns", [("a", "b", "nope"), ("1", "2", "4"), ("a", "1", "2")])
def test_invalid_columns(write, columns):
    with pytest.raises(InputError, match="`columns"):
        read_rows(write("a,b,c\nx,r,y\n"), columns=columns)


def test_existing_labels_identify_a_first_row_as_data(write):
    path = write("a,r,b\nc,q,d\n")
    assert (
        read_rows(path, existing_labels={"r"})
        == read_rows(path, header=False)
        == [tuple("arb"), tuple("cqd")]
    )
    with pytest.raises(InputError, match="`header=True`"):
        read_rows(write("Drug,Action,Gene\n"), existing_labels={"r"})


def test_a_list_keeps_a_first_row_that_resembles_a_header():
    rows = [("h", "r", "t"), ("a", "r", "b")]
    assert read_rows(rows) == rows


FRAME = pd.DataFrame(ROWS, columns=["drug", "action", "gene"])


@pytest.mark.parametrize(
    "source",
    [
        ROWS,
        [HEADER, *ROWS],
        np.array(ROWS),
        np.array(ROWS, dtype=object),
        pd.DataFrame(ROWS),
        FRAME.astype("category"),
        FRAME.rename(columns={"action": "Relation"})[["drug", "gene", "Relation"]],
        FRAME.set_axis(HEADER, axis=1).assign(tags=[[1]] * len(ROWS)),
        pa.Table.from_pandas(FRAME),
    ],
)
def test_tables_in_memory(source):
    assert read_rows(source) == ROWS


def test_numbers_become_labels():
    assert read_rows(np.array([[7, 0, 8]])) == read_rows([(7, 0, 8)]) == [("7", "0", "8")]
    assert read_rows(pd.DataFrame([(7, "r", "a"), ("b", "r", 7)])) == [tuple("7ra"), tuple("br7")]


def test_parquet(tmp_path):
    FRAME.set_axis(np.arange(len(ROWS)) ** 2).to_parquet(tmp_path / "graph.parquet")
    assert read_rows(tmp_path / "graph.parquet") == ROWS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([("a", "r", "b"), ("a", "r", None)], "row 2: the object is empty"),
        (pd.DataFrame([("a", "r", "b"), (np.nan, "r", "b")]), "row 2: the subject is empty"),
        ([("a", "r", "b"), ("a", "r")], "row 2: expected 3"),
        ([("a\tb", "r", "c")], "tab or a line break"),
        (("arb", "brc", "crd"), "Row 1"),
        ([], "empty"),
        (np.full((4, 5), 7), "5 columns"),
        (None, "Cannot read a NoneType"),
        (pd.read_csv(io.StringIO("a,r,b\nb,r,c\n")), "resemble a triple"),
    ],
)
def test_invalid_tables_in_memory(source, message):
    with pytest.raises(InputError, match=message):
        read_rows(source)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.xlsx", "save it as TSV"), ("a.parquet", "as Parquet"), ("a.ttl", "as Turtle")],
)
def test_contents_that_do_not_match_the_extension(write, name, message):
    with pytest.raises(InputError, match=message):
        read_rows(write("a,r,b\n", name))


TURTLE = """@prefix x: <http://x.org/> .
<http://x.org/a.b> x:knows x:c, _:kept, [ x:knows x:c ] ; x:name "two words"@en .
"""


def test_rdf_preserves_iris_and_labels_blank_nodes_deterministically(write):
    path = write(gzip.compress(TURTLE.encode()), "graph.ttl.gz")
    rows = read_rows(path)
    assert rows[0] == ("http://x.org/a.b", "http://x.org/knows", "http://x.org/c")
    assert rows[1][2] == "_:kept"
    assert len(rows) == 4
    assert rows == read_rows(path)


def test_rdf_without_the_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyoxigraph", None)
    with pytest.raises(InputError, match=r"\[rdf\]"):
        read_rows(write(TURTLE, "graph.ttl"))


@pytest.mark.parametrize(
    "contents",
    ["a\tr\t?\n\tq\tb\n", "a,r,\n?,q,b", "object;subject;relation\n;a;r\nb;?;q\n"],
)
def test_queries(write, contents):
    assert read_queries(write(contents), known={"r"}) == [("a", "r", None), (None, "q", "b")]


@pytest.mark.parametrize("contents", ["a,r,\nb,q,\n", "a,r,?\nb,q,?\n"])
def test_queries_that_all_ask_for_the_object(write, contents):
    assert read_queries(write(contents)) == [("a", "r", None), ("b", "q", None)]


@pytest.mark.parametrize("row", ["a,r,b", "?,r,"])
def test_a_query_leaves_exactly_one_side_open(write, row):
    with pytest.raises(InputError, match=r"line 2: .* not a query"):
        read_queries(write(f"a,r,?\n{row}\n"))


@pytest.mark.parametrize(
    "contents",
    [
        "Smith, J\n007\n",
        '"Smith, J"\r\n\r\n007',
        "Entity\nSmith, J\n007\n",
        "Candidates for May\n\nEntity\nSmith, J\n007\n",
        'sep=,\nentity\n"Smith, J"\n007\n',
        'score,entity\n1,"Smith, J"\n2,007\n',
    ],
)
def test_labels(write, contents):
    assert read_labels(write(contents), existing_labels={"007"}) == ["Smith, J", "007"]


def test_an_existing_label_is_not_a_header(write):
    assert read_labels(write("entity\nevent\n"), existing_labels={"entity"}) == ["entity", "event"]


def test_ids_that_pandas_turned_into_floats_stay_the_same_labels():
    frame = pd.DataFrame({"head": [1, 2, 3], "relation": [5, 5, 5], "tail": [2, 1, None]}).dropna()
    for source in (frame, frame.to_numpy()):
        assert read_triples(source).to_pydict()["object"] == ["2", "1"]
