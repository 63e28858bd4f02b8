import csv
import io

import numpy as np
import pyoxigraph
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformae_jax.errors import InputError
from conformae_jax.io.tables import read_triples
from conformae_jax.io.writers import find_unused_prefix, write_ntriples, write_table

LABELS = ["007", "NA", "Smith, J", '"quoted', "=1+1", "@x", "東京"]


def round_trip_rdf(triples, memberships=()):
    file = io.StringIO()
    write_ntriples(file, triples, memberships)
    quads = pyoxigraph.parse(file.getvalue(), pyoxigraph.RdfFormat.N_TRIPLES)
    return [(quad.subject.value, quad.predicate.value, quad.object.value) for quad in quads]


def test_a_tsv_is_read_back_as_typed(tmp_path):
    columns = {"subject": LABELS, "relation": LABELS[::-1], "object": np.array(LABELS)}
    write_table(tmp_path / "out.tsv", columns)
    assert read_triples(tmp_path / "out.tsv").to_pydict() == columns | {"object": LABELS}


def test_numbers_and_missing_values():
    file = io.StringIO()
    write_table(file, {"a": np.float32([0.1, -2]), "b": [None, 3]}, header=False)
    assert file.getvalue() == "0.1\t\n-2.0\t3\n"


def test_a_tab_cannot_shift_the_columns():
    with pytest.raises(InputError, match="tab or a line break"):
        write_table(io.StringIO(), {"a": ["x\ty"]})


def test_a_formula_stays_text_in_a_spreadsheet(tmp_path):
    write_table(tmp_path / "out.csv", {"a": LABELS, "b": [-1.5] * 7}, spreadsheet=True)
    labels, scores = zip(
        *csv.reader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig"))), strict=True
    )
    assert labels == ("a", "007", "NA", "Smith, J", '"quoted', "'=1+1", "'@x", "東京")
    assert scores[1] == "-1.5"


def test_iris_are_preserved_and_concepts_do_not_collide():
    existing_iri = "urn:conformae:concept:0"
    rows = round_trip_rdf(
        [("http://x.org/é.b#c", "isa", "a b"), ("0", "isa", existing_iri)], [("0", "0")]
    )
    assert rows[0] == (
        "http://x.org/é.b#c",
        "urn:conformae:relation:isa",
        "urn:conformae:entity:a%20b",
    )
    assert rows[2][0] == rows[1][0]
    assert rows[2][1].endswith("#type")
    assert rows[2][2] not in (existing_iri, rows[2][0])


@given(
    st.sets(
        st.tuples(st.sampled_from(["", "a:", "http://", "_:"]), st.text() | st.text("a1:/#%[@ \n>"))
        .map("".join)
        .filter(bool)
    )
)
def test_any_labels_make_valid_and_distinct_rdf(labels):
    rows = round_trip_rdf([(label, label, label) for label in labels])
    assert len({subject for subject, _, _ in rows}) == len(labels)


def test_generated_prefixes_avoid_existing_labels():
    assert find_unused_prefix("concept_", ["a concept_0"]) == "concept_"
    assert find_unused_prefix("concept_", ["concept_0", "_concept_7"]) == "__concept_"
    assert find_unused_prefix("isa", ["ISA"]) == "_isa"
