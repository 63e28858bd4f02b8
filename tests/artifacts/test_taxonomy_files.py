import collections
import dataclasses
import json
from pathlib import Path

import numpy as np
import pyoxigraph
import pytest

import conformae_jax as cj

RDFS = "http://www.w3.org/2000/01/rdf-schema#"
SPECIAL_TEXT = 'a "quoted" \\ <b> .\x01\u2028é😀'


def read_rows(path):
    return [line.split("\t") for line in path.read_text(encoding="utf-8").split("\n")[:-1]]


def test_the_runs_tables_hold_the_taxonomy(demo_run, demo_model):
    taxonomy = demo_model.taxonomy
    header, *parents = read_rows(demo_run / "taxonomy.tsv")
    assert header == ["concept", "parent"]
    assert parents == [[str(i), str(x)] for i, x in enumerate(taxonomy.parents)]
    rows = read_rows(demo_run / "concepts.tsv")[1:]
    assert {view for _, view, _ in rows} == {"role", "taxonomy", "community_1"}
    actual = [(int(concept), entity) for entity, view, concept in rows if view == "taxonomy"]
    expected = zip(*taxonomy.memberships.nonzero(), strict=True)
    assert sorted(actual) == sorted((i, demo_model.entities[j]) for i, j in expected)


def test_the_export_is_rdfs_that_agrees_with_the_augmented_graph(demo_model, tmp_path):
    graph = demo_model.graph
    graph = dataclasses.replace(
        graph,
        entities=("urn:conformae:concept:taxonomy_0", *graph.entities[1:]),
        names=tuple(f"{SPECIAL_TEXT} {label}" for label in graph.entities),
        relations=tuple(f"{label} {SPECIAL_TEXT}" for label in graph.relations),
    )
    model = demo_model.replace(graph=graph)
    model.export(tmp_path)
    values = collections.defaultdict(lambda: collections.defaultdict(list))
    for quad in pyoxigraph.parse(path=tmp_path / "taxonomy.nt"):
        values[quad.predicate.value.partition("#")[2]][quad.subject.value].append(quad.object.value)

    classes = {x for x, types in values["type"].items() if f"{RDFS}Class" in types}
    assert graph.entities[0] not in classes
    names = {x.id: x.name for x in model.concepts("taxonomy")}
    assert sorted(values["label"][x][0] for x in classes) == sorted(names.values())
    labelled_pairs = [
        (values["label"][child][0], values["label"][parent][0])
        for child, (parent,) in values["subClassOf"].items()
    ]
    expected = [(names[i], names[x]) for i, x in enumerate(model.taxonomy.parents) if x >= 0]
    assert sorted(labelled_pairs) == sorted(expected)
    assert {x for (x,) in values["altLabel"].values()} == set(graph.types)
    for quad in pyoxigraph.parse(path=tmp_path / "augmented.nt"):
        if not quad.predicate.value.endswith("#type"):
            for side, term in (("domain", quad.subject), ("range", quad.object)):
                assert values[side][quad.predicate.value][0] in values["type"][term.value]

    totals = collections.Counter()
    for entity, _, probability in read_rows(tmp_path / "role_probabilities.tsv")[1:]:
        totals[entity] += float(probability)
    np.testing.assert_allclose([totals[x] for x in graph.entities], 1, atol=0.05)


def test_concepts_shows_the_tree_and_an_entitys_role_probabilities(conformae, demo_run, demo_model):
    lines = (
        conformae("concepts", "--run", demo_run, "--view=taxonomy").split("\n\n")[0].splitlines()
    )
    assert sum("  . " in line for line in lines) == np.sum(demo_model.taxonomy.parents >= 0) > 0
    output = json.loads(conformae("concepts", "--run", demo_run, "--entity=gut_drug_1", "--json"))
    top_level = [x for x in output["concepts"] if x["view"] == "taxonomy" and x["parent"] is None]
    assert [x["type"] for x in top_level] == ["drug"]
    role = demo_model.roles[demo_model.entities.index("gut_drug_1")]
    assert output["likely_roles"][0]["concept"] == role


def test_a_run_without_a_taxonomy_works_in_each_concept_command(conformae, tmp_path):
    run = Path(__file__).parent / "format_1"
    model = cj.Model.load(run)
    assert "role:" in conformae("concepts", "--run", run)
    assert "family_1:" in conformae("concepts", "--run", run, "--view=family_1")
    assert "no view 'taxonomy'" in conformae(
        "concepts", "--run", run, "--view=taxonomy", fails=True
    )
    assert "taxonomy.nt" not in conformae("export", "--run", run, "--out", tmp_path / "export")
    assert model.complete_types({model.entities[0]: "a", model.entities[-1]: "b"})
    model.save(tmp_path / "copy")
    assert read_rows(tmp_path / "copy" / "taxonomy.tsv") == [["concept", "parent"]]
    with pytest.raises(cj.InputError, match="baseline"):
        model.replace(roles=None).estimate_role_probabilities()
