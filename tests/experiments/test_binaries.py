"""Every experiment at its smoke size, over one store of rows."""

import contextlib
import importlib
import json
import shutil
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score

from conformae_jax import Config, load_graph
from conformae_jax.cli.main import main as conformae
from conformae_jax.data.statistics import assign_frequency_bins
from conformae_jax.pipeline import fitting
from conformae_jax.sweeps import sweep

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))  # Last, so that an installed wheel is still the package under test.
study = importlib.import_module("experiments.study")
measures = importlib.import_module("experiments.measures")
tables = importlib.import_module("experiments.tables")

SMOKE = "--flagfile=experiments/flags/smoke.flags"
SMALL_PRIOR = "--prior_parts=roles"  # All the parts together take far longer to compile.
FEWER_ARMS = "--arms=baseline,random"  # The others would cluster or compile again.


def run_experiment(name, out, *flags):
    experiment = importlib.import_module(f"experiments.{name}").run_experiment
    with contextlib.chdir(ROOT):
        return study.main(experiment, [SMOKE, SMALL_PRIOR, f"--out={out}", *flags])


def render_page(name, out, *flags):
    assert run_experiment(name, out, *flags) == 0
    return (out / "smoke" / f"{name}.md").read_text(encoding="utf-8")


def run_program(name, *flags):
    run_command = importlib.import_module(f"experiments.{name}").run_command
    assert study.run_program(name, run_command, "", flags) == 0


def read_rows(out):
    return [json.loads(line) for line in (out / "rows-0.jsonl").read_text().splitlines()]


def find_table_row(text, *first):
    """Returns the fields of the first line of a table that starts with `first`."""
    lines = ([x.strip() for x in line.split("|")[1:-1]] for line in text.splitlines())
    return next(line for line in lines if line[: len(first)] == list(first))


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """Disables most XLA optimisations, and the sweep's freeing of memory between runs."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "clear_caches", lambda: None)
        patch.setattr(sweep, "gc", types.SimpleNamespace(collect=lambda: 0))
        yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    assert run_experiment("link_prediction", out) == 0
    return out


@pytest.fixture
def out(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "results")


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(fitting, "fit", lambda *_: pytest.fail("trained again"))


def test_the_table_follows_from_the_rows(out, no_training):
    text = render_page("link_prediction", out)
    baseline, conformae = (
        np.array([x["test"]["mrr"] for x in read_rows(out)[start : start + 2]]) for start in (0, 6)
    )
    half = stats.sem(conformae) * stats.t.ppf(0.975, 1)
    line = find_table_row(text, "ComplEx 8", "ConFormAE")
    assert line[2:4] == ["2", f"{conformae.mean():.4f} ± {half:.4f}"]
    assert line[5].startswith(f"{np.mean(conformae - baseline):+.4f} ± ")
    assert find_table_row(text, "ComplEx 8", "Random concepts")[2] == "2"
    assert find_table_row(text, "ComplEx 8", "Our default")[2] == "2"
    assert ["prior_kept" in row for row in read_rows(out)] == [False] * 8 + [True] * 2
    assert "2 of 2 runs kept theirs" in text
    assert (out / "smoke" / "link_prediction.png").read_bytes().startswith(b"\x89PNG")
    assert str(out) not in text + json.dumps(read_rows(out))


def test_rows_hold_what_the_model_gives(trained):
    graph, row = load_graph("demo"), read_rows(trained)[4]
    model = fitting.fit(graph, Config(**row["settings"] | {"max_isa_share": np.inf}))
    ranks = model.ranks(graph.test)
    assert row["test"]["mrr"] == pytest.approx(np.mean(1 / ranks), abs=1e-6)
    stored = measures.unpack_ranks(row["object_ranks"])
    np.testing.assert_array_equal(stored, np.minimum(ranks[:, 0], measures.MAX_RANK))
    labels, bins = assign_frequency_bins(graph)
    assert sum(count for _, count in row["bins"].values()) == len(graph.test)
    for name, (mrr, _) in row["bins"].items():
        mask = bins[graph.test[:, 1]] == labels.index(name)
        assert mrr == pytest.approx(np.mean(1 / ranks[mask]), abs=1e-6)
    true_types = [label.split("_")[1] for label in graph.entities]
    nmi = normalized_mutual_info_score(true_types, model.roles)
    assert row[measures.Measures.from_graph("demo", graph).concepts]["nmi"] == pytest.approx(
        nmi, abs=1e-6
    )


@pytest.mark.parametrize(
    ("name", "flags", "line"),
    [
        ("data_statistics", [], ["Ours"]),
        ("frequency_bins", [], ["ComplEx 8", "Our default", "2"]),
        ("largest_gains", [], ["Subject", "Relation", "Object"]),
        (
            "concept_quality",
            ["--arms=baseline,random,conforma,default"],
            ["ComplEx 8, clustered embeddings", "Baseline", "2", "8"],
        ),
    ],
)
def test_experiments_that_share_every_run(out, no_training, name, flags, line):
    assert find_table_row(render_page(name, out, *flags), *line)


@pytest.mark.parametrize(
    ("name", "flags", "line"),
    [
        ("concept_quality", [], ["ComplEx 8, from paths", "ConFormAE", "1"]),
        ("grid_search", [], ["Baseline", "1", "0.1", "128", "0.1"]),
        ("reciprocal", [FEWER_ARMS], ["ComplEx 8, reciprocal", "Random concepts", "1"]),
        ("embedding_concepts", [FEWER_ARMS], ["ComplEx 8, 8 from embeddings", "ConFormA", "1"]),
        ("sparsification", [FEWER_ARMS], ["ComplEx 8, 50%", "Random concepts", "1"]),
        ("ablations", [], ["ComplEx 8, kmeans", "ConFormA", "1"]),
    ],
)
def test_experiments_that_add_runs(out, name, flags, line):
    before = len(read_rows(out))
    assert find_table_row(render_page(name, out, "--study_seeds=1", *flags), *line)
    settings = [json.dumps(row["settings"]) for row in read_rows(out)]
    assert before < len(settings) == len(set(settings))


def test_other_types_are_scored_anew(out):
    entities = load_graph("demo").entities
    flags = ["--arms=random", "--study_seeds=1"]
    all_scores = []
    for part in (0, 1):  # Two types either way: by organ, then by kind.
        type_labels = [label.split("_")[part] < "g" for label in entities]
        types = out.parent / "types.tsv"
        types.write_text("".join(f"{x}\t{y}\n" for x, y in zip(entities, type_labels, strict=True)))
        before = len(read_rows(out))
        text = render_page("concept_quality", out, *flags, f"--types={types}")
        (row,) = read_rows(out)[before:]
        (scores,) = (x for name, x in row.items() if name.startswith("concepts/"))
        assert find_table_row(text, "ComplEx 8", "Random concepts")[5] == f"{scores['ami']:.3f}"
        all_scores.append(scores)
    assert all_scores[0] != all_scores[1]


def test_only_the_default_has_a_prior_and_a_plan_tells_runs_apart(tmp_path, capsys, no_training):
    assert (
        run_experiment("ablations", tmp_path, "--dry_run", "--preset=default", "--study_seeds=1")
        == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(set(lines)) > 5
    assert sum("with a prior" in line for line in lines) == 1


def test_bins_need_the_whole_graph(tmp_path, capsys, no_training):
    assert run_experiment("frequency_bins", tmp_path, "--train_fraction=0.5") == 2
    assert "--train_fraction" in capsys.readouterr().err


def test_the_largest_gain_comes_first(out, no_training):
    graph = load_graph("demo")
    before, after = (measures.unpack_ranks(read_rows(out)[i]["object_ranks"]) for i in (0, 4))
    best = max(range(len(before)), key=lambda i: 1 / after[i] - 1 / before[i])
    subject, relation, object_ = graph.test[best]
    first = render_page("largest_gains", out, "--arms=conforma").split("---|\n")[1]
    assert find_table_row(first)[:3] == [
        graph.entities[subject],
        graph.relations[relation],
        graph.entities[object_],
    ]


def test_a_partly_finished_sweep_is_drawn(out, no_training):
    (out / "rows-0.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in read_rows(out)[:3]))
    text = render_page("link_prediction", out, "--notrain")
    assert "3 of 10 runs" in text
    assert find_table_row(text, "ComplEx 8", "Random concepts")[2] == "1 of 2"
    assert find_table_row(text, "ComplEx 8", "ConFormA")[2:4] == ["0 of 2", "-"]


def test_the_sampled_softmax_is_marked_and_kept_apart(out, no_training):
    flags = ["--notrain", "--num_negatives=16", "--arms=baseline"]
    assert "0 of 2 runs" in render_page("link_prediction", out, *flags)
    row = read_rows(out)[0]
    row["settings"]["num_negatives"] = 16
    (out / "rows-1.jsonl").write_text(json.dumps(row))
    assert find_table_row(
        render_page("link_prediction", out, *flags), "ComplEx 8", "Baseline †", "1 of 2"
    )


def test_the_papers_mrr_is_shown_beside_ours(tmp_path, no_training):
    data = tmp_path / "umls"
    data.write_text("".join(f"e{i}\tr\te{j}\n" for i in range(20) for j in range(20)))
    flags = ["--notrain", f"--data={data}", "--ranks=200"]
    text = render_page("link_prediction", tmp_path / "out", *flags)
    published = (ROOT / "experiments" / "paper.csv").read_text()
    paper_mrr = find_table_row(text, "ComplEx 200", "ConFormA")[4]
    assert f"links,umls,complex,200,,conforma,{paper_mrr}," in published


@pytest.mark.parametrize(
    "path",
    sorted((ROOT / "experiments" / "flags").glob("*/*.flags")),
    ids=lambda x: f"{x.parent.name}/{x.stem}",
)
def test_flagfiles_make_a_plan(path, tmp_path, capsys, no_training):
    flags = [f"--flagfile={path}", "--data=demo", "--dry_run", "--seeds=1"]
    assert run_experiment("link_prediction", tmp_path / "out", *flags) == 0
    assert "runs to train" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flag",
    ["--ranks=big", "--ranks=", "--arms=best", "--seeds=0", "--rank=8", "--name=../x", "--shard=1"],
)
def test_a_bad_flag_is_named(flag, tmp_path, capsys, no_training):
    assert run_experiment("link_prediction", tmp_path / "out", flag) == 2
    message = capsys.readouterr().err
    assert flag.split("=")[0] in message and "`" not in message


def test_a_label_stays_in_its_field():
    assert tables.format_table(["x"], [["a|b\n<i>"]]).splitlines()[2] == r"| a\|b \<i> |"


@pytest.mark.slow
def test_compare_trains_its_six_arms(tmp_path, capsys):
    """Here, and not with the other tests of `compare`, to share compiled programs."""
    flags = ["--data=demo", f"--out={tmp_path}", "--rank=8", "--epochs=2", "--seeds=1", "--json"]
    assert conformae(["compare", *flags, SMALL_PRIOR, "--noprogress"]) == 0
    assert len(json.loads(capsys.readouterr().out)["arms"]) == 6
    priors = [row["settings"]["prior_parts"] for row in read_rows(tmp_path) if "prior_kept" in row]
    assert priors == [["counts"], ["roles"]]


def test_the_ingredients_build_up_to_the_default(out, monkeypatch):
    fit, requested_parts = fitting.fit, []

    def fit_without_prior(graph, config):  # Each partial prior would compile its own programs.
        requested_parts.append(config.prior_parts if config.concept_prior else ())
        return fit(graph, config.replace(concept_prior=False))

    monkeypatch.setattr(fitting, "fit", fit_without_prior)
    before = len(read_rows(out))
    text = render_page("ingredients", out, "--seeds=1", "--study_seeds=1")
    settings = [row["settings"] for row in read_rows(out)[before:]]
    assert [len(x.get("prior_parts", ())) for x in settings] == [0, 0, 0, 1, 2, 3]
    assert list(map(len, requested_parts)) == [0, 0, 0, 1, 2, 3]
    assert {x["preset"] for x in settings} == {"default"}
    line = find_table_row(text, "ComplEx 8, prior of counts + roles")
    assert line[3] == f"{read_rows(out)[-2]['test']['mrr']:.4f}"


def test_the_taxonomy_and_type_completion_are_scored_beside_their_controls(demo_run, capsys):
    run_program("taxonomy", "--data=demo", "--seeds=1")
    assert find_table_row(capsys.readouterr().out, "Taxonomy")[-1] == "1.000"
    run_program("type_completion", f"--run={demo_run}", "--seeds=1")
    assert float(find_table_row(capsys.readouterr().out, "10%, ours")[1]) > 0.95


@pytest.mark.parametrize("control", ["train_only", "random_split"])
def test_a_control_without_a_prior_has_the_mrr_of_its_embeddings(control, capsys):
    flags = ("--data=demo", "--seeds=1", "--method=baseline", "--rank=8", "--epochs=6")
    run_program("controls", f"--control={control}", *flags)
    _, embeddings, model = find_table_row(capsys.readouterr().out, "Test MRR")
    assert 0.3 < float(embeddings) == float(model)


def test_the_control_of_type_completion_is_logistic_regression():
    rng = np.random.default_rng(0)
    rows = rng.random((80, 6), np.float32)
    targets = (rows[:, :2] + 0.3 * rng.normal(size=(80, 2)) > 0.5).astype(np.float32)
    fit_control = importlib.import_module("experiments.type_completion").fit_control
    actual = fit_control(sparse.csr_array(rows), targets, sparse.csr_array(rows))
    expected = LogisticRegression(C=30, tol=1e-6).fit(rows, targets[:, 1]).predict_proba(rows)
    np.testing.assert_allclose(actual[:, 1], expected[:, 1], atol=2e-3)
