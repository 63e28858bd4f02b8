import csv
import dataclasses
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pyoxigraph
import pytest

import conformae_jax as cj
from conformae_jax.cli.main import COMMANDS
from conformae_jax.cli.printing import print_table

TINY = ["--rank=4", "--epochs=2", "--noconcept_prior", "--noprogress"]
SPECIAL_LABELS = [
    "NA",
    "007",
    "7",
    "Smith, J",
    'a"b',
    "東京",
    "=1+1",
    "<script>",
    "concept_0",
    "Paris",
    "paris",
]
SPECIAL_RELATIONS = ["isa", "ISA", "r_inverse"]


def parse_tsv(text):
    return [line.split("\t") for line in text.splitlines()]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_flags(conformae, command):
    assert command in conformae("--help")
    assert "Required." in conformae(command, "--help")


def test_help_and_bad_flags_do_not_wait_for_jax():
    code = (
        "import sys; from conformae_jax.cli.main import main, COMMANDS\n"
        "for name in COMMANDS: main([name, '--help']); main([name, '--wrong'])\n"
        "assert not {'jax', 'pyarrow', 'scipy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "--data=demo"], "--out is required"),
        (["train", "--data=demo", "--out=x", "--rnak=3"], "Did you mean '--rank'"),
        (["train", "--data=demo", "--out=x", "--rank=big"], "--rank"),
        (["train", "--data=demo", "--out=x", "--scorer=unknown"], "--scorer=unknown"),
        (["train", "--data=demo", "--out=x", "--process_id=0"], "--coordinator"),
        (["train", "--data=demo", "--out=x", "more"], "Unexpected 'more'"),
        (["train", "--flagfile=missing.txt"], "missing.txt"),
        (["train", "--data=missing.tsv", "--out=x"], "missing.tsv"),
        (["predict", "--run=x", "--relation=r"], "--subject"),
        (["predict", "--run=x", "--subject=s"], "--relation"),
        (["evaluate", "--run=x", "--by=colour"], "--by=colour"),
        (["evaluate", "--run=x"], "holds no model"),
    ],
)
def test_an_invalid_argument_is_named_before_any_work(
    conformae, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert message in conformae(*arguments, fails=True)
    assert not list(tmp_path.iterdir())


def test_the_run_directory_keeps_the_contract(demo_run, demo_model):
    metrics = json.loads((demo_run / "metrics.json").read_text())
    for split in ("valid", "test"):
        assert metrics[split]["num_triples"] == len(getattr(demo_model.graph, split))
        assert 0 < metrics[split]["hits@1"] <= metrics[split]["mrr"] <= 1
    history = [json.loads(line) for line in (demo_run / "history.jsonl").read_text().splitlines()]
    assert [x["epoch"] for x in history] == list(range(1, len(history) + 1))
    assert np.all(np.diff([x["train_seconds"] for x in history]) > 0)
    header, *memberships = parse_tsv((demo_run / "concepts.tsv").read_text())
    assert header == ["entity", "view", "concept"]
    assert len({(e, view) for e, view, _ in memberships}) == 410 * 3
    assert "<html" in (demo_run / "report.html").read_text()


def test_default_settings_reach_the_demos_expected_mrr(demo_model):
    assert demo_model.metrics["prior"]["kept"]
    assert demo_model.metrics["test"]["mrr"] >= 0.80


def test_tables_keep_labels_as_text_and_replace_control_characters(capsys):
    print_table(["label", "count"], [["007", 1234], ["1e3", 0.5], ["\x1b[0m\n", 1]])
    print_table(["label", "count"], [])
    assert capsys.readouterr().out.splitlines() == [
        "label   count",
        "007     1,234",
        "1e3    0.5000",
        "\ufffd[0m\ufffd       1",
        "",
        "label  count",
        "",
    ]


def test_train_shows_metrics_concepts_and_links_from_its_own_flagfile(
    conformae, demo_run, demo_model, tmp_path
):
    run = shutil.copytree(demo_run, tmp_path / "run")  # Another worker may hold the shared one.
    printed = conformae("train", f"--flagfile={run}/flags.txt", f"--out={run}")
    assert f"{demo_model.metrics['test']['mrr']:.4f}" in printed
    assert demo_model.concepts()[0].name in printed
    assert "predicted object" in printed


def test_evaluate_repeats_the_metrics_and_lists_ranks(conformae, demo_run, demo_model, tmp_path):
    metrics = json.loads(conformae("evaluate", "--run", demo_run, "--json", "--by=side,degree"))
    for split in ("valid", "test"):
        assert metrics[split]["by_side"] == demo_model.metrics[split]["by_side"]
    assert "test by relation" in conformae("evaluate", "--run", demo_run, "--by=relation")

    test = [
        row
        for row in parse_tsv(conformae("evaluate", "--run", demo_run, "--ranks"))
        if row[5] == "test"
    ]
    assert np.mean(1 / np.array([x[3:5] for x in test], float)) == pytest.approx(
        metrics["test"]["mrr"]
    )
    (tmp_path / "mine.csv").write_text("\n".join(",".join(row[:3]) for row in test))
    file_metrics = json.loads(
        conformae("evaluate", "--run", demo_run, "--json", "--triples", tmp_path / "mine.csv")
    )
    assert file_metrics["test"]["mrr"] == metrics["test"]["mrr"]


def test_predict_takes_files_of_queries_and_candidates(conformae, demo_run, demo_model, tmp_path):
    (tmp_path / "q.tsv").write_text("?\ttreats\tgut_disease_1\nheart_drug_1\ttreats\t?\n")
    (tmp_path / "c.txt").write_text("skin_gene_1\nskin_gene_2\n")
    flags = ["--run", demo_run, "--queries", tmp_path / "q.tsv", "--candidates", tmp_path / "c.txt"]
    header, *links = parse_tsv(conformae("predict", *flags, "--top_k=1"))
    expected = demo_model.predict(
        queries=tmp_path / "q.tsv", candidates=["skin_gene_1", "skin_gene_2"], top_k=1
    )
    assert header == ["subject", "relation", "object", "score", "probability"]
    assert [tuple(row[:3]) for row in links] == [link[:3] for link in expected]

    header, *explained = parse_tsv(conformae("predict", *flags, "--top_k=1", "--explain"))
    assert [row[:5] for row in explained] == links
    assert header[5:8] == ["embedding", "counts", "roles"]
    for row in explained:
        assert sum(map(float, row[5:-2])) == pytest.approx(float(row[3]), abs=2e-3)


def test_concepts_neighbours_and_discover(conformae, demo_run, demo_model, tmp_path):
    types = "".join(f"{label}\t{label.split('_')[1]}\n" for label in demo_model.entities)
    (tmp_path / "types.tsv").write_text(types)
    output = json.loads(
        conformae("concepts", "--run", demo_run, "--json", "--types", tmp_path / "types.tsv")
    )
    assert output["scores"]["role"] == pytest.approx(demo_model.concept_scores()["role"])
    assert sum(x["size"] for x in output["concepts"] if x["view"] == "role") == 410
    entity_output = conformae("concepts", "--run", demo_run, "--entity", demo_model.entities[0])
    assert all(f"{x}:{demo_model.views[x][0]} " in entity_output for x in ("role", "community_1"))
    assert "against known types" in conformae("concepts", "--run", demo_run)

    _, nearest = parse_tsv(
        conformae("neighbours", "--run", demo_run, "--entity=gut_drug_1", "--top_k=1")
    )
    assert nearest[0] == demo_model.neighbours("gut_drug_1")[0][0]
    _, *links = parse_tsv(
        conformae("discover", "--run", demo_run, "--relation=treats", "--top_k=5")
    )
    assert [tuple(x[:3]) for x in links] == [x[:3] for x in demo_model.discover("treats", top_k=5)]


def test_a_tilde_is_the_home_directory(conformae, demo_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    conformae("export", "--run", demo_run, "--out=~/exported")
    assert [path.name for path in tmp_path.iterdir()] == ["exported"]


def test_inspect(conformae):
    statistics = json.loads(conformae("inspect", "--data=DEMO", "--json"))
    assert statistics["num_triples"] == len(cj.load_graph("demo").facts)
    assert "estimated seconds" in conformae("inspect", "--data=demo")


@pytest.mark.slow
def test_disjoint_edges_say_how_to_train_on_all(conformae, tmp_path):
    (tmp_path / "pairs.tsv").write_text("".join(f"a{i}\tr\tb{i}\n" for i in range(100)))
    flags = ["train", "--data", tmp_path / "pairs.tsv", "--out", tmp_path / "run", *TINY]
    assert "--train_on_all" in conformae(*flags, fails=True)
    conformae(*flags, "--train_on_all")
    assert len(cj.Model.load(tmp_path / "run").graph.train) == 100
    assert "--triples" in conformae("evaluate", "--run", tmp_path / "run", fails=True)


@pytest.mark.slow
def test_special_labels_stay_as_typed_from_file_to_export(conformae, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    facts = [
        (s, r, SPECIAL_LABELS[(i + j + 1) % 11])
        for i, s in enumerate(SPECIAL_LABELS)
        for j, r in enumerate(SPECIAL_RELATIONS)
    ]
    with (tmp_path / "odd.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file).writerows([("O", "R", "S"), *(fact[::-1] for fact in facts)])
    conformae(
        "train", "--data=odd.csv", "--encoding=utf-16", "--columns=S,R,O", "--out=first", *TINY
    )
    monkeypatch.chdir(tmp_path / "first")
    conformae("train", "--flagfile=flags.txt", "--out=../run")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "odd.csv").unlink()

    predict_flags = ["predict", "--run=run", "--subject=Smith, J", "--relation=isa", "--top_k=99"]
    hidden = {o for s, r, o in facts if (s, r) == ("Smith, J", "isa")}
    assert {row[2] for row in parse_tsv(conformae(*predict_flags))[1:]} == set(
        SPECIAL_LABELS
    ) - hidden - {"Smith, J"}
    assert "'=1+1" in [
        row[2] for row in csv.reader(io.StringIO(conformae(*predict_flags, "--csv")))
    ]

    (tmp_path / "new.tsv").write_text("0007\tISA\t007\n")
    assert "New entities: '0007'" in conformae(
        "add", "--run=run", "--triples=new.tsv", "--out=more"
    )
    assert "overwritten" in conformae(
        "add", "--run=run", "--triples=new.tsv", "--out=run", fails=True
    )
    conformae("export", "--run=more", "--out=export")
    assert "overwritten" in conformae("export", "--run=run", "--out=export", fails=True)
    model = cj.Model.load("more")
    np.testing.assert_array_equal(np.load("export/entity_embeddings.npy"), model.embeddings)
    listed = parse_tsv((tmp_path / "export/entities.tsv").read_text(encoding="utf-8"))
    assert tuple(row[0] for row in listed[1:]) == model.entities
    augmented = cj.load_graph("export/augmented")
    assert set(augmented.relations) == {*SPECIAL_RELATIONS, "_isa"}
    assert augmented.num_entities == 12 + len(set(model.roles))
    assert len(augmented.train) == len(model.graph.train) + 12
    statements = list(pyoxigraph.parse(path="export/augmented.nt"))
    assert sum(x.predicate.value.endswith("#type") for x in statements) == 12


def test_readable_names_go_in_and_come_out(conformae, demo_model, tmp_path):
    names = tuple(label.replace("_", " ").title() for label in demo_model.entities)
    graph = dataclasses.replace(demo_model.graph, names=names)
    dataclasses.replace(demo_model, graph=graph).save(tmp_path)
    header, link = parse_tsv(
        conformae(
            "predict", "--run", tmp_path, "--subject=Gut Drug 1", "--relation=treats", "--top_k=1"
        )
    )
    assert header[4:] == ["subject_name", "object_name", "probability"]
    assert (link[0], link[4]) == ("gut_drug_1", "Gut Drug 1")
