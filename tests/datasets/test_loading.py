import os
import subprocess
import sys

import numpy as np
import pytest

from conformae_jax.data.labels import Vocabulary
from conformae_jax.data.options import Dialect, SplitOptions
from conformae_jax.datasets.loading import load_graph
from conformae_jax.errors import InputError
from conformae_jax.io.encoding import encode_triples, extend_graph

ROWS = [(f"e{i}", f"r{(i + j) % 3}", f"e{j}") for i in range(10) for j in range(10)]
NO_SPLIT = SplitOptions(valid_fraction=0, test_fraction=0)


def format_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def get_split_sizes(graph):
    return len(graph.train), len(graph.valid), len(graph.test)


def test_neither_row_order_nor_duplicates_change_the_graph(write):
    graph, other = load_graph(ROWS), load_graph(write(format_tsv(ROWS[::-1] + ROWS[:3])))
    assert graph.entities == other.entities == tuple(f"e{i}" for i in range(10))
    assert get_split_sizes(graph) == get_split_sizes(other) == (80, 10, 10)
    np.testing.assert_array_equal(graph.facts, other.facts)
    assert other.notes == {"duplicates": 3}


def test_the_split_does_not_depend_on_hash_order(write):
    code = (
        "import sys; from conformae_jax.datasets.loading import load_graph;"
        "g = load_graph(sys.argv[1]); print(g.entities, g.relations, g.facts.tolist())"
    )
    command = [sys.executable, "-c", code, write(format_tsv(ROWS))]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second


def test_labels_and_writers_import_nothing_heavy():
    modules = ("io.encoding", "data.labels", "datasets.loading", "data.statistics", "io.writers")
    code = (
        "import sys, conformae_jax.data.options; print('numpy' in sys.modules);"
        + "".join(f"import conformae_jax.{module};" for module in modules)
        + "print({'pyarrow', 'scipy', 'pooch', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"False", b"set()"]


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("Train.TSV", "dev.csv", "TEST"),
        ("kg_training.tsv", "kg_validation.tsv", "kg_test.tsv"),
    ],
)
def test_given_splits_are_not_altered(write, tmp_path, labelled, names):
    parts = ROWS[:80][::-1], ROWS[80:90], [ROWS[0], ("new", "r0", "e1")]
    for name, rows in zip(names, parts, strict=True):
        write(format_tsv(rows), name)
    write(format_tsv(ROWS), "test_negatives.txt")
    write("print()", "train.py")
    graph = load_graph(tmp_path)
    assert [labelled(graph, part) for part in (graph.train, graph.valid, graph.test)] == list(parts)


@pytest.mark.parametrize(
    ("given", "expected"), [(None, (80, 10, 10)), ("test", (90, 10, 2)), ("val", (100, 2, 0))]
)
def test_missing_splits(write, tmp_path, given, expected):
    write(format_tsv(ROWS), "train.tsv")
    if given:
        write("e0\tr1\te0\ne1\tr0\te1\n", f"{given}.tsv")
    assert get_split_sizes(load_graph(tmp_path)) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["graph.tsv"], "no train file.*graph.tsv"),
        (["train.tsv", "train.csv"], "is the train split"),
        (["train.tsv", "dev.tsv", "val.tsv"], "is the valid split"),
        (["train.tsv", "test_negatives.tsv"], "is the test split"),
    ],
)
def test_ambiguous_directories(write, tmp_path, names, message):
    for name in names:
        write(format_tsv(ROWS), name)
    with pytest.raises(InputError, match=message):
        load_graph(tmp_path)


def test_a_source_that_does_not_exist(write):
    with pytest.raises(InputError, match="Did you mean 'fb15k-237'"):
        load_graph("fb15k237")
    with pytest.raises(InputError, match=r"no file .*Did you mean .*graph\.txt"):
        load_graph(write(format_tsv(ROWS)).with_name("grahp.txt"))


def test_a_local_path_takes_precedence_over_a_data_set(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("{}", "demo/metrics.json")
    assert load_graph("demo").num_entities == load_graph("DEMO").num_entities == 410
    write(format_tsv(ROWS), "demo/train.tsv")
    assert load_graph("demo").num_entities == 10


def test_rdf_literals_are_counted(write):
    lines = '<http://x.org/a.b> <x:r> <x:c> .\n<x:c> <x:name> "two words"@en .\n'
    graph = load_graph(write(lines, "graph.nt"), split=NO_SPLIT)
    assert graph.entities == ("http://x.org/a.b", "x:c")
    assert graph.notes == {"skipped_literals": 1}


@pytest.mark.parametrize(
    "contents",
    [
        "e0\tParis, France\ne2\tNA\ne3\t\nother\tx\ne0\tLutetia\n",
        "e0;Paris, France\ne2;NA\n",
        "e0;Paris, France\ne1;e1\ne2;NA\n",
        'Name,ID,Notes\n"Paris, France",e0,\nNA,e2,x\n',
        "Cities\nCode\tCity\ne0\tParis, France\ne2\tNA\n",
    ],
)
def test_names(write, contents):
    assert load_graph(ROWS, names=write(contents)).names[:4] == ("Paris, France", "e1", "NA", "e3")


def test_types_may_overlap_and_attach_to_a_graph(write):
    graph = load_graph(ROWS)
    for source in (write("entity,type\ne2,b\ne1,b\ne1,a\nx,c\n"), {"e1": ["a", "b"], "e2": "b"}):
        annotated = load_graph(graph, types=source)
        assert {key: ids.tolist() for key, ids in annotated.types.items()} == {
            "a": [1],
            "b": [1, 2],
        }
        assert annotated.train is graph.train


def test_names_for_another_graph_are_refused(write):
    with pytest.raises(InputError, match="no name to any entity"):
        load_graph(ROWS, names=write("Paris\te0\nRome\te1\n"))


def test_a_label_takes_precedence_over_a_name():
    vocabulary = Vocabulary(("a", "b", "c", "d"), names=("b", "Paris", "Twin", "Twin"))
    assert vocabulary.ids(["b", "Paris", "a"]).tolist() == [1, 1, 0]
    assert vocabulary.ids([]).dtype == np.int32
    with pytest.raises(InputError, match="shared by 'c', 'd'"):
        vocabulary.ids(["Twin"])
    with pytest.raises(InputError, match=r"Unknown entity 'paris'\. Did you mean 'Paris'"):
        vocabulary.ids(["paris"])


@pytest.mark.parametrize("query", ["http://x.org/asprin", "htp://x.org/aspirin", "ASPIRIN"])
def test_near_matches_among_many_labels(query):
    labels = [f"http://x.org/{i}" for i in range(9000)] + ["http://x.org/aspirin"]
    with pytest.raises(InputError, match=r"Did you mean 'http://x\.org/aspirin'"):
        Vocabulary(labels).ids([query])


def test_encode_triples(write):
    graph = load_graph(ROWS, names={"e3": "three"})
    path = write("e9\tr2\tthree\ne0\tr0\te1\ne0\tr0\te1\n")
    assert encode_triples(graph, path).tolist() == [[9, 2, 3], [0, 0, 1], [0, 0, 1]]
    with pytest.raises(InputError, match="Unknown relation 'r22'"):
        encode_triples(graph, [("e0", "r22", "e1")])


def test_extend_graph(labelled):
    graph = load_graph(ROWS, names={"e3": "three"})
    train_triple, test_triple = labelled(graph, [graph.train[0], graph.test[0]])
    rows = [("a", "q", "three"), train_triple, test_triple, ("a", "q", "e3")]
    extended = extend_graph(graph, rows, Dialect())
    assert extended.entities == (*graph.entities, "a")
    assert extended.relations == (*graph.relations, "q")
    assert extended.names == (*graph.names, "a")
    np.testing.assert_array_equal(extended.train[:80], graph.train)
    assert labelled(extended, extended.train[80:]) == [("a", "q", "e3"), test_triple]
    np.testing.assert_array_equal(extended.test, graph.test[1:])


@pytest.mark.parametrize(
    ("option_type", "options"),
    [
        (Dialect, {"columns": ("a", "b")}),
        (Dialect, {"delimiter": "::"}),
        (Dialect, {"encoding": "utf-9"}),
        (SplitOptions, {"valid_fraction": float("nan")}),
        (SplitOptions, {"test_fraction": 0.5, "valid_fraction": 0.5}),
        (SplitOptions, {"split_seed": -1}),
    ],
)
def test_an_invalid_option_is_named(option_type, options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}"):
        option_type(**options)


@pytest.mark.parametrize(
    ("options", "remedy"), [({"split": 0.2}, "SplitOptions"), ({"dialect": ","}, "Dialect")]
)
def test_options_of_another_type_get_the_remedy(options, remedy):
    with pytest.raises(InputError, match=remedy):
        load_graph("demo", **options)
