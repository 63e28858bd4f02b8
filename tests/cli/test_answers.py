import csv
import io
import json

import pytest

from conformae_jax.cli.commands import score
from conformae_jax.model import Model

COLUMNS = ["subject", "relation", "object", "score"]


def parse_table(text, delimiter="\t"):
    return list(csv.DictReader(io.StringIO(text), delimiter=delimiter))


@pytest.fixture
def run_quickly(conformae, quick_model, monkeypatch):
    """Runs a command on `quick_model`, whose programs compile in a tenth of the time."""
    monkeypatch.setattr(Model, "load", lambda run: quick_model)
    return lambda *arguments, **options: conformae(*arguments, "--run=quick", **options)


def test_score_keeps_every_row_in_order(
    run_quickly, quick_model, labelled, write, monkeypatch, caplog
):
    graph = quick_model.graph
    fact, held_out = labelled(graph, [graph.train[0], graph.test[0]])
    absurd = ("gut_tissue_1", "treats", "eye_assay_1")
    unknown = [("=1+1", "treats", "gut_disease_1"), ("gut_drug_1", "cures", "flu")]
    rows = [held_out, absurd, *unknown, fact, absurd]
    path = write("head,relation,tail\n" + "".join(",".join(x) + "\n" for x in rows), "rows.csv")
    table = parse_table(run_quickly("score", "--triples", path))
    assert list(table[0]) == [*COLUMNS, "probability", "status"]
    assert [tuple(x.values())[:3] for x in table] == rows
    assert [x["status"] for x in table] == [
        *("held-out fact", "", "unknown subject", "unknown relation, unknown object"),
        *("known fact", ""),
    ]
    assert "1 unknown subject" in caplog.text
    assert [x["score"] + x["probability"] for x in table[2:4]] == ["", ""]
    scored = table[:2] + table[4:]
    expected = quick_model.score([tuple(x.values())[:3] for x in scored])
    assert [float(x["score"]) for x in scored] == pytest.approx(expected, abs=1e-4)
    assert float(table[1]["probability"]) < 0.1 < float(table[0]["probability"]) < 1
    assert float(table[4]["probability"]) == 1

    monkeypatch.setattr(score, "_EXPLAINED_BATCH_ROW_COUNT", 2)
    explained = parse_table(run_quickly("score", "--triples", path, "--explain", "--csv"), ",")
    assert [x["status"] for x in explained] == [x["status"] for x in table]
    assert (explained[2]["subject"], explained[2]["embedding"]) == ("'=1+1", "")
    for row in explained[:2] + explained[4:]:
        total = float(row["embedding"]) + float(row["known_fact"])
        assert total == pytest.approx(float(row["score"]), abs=1e-3)


def test_audit_and_discover_print_their_columns(run_quickly):
    table = parse_table(run_quickly("audit", "--relation=treats", "--top_k=3"))
    assert list(table[0]) == [
        *COLUMNS,
        "reason",
        "corrected_subject",
        "corrected_object",
        "correction",
    ]
    assert [x["relation"] for x in table] == ["treats"] * 3
    assert "Did you mean 'treats'" in run_quickly("audit", "--relation=treat", fails=True)

    table = parse_table(run_quickly("discover", "--top_k=4", "--max_per_entity=1", "--explain"))
    assert list(table[0]) == [
        *COLUMNS,
        "probability",
        "embedding",
        "supporting_paths",
        "precedents",
    ]
    assert len({x[side] for x in table for side in ("subject", "object")}) == 8


def test_evaluate_takes_negatives_and_candidates(run_quickly, quick_model, write):
    negatives = write("gut_drug_1\ttreats\teye_disease_1\ngut_gene_1\ttreats\tgut_drug_1\n")
    printed = run_quickly("evaluate", "--negatives", negatives)
    assert all(
        x in printed for x in ("degree only", "95% interval", "average_precision", "2 false")
    )

    candidates = write("".join(f"{x}\n" for x in quick_model.entities if "disease" in x), "c.txt")
    restricted = json.loads(run_quickly("evaluate", "--candidates", candidates, "--json"))["test"]
    table = parse_table(run_quickly("evaluate", "--candidates", candidates, "--ranks"))
    assert sum(x["split"] == "test" for x in table) == restricted["num_triples"]
    assert all(bool(x["object_rank"]) == ("disease" in x["object"]) for x in table)
    low, high = restricted["intervals"]["mrr"]
    assert restricted["degree_baseline"]["mrr"] < low < restricted["mrr"] < high
