import dataclasses
import importlib
import importlib.util
import json
import math
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from conformae_jax import Adagrad, ComplEx, DistMult, Reciprocal, Trainer
from conformae_jax.data.edges import build_edges

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))  # Last, so that an installed wheel is still the package under test.
harness, profiles, tables, graphs, ranking, training = (
    importlib.import_module(f"experiments.benchmarks.{name}")
    for name in (
        "harness",
        "profiles",
        "tables",
        "jobs.graphs",
        "sections.ranking",
        "sections.training",
    )
)


def run_benchmarks(*flags):
    argv = [sys.executable, "-m", "experiments.benchmarks.main", "--profile=smoke", *flags]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def runner(tmp_path):
    return harness.Runner(profiles.PROFILES["smoke"], tmp_path)


@pytest.mark.slow
def test_the_cheap_sections_print_and_save_their_tables(tmp_path):
    process = run_benchmarks("--only=step,ranking", f"--out={tmp_path}")
    assert process.returncode == 0, process.stderr
    assert process.stdout == (tmp_path / "results.md").read_text()
    assert f"jax {jax.__version__}" in process.stdout
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    assert list(sections) == ["machine", "step", "ranking"]

    (step,) = sections["step"]["tables"][0]["rows"]
    assert step["our ms"] > 0 and step["our % of peak"] > 0 and 0.01 < step["our GB"] < 10
    ours, *peers = sections["ranking"]["tables"][0]["rows"]
    assert ours["queries/s"] > 0
    for package, row in zip(("torch", "pykeen"), peers, strict=True):
        if importlib.util.find_spec(package):
            assert row["% equal to ours"] == 100
        else:
            assert row["our speed-up"] is None and "is not installed" in process.stdout

    repeated = run_benchmarks("--only=step", f"--out={tmp_path}")
    assert repeated.returncode != 0 and "nothing is overwritten" in repeated.stderr


def test_an_unknown_section_is_refused_before_any_work(tmp_path):
    process = run_benchmarks("--only=steps", f"--out={tmp_path / 'out'}")
    assert process.returncode != 0 and "--only=steps is not one of" in process.stderr
    assert not (tmp_path / "out").exists()


def test_an_absent_data_set_is_a_note_and_a_crash_is_a_failure(runner, tmp_path, monkeypatch):
    monkeypatch.setenv("CONFORMAE_DATA", str(tmp_path / "nothing"))
    assert runner.prepare_sources(["wn18rr"]) == {}
    assert "wn18rr is not in" in runner.notes[-1] and not runner.has_failed
    assert math.isnan(runner.run_command("trian")["wall"])
    assert "Unknown command" in runner.notes[-1] and runner.has_failed


@pytest.mark.parametrize(("deadline", "verb"), [(0, "Skipped"), (0.05, "Stopped")])
def test_nothing_runs_past_the_deadline(runner, deadline, verb, monkeypatch):
    monkeypatch.setattr(harness.time, "monotonic", lambda: runner._started)
    runner.profile = dataclasses.replace(runner.profile, deadline=deadline)
    assert not runner.run_job("ours.time_matmul", size=512, repeats=10**6)
    assert runner.notes == [f"{verb} ours.time_matmul: the profile's deadline passed."]


def test_a_generated_graph_has_its_size_skewed_degrees_and_structure():
    num_entities, num_triples, *_ = profiles.GENERATED["generated-3k"]
    triples = graphs.generate_triples(0, num_entities, num_triples)
    assert len(np.unique(triples, axis=0)) == len(triples) == num_triples
    degrees = np.bincount(triples[:, ::2].ravel(), minlength=num_entities)
    assert degrees.min() >= 1 and degrees.max() > 20 * np.median(degrees)

    def compute_shared_pair_fraction(triples):
        """How often two answers of one query are also both answers of another."""
        answers = {}
        for subject, relation, answer in triples.tolist():
            answers.setdefault((subject, relation), set()).add(answer)
        pairs = [(a, b) for each in answers.values() for a in each for b in each if a < b]
        return 1 - len(set(pairs)) / len(pairs)

    shuffled = triples.copy()
    shuffled[:, 2] = np.random.default_rng(0).permutation(triples[:, 2])
    assert compute_shared_pair_fraction(triples) > 2 * compute_shared_pair_fraction(shuffled)


def test_a_target_that_is_never_reached_gives_no_time():
    history = [{"valid_mrr": mrr, "train_seconds": i} for i, mrr in enumerate([0.1, 0.3, 0.2, 0.4])]
    assert training.find_first_epoch(history, 0.3) is history[1]
    assert math.isnan(training.find_first_epoch(history, 0.5)["train_seconds"])


def test_ranks_agree_only_if_both_sides_do():
    ours = {"ranks": [[1, 2], [3, 4.5], [5, 6]]}
    assert ranking.compute_agreement(ours, {"ranks": [[1, 2], [3, 4]]}) == 0.5
    assert math.isnan(ranking.compute_agreement(ours, harness.make_nan_result()))


def test_a_missing_metric_is_a_dash_and_null():
    table = tables.Table("Title", "Caption.", [{"a": "x|y", "b": math.nan, "c": 1234.5678}])
    assert table.format_markdown().splitlines()[-1] == r"| x\|y | -   | 1,235 |"
    assert tables.serialize_results(table)["rows"][0]["b"] is None


@pytest.mark.parametrize(("name", "scorer"), [("complex", ComplEx(4)), ("distmult", DistMult(4))])
def test_the_pytorch_peer_takes_our_step(name, scorer, exact_products):
    torch = pytest.importorskip("torch")
    from experiments.benchmarks.jobs import pytorch

    key, triples = jax.random.key(0), np.random.default_rng(0).integers(0, [12, 3, 12], (10, 3))
    trainer = Trainer(Reciprocal(scorer), Adagrad(0.1), regularization=0.1, init_scale=0.5)
    state = trainer.init(key, 12, 3)

    def get_tables(params):
        relations = np.array(params.relations).reshape(-1, scorer.entity_size)
        return np.array(params.entities[: params.num_entities]), relations

    model = pytorch.Factorization(*get_tables(state.params), name)
    epoch = pytorch.make_epoch(model, regularization=0.1)
    # Adagrad's first step has only the gradient's sign, so it takes more to check its size.
    for _ in range(3):
        state, loss = trainer.epoch(key, state, jnp.asarray(triples))
        assert epoch(torch.from_numpy(build_edges(triples)), 20) == pytest.approx(
            float(loss), rel=1e-5
        )
    for ours, theirs in zip(get_tables(state.params), model.parameters(), strict=True):
        np.testing.assert_allclose(theirs.detach(), ours, atol=1e-4)
