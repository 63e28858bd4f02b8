"""The results of default settings on one file, and on edge-case graphs and damaged runs."""

import collections
import dataclasses
import json
import logging

import filelock
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.cli.main import main
from conformae_jax.pipeline import priors

TINY = ["--method=baseline", "--rank=4", "--epochs=2", "--noprogress"]


def generate_people():
    """Returns 900 people's facts, and the mirrors removed from 5% of their friendships."""
    rng = np.random.default_rng(0)
    facts = [(f"p{i}", "resides", f"c{i % 30}") for i in range(900)]
    facts += [(f"p{i}", "owns", f"i{rng.integers(40)}") for i in range(900)]
    removed = []
    for a in range(900):
        for b in range(a + 30, 900, 30):
            if rng.random() < 0.13:
                pair = [(f"p{a}", "friend", f"p{b}"), (f"p{b}", "friend", f"p{a}")]
                if rng.random() < 0.05:
                    removed.append(pair.pop(rng.integers(2)))
                facts += pair
    return facts, removed


FACTS, REMOVED_MIRRORS = generate_people()


def write_triples(path, triples):
    path.write_text("".join("\t".join(triple) + "\n" for triple in triples))
    return path


def parse_rows(text):
    return [tuple(line.split("\t")) for line in text.splitlines()[1:]]


@pytest.fixture(scope="session")
def people_run(demo_run):
    """The directory of a default run on `FACTS`, shared by all workers."""
    run = demo_run.with_name("people_run")
    with filelock.FileLock(f"{run}.lock"):
        data = write_triples(run.with_suffix(".tsv"), FACTS)
        assert main(["train", f"--data={data}", f"--out={run}", "--noprogress"]) == 0
    return run


@pytest.fixture(scope="session")
def people_model(people_run):
    return cj.Model.load(people_run)


def test_inspect_counts_no_leak(conformae, tmp_path):
    data = write_triples(tmp_path / "people.tsv", FACTS)
    leaks = json.loads(conformae("inspect", "--data", data, "--json"))["leaks"]
    assert leaks["valid"] == leaks["test"] == {"in_train": 0, "mirrored": 0, "inverse": 0}


def test_each_removed_mirror_is_predicted_first(people_model):
    counts = collections.Counter(subject for subject, _, _ in REMOVED_MIRRORS)
    links = people_model.predict(queries=[(x, "friend", None) for x in counts], top_k=3)
    first_links = [link[:3] for i, link in enumerate(links) if i % 3 < counts[link.subject]]
    assert set(first_links) == set(REMOVED_MIRRORS)
    assert np.mean([x.probability for x in links if x[:3] in REMOVED_MIRRORS]) > 0.8


def test_the_files_own_answer_is_first_when_nothing_is_hidden(people_model):
    expected = [fact for fact in FACTS if fact[1] == "owns"]
    links = people_model.predict(queries=[(*x[:2], None) for x in expected], top_k=1, hide="none")
    assert [link[:3] for link in links] == expected


def test_discover_lists_no_second_city_and_each_friendship_once(conformae, people_run):
    links = {
        row[:3] for row in parse_rows(conformae("discover", "--run", people_run, "--top_k=100"))
    }
    assert len(links) == 100
    residents = [subject for subject, relation, _ in links if relation == "resides"]
    assert len(residents) <= 10 and not any(x.startswith("p") for x in residents)
    assert not links & {link[::-1] for link in links}


def test_evaluate_reports_the_metrics_from_before_training_on_all(conformae, people_run, tmp_path):
    saved = json.loads((people_run / "metrics.json").read_text())
    assert saved["prior"]["kept"]
    assert 0.2 < saved["test"]["mrr"] < 0.4
    assert "Measured before" in conformae("evaluate", "--run", people_run)
    metrics = conformae("evaluate", "--run", people_run, "--json", "--by=relation,frequency,side")
    assert json.loads(metrics) == {name: saved[name] for name in ("valid", "test", "measured")}

    rows = parse_rows(conformae("evaluate", "--run", people_run, "--ranks"))
    ranks = np.array([row[3:5] for row in rows if row[5] == "test"], float)
    assert np.mean(1 / ranks) == pytest.approx(saved["test"]["mrr"])
    data = write_triples(tmp_path / "test.tsv", [row[:3] for row in rows if row[5] == "test"])
    metrics = json.loads(conformae("evaluate", "--run", people_run, "--json", "--triples", data))
    assert (metrics["test"]["mrr"], metrics["measured"]) == (
        saved["test"]["mrr"],
        saved["measured"],
    )


def test_a_query_from_the_wrong_side_is_warned_of(people_model, caplog):
    queries = [(f"p{i}", "resides", None) for i in range(20)] + [("i0", "resides", None)]
    people_model.predict(queries=queries)
    assert not caplog.text
    people_model.predict(queries=[*queries, ("c0", "resides", None)])
    assert "'c0' is only ever the object of 'resides'" in caplog.text
    assert "`object`" in caplog.text


def test_add_names_near_matches_and_keeps_the_metrics(
    conformae, people_run, people_model, tmp_path
):
    subject, relation, object_ = people_model.graph.test[0]
    entities = people_model.entities
    held_out = (entities[subject], people_model.relations[relation], entities[object_])
    triples = [("P17", "friend", "p3"), ("p1", "freind", "p3"), held_out]
    data = write_triples(tmp_path / "new.tsv", triples)
    printed = conformae("add", "--run", people_run, "--triples", data, "--out", tmp_path / "run")
    assert "New facts: 2" in printed
    assert "'P17' as a new entity. Did you mean 'p17'?" in printed
    assert "'freind' as a new relation. Did you mean 'friend'?" in printed
    before, after = people_model.evaluate(), cj.Model.load(tmp_path / "run").evaluate()
    for split in ("valid", "test"):  # The baseline counts the added facts.
        del before[split]["degree_baseline"], after[split]["degree_baseline"]
    assert after == before


@pytest.mark.slow
def test_every_command_works_after_adding_a_separate_component(conformae, demo_run, tmp_path):
    data, run = write_triples(tmp_path / "new.tsv", [("x", "treats", "y")]), tmp_path / "run"
    assert "Did you mean" not in conformae(
        "add", "--run", demo_run, "--triples", data, "--out", run
    )
    links = parse_rows(conformae("predict", "--run", run, "--subject=x", "--relation=treats"))
    assert len(links) == 10
    assert "role:" in conformae("concepts", "--run", run, "--entity=x")
    assert len(parse_rows(conformae("neighbours", "--run", run, "--entity=y"))) == 10
    conformae("export", "--run", run, "--out", tmp_path / "export")
    assert "x\ttreats\ty" in (tmp_path / "export/augmented/train.tsv").read_text()


@pytest.fixture(scope="module")
def edge_case_data(tmp_path_factory):
    """Given splits: `likes` has a self loop, and `envies` occurs only in test."""
    directory = tmp_path_factory.mktemp("odd_data")
    train = [(f"e{i}", r, f"e{(i + 1) % 9}") for i in range(9) for r in ("knows", "likes")]
    write_triples(directory / "train.tsv", [*train, ("e0", "likes", "e0")])
    write_triples(directory / "valid.tsv", [("e0", "knows", "e2")])
    write_triples(directory / "test.tsv", [("e1", "knows", "e3"), ("e1", "envies", "e4")])
    return directory


@pytest.fixture
def edge_case_run(conformae, edge_case_data, tmp_path):
    conformae("train", "--data", edge_case_data, "--out", tmp_path / "run", *TINY)
    return tmp_path / "run"


def test_a_self_link_needs_a_self_loop_in_train(edge_case_run):
    model = cj.Model.load(edge_case_run)
    for query in ({"subject": "e5"}, {"object": "e5"}):
        for relation, expected in {"knows": 8, "likes": 9}.items():
            links = model.predict(**query, relation=relation, hide="none")
            assert len(links) == expected
            assert any(x.subject == x.object for x in links) == (relation == "likes")


def test_an_untrained_relation_is_named_and_refused(conformae, edge_case_run, caplog):
    assert "no training triple: 'envies'" in caplog.get_records("setup")[0].getMessage()
    for command in (["predict", "--subject=e1"], ["discover"]):
        message = conformae(*command, "--run", edge_case_run, "--relation=envies", fails=True)
        assert "Untrained relation: 'envies'" in message
    model = cj.Model.load(edge_case_run)
    assert {link.relation for link in model.discover(top_k=999)} == {"knows", "likes"}
    added = model.add([("e2", "envies", "e5")])
    assert added.predict("e2", "envies")
    assert (added.params.relations[0] != model.params.relations[0]).all()


@pytest.mark.parametrize("name", ["metrics.json", "history.jsonl", "report.html", "concepts.tsv"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_train_rewrites_a_damaged_output(
    conformae, edge_case_data, edge_case_run, caplog, name, is_deleted
):
    path, model_path = edge_case_run / name, edge_case_run / "model.safetensors"
    expected, model_time = path.read_bytes(), model_path.stat().st_mtime_ns
    path.write_bytes(expected[:-12])
    if is_deleted:
        path.unlink()
    assert conformae("predict", "--run", edge_case_run, "--subject=e1", "--relation=knows")
    is_reported = f"{name} is damaged. Run the same train command" in caplog.text
    assert is_reported == (".json" in name and not is_deleted)
    conformae("train", "--data", edge_case_data, "--out", edge_case_run, *TINY)
    assert (path.read_bytes(), model_path.stat().st_mtime_ns) == (expected, model_time)


def test_add_recomputes_truncated_metrics(edge_case_run, tmp_path):
    expected = json.loads((edge_case_run / "metrics.json").read_text())
    (edge_case_run / "metrics.json").write_text("{")
    added = cj.Model.load(edge_case_run).add([("e2", "knows", "e5")])
    assert added.metrics.items() > expected.items()


def test_the_log_says_why_one_validation_triple_keeps_no_prior(demo_model, caplog, monkeypatch):
    graph = dataclasses.replace(demo_model.graph, valid=demo_model.graph.valid[:1])
    model = dataclasses.replace(demo_model, graph=graph, prior=None, valid_ranks=np.full((1, 2), 9))
    monkeypatch.setattr(priors, "fit_stages", lambda *_: (None, np.ones((1, 2)), {}))
    with caplog.at_level(logging.INFO, "conformae_jax"):
        assert not priors.try_prior(model, demo_model.prior.rules).metrics["prior"]["kept"]
    assert "not kept: one validation triple is too few" in caplog.text


def test_a_noisy_mrr_gain_keeps_the_prior_if_log_ranks_improve(demo_model):
    plain_ranks = np.repeat([1, 2, 200], [20, 20, 60])[:, None].repeat(2, axis=1)
    prior_ranks = np.repeat([2, 1, 50], [20, 20, 60])[:, None].repeat(2, axis=1)
    generated = dataclasses.replace(demo_model.graph, generated_splits=("valid", "test"))
    assert priors._should_keep_prior(generated, plain_ranks, prior_ranks)
    assert not priors._should_keep_prior(generated, prior_ranks, plain_ranks)
    assert not priors._should_keep_prior(demo_model.graph, plain_ranks, prior_ranks)


def test_a_star_trains_on_every_triple_without_metrics(conformae, tmp_path):
    data = write_triples(tmp_path / "star.tsv", [("hub", "r", f"leaf{i}") for i in range(50)])
    assert "no metrics" in conformae("train", "--data", data, "--out", tmp_path / "run", *TINY)
    assert len(cj.Model.load(tmp_path / "run").graph.train) == 50
