"""File formats, containers, RDF and the limits on an input."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pytest

from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError
from conformae_jax.io import limits
from conformae_jax.io.formats import inputs
from conformae_jax.io.indexing import read_graph
from conformae_jax.io.tables import iterate_triple_batches
from conformae_jax.io.writers import write_ntriples

HEADER = ("head", "relation", "tail")


@pytest.fixture
def triples(files):
    return files.generate_triples()


@pytest.fixture
def splits(triples):
    return {"train": triples[:24], "valid": triples[24:28], "test": triples[28:]}


@pytest.fixture
def read_splits(labelled):
    def _read_splits(path, **dialect):
        graph = read_graph(path, Dialect(**dialect))
        return {name: labelled(graph, getattr(graph, name)) for name in ("train", "valid", "test")}

    return _read_splits


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lzma.compress, lambda x: pa.compress(x, "zstd", True)]
)
def test_compression(write, files, read_facts, triples, compress):
    assert read_facts(write(compress(files.format_text(triples).encode()))) == set(triples)


def test_json(write, files, read_facts, triples):
    records = [dict(zip(("source", "type", "target"), x, strict=True)) for x in triples]
    neo4j = [{"type": "node", "id": "0", "labels": ["A"], "properties": {"name": "x"}}] + [
        {"type": "relationship", "id": "1", "label": r, "start": {"id": s}, "end": {"id": o}}
        for s, r, o in triples
    ]
    sources = {
        "a.jsonl": files.format_json_lines([HEADER, *triples]),
        "lines.json": "\r\n".join(map(json.dumps, records)),
        "arrays.jsonl": "\n".join(map(json.dumps, triples)),
        "array.json": json.dumps(records, indent=2),
        "node-link.json": json.dumps({"nodes": [{"id": 1}], "links": records}),
        "apoc.json": "\n".join(map(json.dumps, neo4j)),
    }
    for name, contents in sources.items():
        assert read_facts(write(contents, name)) == set(triples), name
    assert read_facts(records) == set(triples)


def test_json_values_are_labels_as_written(write, files, read_facts):
    rows = [HEADER, (2**70, "on", "2020-01-01"), ("007", "on", 7.0)]
    expected = {(str(2**70), "on", "2020-01-01"), ("007", "on", "7")}
    assert read_facts(write(files.format_json_lines(rows), "a.jsonl")) == expected
    with pytest.raises(InputError, match="line 3: the object is a list"):
        read_facts(write(files.format_json_lines([*rows, ("a", "on", ["b"])]), "a.jsonl"))
    with pytest.raises(InputError, match="line 3: invalid JSON"):
        read_facts(write(files.format_json_lines(rows) + '{"head": ', "a.jsonl"))


def test_workbooks(write, files, read_facts, read_splits, triples, splits, monkeypatch):
    sheets = {"Notes": [("Draft",)], "Data": [("Title",), (), HEADER, *triples, (12, "r", 3.5)]}
    assert read_facts(write(files.build_workbook(sheets), "a.xlsx")) == {
        *triples,
        ("12", "r", "3.5"),
    }
    assert (
        read_splits(
            write(files.build_workbook({k.title(): x for k, x in splits.items()}), "b.xlsx")
        )
        == splits
    )
    path = write(files.build_workbook({"North": triples[:20], "South": triples[20:]}), "c.xlsx")
    with pytest.raises(InputError, match=r"several tables.*North.*South"):
        read_facts(path)
    assert read_facts(path / "North") == set(triples[:20])
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"\[excel\]"):
        read_facts(path)


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.tar"])
def test_archives(write, files, read_facts, read_splits, splits, triples, name):
    def write_archive(members):
        if name == "a.zip":
            return write(files.build_zip(members), name)
        return write(files.build_tar(members, "gz" if name.endswith("gz") else ""), name)

    members = {f"./kg/{split}.csv": files.format_text(rows) for split, rows in splits.items()}
    members |= {"README.txt": "Rivers", "__MACOSX/kg/._train.csv": "\0"}
    assert read_splits(write_archive(members)) == splits
    path = write_archive(members | {"old/train.csv": "a,r,b\n"})
    with pytest.raises(InputError, match=r"which file .* is the train split"):
        read_facts(path)
    assert read_splits(path / "kg") == splits
    edges = files.format_text([HEADER, *triples])
    assert read_facts(write_archive({"LICENSE": "MIT", "kg.csv": edges})) == set(triples)
    assert read_facts(write_archive({"kg_nodes.csv": "id", "kg_edges.csv": edges})) == set(triples)


def test_a_zip_with_an_invalid_offset(write, files):
    data = files.build_zip({"a.csv": "a,r,b\n"})
    with pytest.raises(InputError, match="Cannot read"):
        read_graph(write(data[:30] + data[31:], "a.zip"), Dialect())


@pytest.mark.parametrize(
    "names",
    [
        ("trainset.csv", "devset.csv", "testset.csv"),
        ("train.csv", "eval.csv", "test.csv"),
        ("train.csv", "val.csv", "holdout.csv"),
        ("kgTrain.csv", "kgValid.csv", "kgTest.csv"),
        ("train.csv", "valid.jsonl", "test.xlsx"),
        ("train-00000-of-00001.csv", "validation-00000-of-00001.csv", "test_data.csv"),
    ],
)
def test_split_names(write, tmp_path, files, read_splits, splits, names):
    for name, rows in zip(names, splits.values(), strict=True):
        serializers = {"csv": files.format_text, "jsonl": files.format_json_lines}
        serialize = serializers.get(name.split(".")[1], lambda x: files.build_workbook({"A": x}))
        write(serialize([HEADER, *rows]), name)
    write("{}", "train_config.json")
    assert read_splits(tmp_path) == splits


@pytest.mark.parametrize("name", ["test.pkl", "eval.csv"])
def test_an_unreadable_or_ambiguous_split_is_not_ignored(write, tmp_path, files, triples, name):
    write(files.format_text(triples), "train.csv")
    write(files.format_text(triples), name)
    with pytest.raises(InputError, match=name):
        read_graph(tmp_path, Dialect())


@pytest.mark.parametrize(
    "dialect", [{}, {"header": True}, {"columns": ("head", "relation", "tail")}]
)
def test_splits_share_the_schema_of_train(write, tmp_path, files, read_splits, splits, dialect):
    for name, rows in splits.items():
        rows = [HEADER, *rows] if name == "train" else rows
        write(files.format_text([row[::-1] for row in rows]), f"{name}.csv")
    assert read_splits(tmp_path, **dialect) == splits


def test_only_the_held_out_splits_have_truth_labels(write, tmp_path, files, read_splits, splits):
    for name, rows in splits.items():
        labelled_rows = [x for s, r, o in rows for x in ((s, r, o, 1), (s, r, s, -1))]
        write(files.format_text(rows if name == "train" else labelled_rows, "\t"), f"{name}.txt")
    assert read_splits(tmp_path) == splits
    assert len(read_graph(tmp_path, Dialect()).negatives) > 3


@pytest.mark.parametrize("layout", ["OpenKE", "OpenKE without counts", "LibKGE"])
def test_id_maps(write, tmp_path, files, read_splits, triples, splits, layout):
    entities = list(dict.fromkeys(x for s, _, o in triples for x in (s, o)))
    relations = list(dict.fromkeys(r for _, r, _ in triples))

    def write_rows(rows, name, delimiter):
        count = f"{len(rows)}\n" if layout == "OpenKE" else ""
        write(count + files.format_text(rows, delimiter if count else "\t"), name)

    for kind, labels in {"entity": entities, "relation": relations}.items():
        if layout == "LibKGE":
            write_rows(list(enumerate(labels)), f"{kind}_ids.del", "\t")
        else:
            write_rows([x[::-1] for x in enumerate(labels)], f"{kind}2id.txt", "\t")
    for name, rows in splits.items():
        ids = [(entities.index(s), relations.index(r), entities.index(o)) for s, r, o in rows]
        if layout == "LibKGE":
            write_rows(ids, f"{name}.del", "\t")
            write_rows(ids[:1], f"{name}_sample.del", "\t")
        else:
            write_rows([(s, o, r) for s, r, o in ids], f"{name}2id.txt", " ")
    assert read_splits(tmp_path) == splits
    write("0\t0\t0\n99\t0\t0\n", "test.del" if layout == "LibKGE" else "test2id.txt")
    with pytest.raises(InputError, match="the id '99'"):
        read_splits(tmp_path)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ('a\tr\t"b, c"\n"b, c"\tr\td\n', {"a", "b, c", "d"}),
        ('a\tr\t"5"" disk"\nb, c\tr\ta\n', {"a", "b, c", '5" disk'}),
        ('a\tr\t"Heroes"\n"Heroes"\tr\td\n', {"a", '"Heroes"', "d"}),
        ('a\tr\t"b, c"\nd, e\tr\ta\n', {"a", '"b, c"', "d, e"}),
        ('a\tr\t"b\nc\tr\td"\n', {"a", '"b', "c", 'd"'}),
    ],
)
def test_tsv_quoting(write, contents, expected):
    assert set(read_graph(write(contents), Dialect()).entities) == expected


PREFIX = "@prefix x: <http://x.org/> .\nx:a x:r x:b .\n"
TERMS = "<http://x.org/a>\t<http://x.org/r>\t<http://x.org/b>"
LITERAL_TERMS = '<http://x.org/a>\t<http://x.org/n>\t"C:\\q, or not"@en_GB'
BINDINGS = [
    {k: {"type": "uri", "value": f"http://x.org/{x}"} for k, x in zip("spo", "arb", strict=True)}
]
RDF_XML = (
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:x="http://x.org/">'
    '<rdf:Description rdf:about="http://x.org/a"><x:n xml:lang="en_GB">y</x:n>'
    '<x:r rdf:resource="http://x.org/b"/></rdf:Description></rdf:RDF>'
)


@pytest.mark.parametrize(
    ("name", "contents", "literal_count", "quoted_count"),
    [
        ("a.tsv", f"?a\t?b\t?c\n{TERMS}\n{LITERAL_TERMS}\n", 1, 0),
        (
            "a.csv",
            "s,p,o\nhttp://x.org/a,http://x.org/r,http://x.org/b\n_:b,http://x.org/n,4\n",
            1,
            0,
        ),
        (
            "a.json",
            json.dumps({"head": {"vars": list("spo")}, "results": {"bindings": BINDINGS}}),
            0,
            0,
        ),
        ("a.txt", f"# dump\n{TERMS} .\n{LITERAL_TERMS} .\n", 1, 0),
        ("a.txt", f"{LITERAL_TERMS} .\n{TERMS} .\n".replace("\t", " "), 1, 0),
        ("a.owl", PREFIX, 0, 0),
        ("a.xml", RDF_XML, 1, 0),
        (
            "a.jsonld",
            '{"@id": "http://x.org/a", "http://x.org/r": {"@id": "http://x.org/b"}}',
            0,
            0,
        ),
        (
            "a.ttl",
            PREFIX[:-14] + 'x:a x:n "\\q", "y"@en_GB, """#\n\\z""" ; x:r x:b . # it\'s',
            3,
            0,
        ),
        ("a.ttl", PREFIX + "x:a x:doubts <<( x:c x:r x:d )>> . << x:c x:r x:d >> x:by x:e .", 0, 3),
        (
            "a.n3",
            PREFIX + "{ x:c x:r x:d } => { x:d x:r x:c } . x:a x:says { x:e x:r x:f } .",
            0,
            5,
        ),
        ("a.n3", PREFIX + "{ ?s x:r ?o } => { ?o x:r ?s } .", 0, 3),
    ],
)
def test_rdf_gives_only_asserted_triples(
    write, labelled, name, contents, literal_count, quoted_count
):
    graph = read_graph(write(contents, name), Dialect())
    assert labelled(graph, graph.train) == [tuple(f"http://x.org/{x}" for x in "arb")]
    assert graph.notes.get("skipped_literals", 0) == literal_count
    assert graph.notes.get("skipped_quoted_triples", 0) == quoted_count


def test_relative_iris_are_shared_between_splits(write, tmp_path):
    write("<#a> <r> <./b> . <> <r> <b> .", "train.ttl")
    write("<b> <r> <#a> .", "test.ttl")
    assert read_graph(tmp_path, Dialect()).entities == ("#a", "<>", "b")


@pytest.mark.parametrize(
    "statement", ['x:a x:n "open .\nx:c x:r x:d .', "x:a x:r <b\n<c> .", "x:a x:r"]
)
def test_invalid_rdf_syntax_is_an_error(write, statement):
    with pytest.raises(InputError, match="as Turtle"):
        read_graph(write(PREFIX + statement, "a.ttl"), Dialect())


def test_blank_nodes_are_exported_as_blank_nodes(write, tmp_path, read_facts):
    facts = read_facts(write(PREFIX + "_:a.b x:r _:é, [ x:r x:a ] .", "a.ttl"))
    facts |= read_facts(write('{"@id": "_:a/b", "x:r": {"@id": "_:c."}}', "a.jsonld"))
    write_ntriples(tmp_path / "export.nt", facts)
    assert read_facts(tmp_path / "export.nt") == facts
    assert sum(label.startswith("_:") for triple in facts for label in triple) == 7


@pytest.mark.parametrize(
    ("build_contents", "name", "message"),
    [
        (lambda _: "a,r,b\n" + "c" * (limits.MAX_LINE_BYTES + 1), "a.csv", "line 2 .*line length"),
        (lambda _: "a,r,b\nb,r," + "c" * (limits.MAX_LABEL_BYTES + 1), "a.csv", "label length"),
        (lambda _: ("x," * 100_000 + "\n") * 4, "a.csv", "column count"),
        (lambda _: "a,r,b\n" * 300 + "x," * 100_000, "a.csv", "column count"),
        (lambda _: json.dumps(dict.fromkeys(range(20_000), 0)), "a.jsonl", "column count"),
        (lambda f: f.build_zip({"a.csv": bytes(65 << 20)}), "a.zip", "decompressed size"),
        (
            lambda f: f.build_workbook({"A": [HEADER]}, '<row><c r="XFD999999"><v>1</v></c></row>'),
            "a.xlsx",
            "decompressed size",
        ),
    ],
)
def test_an_input_past_a_limit_gets_a_short_message(write, files, build_contents, name, message):
    with pytest.raises(InputError, match=f"{message} limit") as error:
        read_graph(write(build_contents(files), name), Dialect())
    assert len(str(error.value)) < 500


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mmap only on Linux")
def test_a_gzip_that_expands_to_4_gb_is_refused_under_a_memory_cap(write):
    path = write(gzip.compress(b"a\tr\tb\n" * 700_000) * 1_000, "a.tsv.gz")
    code = (
        "import resource, sys; from conformae_jax.io.tables import read_triples;"
        "resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2); read_triples(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "decompressed size limit" in result.stderr.splitlines()[-1]


def test_a_large_field_in_an_ignored_column_is_legal(write, files, read_facts):
    rows = [(*HEADER, "note"), ("a", "r", "b", 'x, "y"\n' + "z" * 5_000_000), ("b", "r", "c", "")]
    assert read_facts(write(files.format_text(rows))) == {tuple("arb"), tuple("brc")}


def test_batches_are_streamed_in_the_order_of_the_file(write, files, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 1 << 14)
    rows = [(f"e{i % 700}", "r", f"e{i % 900}", "two\n" + "lines" * 400) for i in range(1_500)]
    path = write(files.format_text([(*HEADER, "note"), *rows]))
    monkeypatch.setattr("conformae_jax.io.schema.tables._SAMPLE_ROW_COUNT", 100)
    tracemalloc.start()
    row_count, baseline = 0, pa.total_allocated_bytes()
    for batch in iterate_triple_batches(path, batch_size=20):
        assert batch == [row[:3] for row in rows[row_count : row_count + min(20, len(batch))]]
        assert pa.total_allocated_bytes() - baseline < path.stat().st_size / 3
        row_count += len(batch)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == len(rows)
    assert peak_bytes < path.stat().st_size / 2


def test_the_interpretation_is_logged_and_inspected(write, files, triples, conformae, caplog):
    rows = [("Target", "Source", "Type", "Note"), *((o, s, r, "x") for s, r, o in triples)]
    path = write(files.format_text(rows, ";"))
    (interpretation,) = json.loads(conformae("inspect", f"--data={path}", "--json"))[
        "interpretation"
    ]
    assert interpretation["columns"] == {
        "subject": "Source",
        "relation": "Type",
        "object": "Target",
    }
    assert interpretation["delimiter"] == ";"
    assert interpretation["ignored_columns"] == ["Note"]
    assert interpretation["sample_triples"] == [list(triple) for triple in triples[:3]]
    assert "subject = 'Source'" in conformae("inspect", f"--data={path}")
    with caplog.at_level("INFO", "conformae_jax"):
        caplog.clear()
        read_graph(path, Dialect())
    (line,) = caplog.messages
    assert all(text in line for text in (str(path), "';'", "'Note'", repr(triples[2])))
