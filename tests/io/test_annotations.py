import dataclasses

import numpy as np
import pandas as pd
import pytest

from conformae_jax.data.options import SplitOptions
from conformae_jax.data.splits import merge_splits, sparsify, split_graph
from conformae_jax.datasets.loading import load_graph
from conformae_jax.errors import InputError
from conformae_jax.io.annotations import (
    read_features,
    read_names,
    read_texts,
    read_texts_by_key,
    read_types,
)
from conformae_jax.io.encoding import encode_triples, extend_graph, read_negatives

ENTITIES = ("a", "b", "c")
TEXT = 'One, "two"\nthree; four, and five'
NAN = np.nan


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [[], [("entity", "text")], [("Code", "Blurb")]])
def test_texts_are_joined_by_entity(write, files, delimiter, header):
    rows = [*header, ("new", "a new entity, with text"), ("a", TEXT), ("b", ""), ("a", "six")]
    path = write(files.format_text(rows, delimiter, "\r\n"))
    assert read_texts(path, ENTITIES) == (f"{TEXT}\nsix", "", "")
    assert list(read_texts_by_key(path, existing_labels=ENTITIES)) == ["new", "a"]


def test_texts_from_other_sources(write, files):
    sources = [
        {"b": TEXT},
        pd.DataFrame({"description": [TEXT]}, ["b"]),
        write(files.format_json_lines([("id", "year", "abstract"), ("b", 1, TEXT)]), "a.jsonl"),
        write(files.build_workbook({"A": [("Text", "Entity"), (TEXT, "b")]}), "a.xlsx"),
    ]
    assert [read_texts(source, ENTITIES) for source in sources] == [("", TEXT, "")] * 4


def test_an_unquoted_line_break_in_a_text_is_an_error(write):
    with pytest.raises(InputError, match="line 2: expected 2 fields"):
        read_texts(write("a\tone\ntwo\nb\tthree\n"), ENTITIES)


@pytest.mark.parametrize("contents", ["0,1\n7,x\n0,y\n", ",0,1\n0,7,x\n1,0,y\n"])
def test_the_default_header_of_pandas_is_not_a_row(write, contents):
    types = read_types(write(contents), ("0", "1", "7"))
    assert {name: ids.tolist() for name, ids in types.items()} == {"x": [2], "y": [0]}


def test_the_entity_column_is_the_one_with_the_labels(write):
    path = write("id,name,category\n1,a,lake\n2,b,river\n")
    assert list(read_types(path, ENTITIES)) == ["lake", "river"]
    assert read_names(pd.Series({"a": "Alder"}), ENTITIES) == ("Alder", "b", "c")
    assert read_names(path, ("1", "2")) == ("a", "b")
    assert read_names(write('?item\t?itemLabel\n<x:a>\t"Alder"@en\n'), ("x:a",)) == ("Alder",)


@pytest.mark.parametrize(
    "contents",
    [
        "entity,mass,year\nb,1234.5,\na,2,1990\nz,text,\n",
        'Lakes\n\nmass,Lake,year\nkg,,\n"1,234.5",b,NA\n2e0,a,"1,990"\n',
        "Lake;mass;year;note\r\nb;1.234,5;n/a;deep\r\na;2;1.990;\r\n",
        ",entity,mass,year\n0,b,1234.5,nan\n1,a,２,1990.0\n2,a,2,\n",
    ],
)
def test_features(write, contents):
    features = read_features(write(contents), ENTITIES)
    assert list(features) == ["mass", "year"]
    assert features["mass"].dtype == np.float32
    np.testing.assert_array_equal(features["mass"], [2, 1234.5, NAN])
    np.testing.assert_array_equal(features["year"], [1990, NAN, NAN])


def test_features_without_a_header_or_from_a_data_frame(write):
    frame = pd.DataFrame({"feature_1": [1.0, NAN], "feature_2": [True, False]}, ["b", "a"])
    for source in (write("b\t1\t1\na\t\t0\n"), frame):
        features = read_features(source, ENTITIES)
        np.testing.assert_array_equal(features["feature_1"], [NAN, 1, NAN])
        np.testing.assert_array_equal(features["feature_2"], [0, 1, NAN])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a;1\nb;heavy", "line 3: 'heavy' in column 'mass' is not a number"),
        ("a;light\nb;heavy", "line 2: 'light' in column 'mass' is not a number"),
        ("a;1\nb;1e99", "line 3: .* not finite"),
        ("a;1,234\nb;2", "line 2: .* decimal comma or a thousands separator"),
        ("a;1,5\nb;2.5", "another decimal mark"),
        ("a;1\na;2", "'a' several values"),
        ("z;1", "no features to any entity"),
    ],
)
def test_invalid_features(write, rows, message):
    with pytest.raises(InputError, match=message):
        read_features(write(f"entity;mass\n{rows}\n"), ENTITIES)


@pytest.fixture
def graph(files):
    return load_graph(files.generate_triples(), split=SplitOptions(0, 0))


def test_negatives_exclude_facts_and_unknown_labels(graph, labelled, caplog):
    (fact,) = labelled(graph, graph.train[:1])
    loop = (*fact[:2], fact[0])
    negatives = read_negatives(graph, [loop, fact, ("new", *fact[1:]), loop])
    assert labelled(graph, negatives) == [loop]
    assert negatives.dtype == np.int32
    assert "Dropped 1 of 4 negatives" in caplog.text
    assert "also given as facts" in caplog.text
    rows = [("head", "relation", "tail", "label"), (*loop, 0), (*fact, 1)]
    assert labelled(graph, read_negatives(graph, rows)) == [loop]
    assert labelled(graph, encode_triples(graph, rows)) == [fact]


def test_negatives_and_attributes_survive_splitting_and_extension(graph, labelled):
    count, (first, second), relation = graph.num_entities, graph.entities[:2], graph.relations[0]
    graph = dataclasses.replace(
        graph,
        negatives=np.array([[0, 0, 0], [1, 0, 1]], np.int32),
        texts=("text",) * count,
        text_vectors=np.ones((count, 2), np.float16),
        features={"mass": np.ones(count, np.float32)},
    )
    assert (
        merge_splits(sparsify(split_graph(graph, SplitOptions()), 0.5, 0)).negatives
        is graph.negatives
    )
    rows = [(first, relation, first, 1), ("new", relation, first, 1), ("new", relation, second, 0)]
    extended = extend_graph(graph, [("head", "relation", "tail", "label"), *rows])
    assert labelled(extended, extended.negatives) == [(second, relation, second), rows[2][:3]]
    assert extended.texts[count:] == ("",)
    assert extended.text_vectors[count:].tolist() == [[0, 0]]
    assert np.isnan(extended.features["mass"]).tolist() == [False] * count + [True]
