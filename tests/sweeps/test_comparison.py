"""`conformae compare` on synthetic metrics. The experiments' tests run it with real training."""

import csv
import json

import numpy as np
import pytest
from scipy import stats

from conformae_jax.cli.main import main
from conformae_jax.sweeps import sweep as sweeps
from conformae_jax.sweeps.comparison import ARMS, summarize_arms

# Seeds differ by far more than methods do, so only a paired test sees a gain.
SEED_NOISE = np.array([0.0, 0.2, 0.1, 0.3, 0.05, 0.25])


def make_metrics(mrr):
    return {"test": dict.fromkeys(("mrr", "hits@1", "hits@3", "hits@10"), float(mrr))}


def make_rows(seeds=5, **gains):
    def row(arm, seed):
        mrr = 0.4 + SEED_NOISE[seed] + gains.get(arm, 0) * (1 + seed / 10)
        return {"settings": {"seed": seed}, **make_metrics(mrr)}

    return {arm: [row(arm, seed) for seed in range(seeds)] for arm in ARMS}


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Runs the command. Each part of a prior is worth 0.01."""

    def train(sweep, run, measure):
        settings = sweep.resolve_settings(run)
        call.trained.append(settings)
        mrr = 0.4 + SEED_NOISE[run.config.seed] + 0.01 * len(settings.get("prior_parts", ()))
        return {"data": sweep.data, "settings": settings, "seconds": 0, **make_metrics(mrr)}

    def call(*flags):
        status = main(["compare", "--data=demo", f"--out={tmp_path}", *flags])
        return status, "".join(capsys.readouterr())

    call.trained = []
    monkeypatch.setattr(sweeps.Sweep, "_train_run", train)
    monkeypatch.setattr(sweeps.gc, "collect", lambda: 0)
    return call


@pytest.mark.parametrize(
    ("gains", "answer"),
    [
        ({}, "No gain"),
        ({"conforma": 0.01}, "Yes: ConFormA "),
        ({"conforma": 0.01, "conformae": 0.01, "random": 0.01}, "No gain"),
        ({"default": 0.02, "counts": 0.02}, "No gain"),
        ({"default": -0.01, "counts": -0.02}, "No gain"),
        ({"default": 0.02, "counts": 0.01}, "Yes: the default "),
    ],
)
def test_a_method_must_beat_the_baseline_and_its_control(gains, answer):
    assert summarize_arms(make_rows(**gains), 5)["answer"][0].startswith(answer)


def test_gains_are_paired_by_seed():
    rows = make_rows(6, conforma=0.01)
    rows["conforma"] = rows["conforma"][:0:-1]
    gain = next(x for x in summarize_arms(rows, 6)["gains"] if x["arm"] == "conforma")
    differences = 0.01 * (1 + np.arange(1, 6) / 10)
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    assert (gain["gain"], gain["interval"]) == pytest.approx(((low + high) / 2, (high - low) / 2))
    assert (gain["seeds"], gain["p"]) == (5, pytest.approx(2**-5))


def test_too_few_seeds_or_a_divergence_give_no_answer():
    assert summarize_arms(make_rows(4, default=0.1), 4)["answer"][0].startswith("Too few seeds")
    rows = make_rows()
    rows["default"][0] = {"settings": {"seed": 0}, "diverged": "Training diverged."}
    assert "diverged" in summarize_arms(rows, 5)["answer"][0]


def test_the_command_answers_and_saves(compare, tmp_path):
    status, text = compare("--rank=8")
    summary = json.loads((tmp_path / "comparison.json").read_text())
    assert status == 0 and "Yes: the default" in text and "\n".join(summary["answer"]) in text
    with (tmp_path / "comparison.tsv").open() as file:
        lines = {line["arm"]: line for line in csv.DictReader(file, delimiter="\t")}
    assert list(lines) == list(summary["arms"]) == list(ARMS)
    assert float(lines["counts"]["gain_over_baseline"]) == pytest.approx(0.01)
    assert len(compare.trained) == 5 * len(ARMS)
    assert {settings["rank"] for settings in compare.trained} == {8}


def test_more_seeds_and_other_shards_resume_from_the_rows(compare):
    assert "No answer yet" in compare("--seeds=1", "--shard=1", "--num_shards=2")[1]
    assert "Too few seeds" in compare("--seeds=2", "--noprogress")[1]
    assert len(compare.trained) == 2 * len(ARMS)


@pytest.mark.parametrize("flag", ["--rank=16", "--test_fraction=0.2"])
def test_another_comparison_is_not_overwritten(compare, tmp_path, flag):
    compare("--seeds=1")
    before = (tmp_path / "comparison.json").read_text()
    status, text = compare("--seeds=1", flag)
    assert status == 2 and "other data or settings" in text
    assert (tmp_path / "comparison.json").read_text() == before


@pytest.mark.parametrize(
    "flag",
    [
        "--seeds=0",
        "--method=baseline",
        "--concept_prior",
        "--shard=2",
        "--valid_fraction=0",
        "--test_fraction=0",
    ],
)
def test_a_bad_flag_is_named_before_any_work(compare, flag):
    status, text = compare(flag)
    assert status == 2 and flag.split("=")[0] in text
    assert not compare.trained
