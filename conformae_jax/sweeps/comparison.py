"""Whether concepts help on a graph: each method against its controls, over paired seeds."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from conformae_jax.config.settings import Config
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.evaluation.significance import compute_mean_interval, compute_wilcoxon_p_value
from conformae_jax.io import files
from conformae_jax.io.writers import write_table
from conformae_jax.sweeps.sweep import Row, Run, Shard, Sweep, get_test_mrr, pair_by_seed

ARMS: dict[str, dict[str, Any]] = {
    "baseline": {"method": "baseline"},
    # The prior needs a model with concepts. These are never trained on, and never read.
    "counts": {
        "method": "conforma",
        "first_concepts": "random",
        "max_isa_share": 0.0,
        "concept_prior": True,
        "prior_parts": ("counts",),
        "listwise": False,
    },
    "random": {"method": "conforma", "first_concepts": "random", "concept_prior": False},
    "conforma": {"method": "conforma", "concept_prior": False},
    "conformae": {"method": "conformae", "concept_prior": False},
    # The second stage and associations would add to this arm's gain something other than concepts.
    "default": {"concept_prior": True, "listwise": False, "num_associations": 0},
}
"""Each arm's overrides of the user's settings."""

CONTROLS = {"conforma": "random", "conformae": "random", "default": "counts"}
"""For an arm with learned concepts, the arm that differs only in not having them."""

ARM_NAMES = {
    "baseline": "the baseline",
    "counts": "counts alone",
    "random": "random concepts",
    "conforma": "ConFormA",
    "conformae": "ConFormAE",
    "default": "the default",
}
MIN_SEEDS = 5
"""With fewer seeds, the Wilcoxon test cannot reach the significance level, `_ALPHA`."""

_ALPHA = 0.05


def compare(
    graph: Graph, config: Config, out: Path, seeds: int = MIN_SEEDS, shard: Shard | None = None
) -> dict[str, Any]:
    """Trains each of `ARMS` with each seed, and returns what it saves as `comparison.json`.

    Args:
      graph: Must have validation and test triples.
      config: Shared by the arms. Its seed is the first.
      out: The output directory. Its finished runs are reused, also with more seeds.
      seeds: The number of seeds.
      shard: This process's part. The summary is of all the rows that the directory has.

    Raises:
      InputError: For a setting that the arms set, or an `out` that contains other files.
    """
    if seeds < 1:
        raise InputError(f"`seeds={seeds}` must be at least 1.")
    for name in ("method", "concept_prior"):
        if getattr(config, name) != getattr(Config(), name):
            raise InputError(f"Each arm of compare sets `{name}`. Omit it.")
    if not len(graph.valid):
        raise InputError("The prior needs validation triples. Set `valid_fraction` above 0.")
    runs = {
        arm: [Run(config.replace(**changes, seed=config.seed + i)) for i in range(seeds)]
        for arm, changes in ARMS.items()
    }
    sweep = Sweep(graph, out, about=_build_metadata(graph, config))
    sweep.train_pending([run for arm in runs.values() for run in arm], shard)
    with sweep.lock_directory():
        rows = {arm: [row for row in sweep.find_rows(runs[arm]) if row] for arm in ARMS}
        summary = {"seeds": seeds, "num_test_triples": len(graph.test)}
        summary |= summarize_arms(rows, seeds)
        files.write_json(out / "comparison.json", summary)
        with files.write_atomically(out / "comparison.tsv") as temporary_path:
            write_table(temporary_path, _build_columns(summary))
    return summary


def summarize_arms(rows: dict[str, list[Row]], seeds: int) -> dict[str, Any]:
    """Returns the `arms`' metrics, the paired `gains`, and the `answer` as sentences.

    An `interval` is the half-width of a 95% interval over seeds; None with only one.
    """
    converged = {arm: [row for row in rows[arm] if "diverged" not in row] for arm in ARMS}
    arms = {arm: _summarize_arm(x) for arm, x in converged.items() if x}
    gains: list[dict[str, Any]] = []
    baseline_pairs = [(arm, "baseline") for arm in ARMS if arm != "baseline"]
    for arm, reference in [*baseline_pairs, *CONTROLS.items()]:
        mrrs, reference_mrrs = pair_by_seed(converged[arm], converged[reference], get_test_mrr)
        if len(mrrs):
            gain, interval = _compute_interval(mrrs - reference_mrrs)
            p_value = compute_wilcoxon_p_value(mrrs, reference_mrrs)
            metrics = {"seeds": len(mrrs), "gain": gain, "interval": interval, "p": p_value}
            gains.append({"arm": arm, "over": reference, **metrics})

    finished = sum(map(len, rows.values()))
    if finished < seeds * len(ARMS):
        answer = [f"No answer yet: {finished} of {seeds * len(ARMS)} runs are finished."]
    elif diverged := finished - sum(map(len, converged.values())):
        answer = [f"No answer: {diverged} runs diverged. Lower --learning_rate, with a new --out."]
    else:
        answer = _format_answer(arms, {(x["arm"], x["over"]): x for x in gains}, seeds)
    return {"answer": answer, "arms": arms, "gains": gains}


def _build_metadata(graph: Graph, config: Config) -> dict[str, Any]:
    """Returns the inputs that identify a comparison, so that another cannot overwrite it."""
    from conformae_jax.artifacts.directory import compute_fingerprint

    values = dataclasses.asdict(config.replace(progress=True, train_on_all=None)).items()
    settings = {name: str(value) for name, value in values if value != getattr(Config(), name)}
    return {"data": compute_fingerprint(graph), "settings": settings}


def _compute_interval(values: Any) -> tuple[float, float | None]:
    mean, half_width = compute_mean_interval(values)
    return mean, None if math.isnan(half_width) else half_width


def _summarize_arm(rows: list[Row]) -> dict[str, Any]:
    mrrs = [get_test_mrr(row) for row in rows]
    mrr, interval = _compute_interval(mrrs)
    metrics = {"seeds": len(rows), "mrr": mrr, "interval": interval}
    for name in ("hits@1", "hits@3", "hits@10"):
        metrics[name] = _compute_interval([row["test"][name] for row in rows])[0]
    metrics["priors_kept"] = sum(row.get("prior_kept", False) for row in rows)
    return metrics | {"mrr_by_seed": {str(x["settings"]["seed"]): get_test_mrr(x) for x in rows}}


def _format_answer(arms: dict[str, Any], gains: dict[tuple, Any], seeds: int) -> list[str]:
    def is_better(arm: str, reference: str) -> bool:
        return gains[arm, reference]["p"] < _ALPHA and gains[arm, reference]["gain"] > 0

    best = max(arms, key=lambda arm: arms[arm]["mrr"])
    highest = f"The highest mean MRR is {arms[best]['mrr']:.4f}, of {ARM_NAMES[best]}."
    if seeds < MIN_SEEDS:
        return [f"Too few seeds to tell: the test needs --seeds={MIN_SEEDS} or more.", highest]
    improved_arms = [x for x in CONTROLS if is_better(x, "baseline") and is_better(x, CONTROLS[x])]
    lines = [
        f"Yes: {ARM_NAMES[arm]} beats the baseline by {gains[arm, 'baseline']['gain']:.4f} MRR, "
        f"and {ARM_NAMES[CONTROLS[arm]]} by {gains[arm, CONTROLS[arm]]['gain']:.4f}."
        for arm in improved_arms
    ] or ["No gain from concepts is shown: no method beats both the baseline and its control."]
    if improved_arms == ["default"]:
        lines.append(
            "That gain may also come from the prior's paths and neighbours: "
            "--prior_parts=counts,roles,communities leaves them out."
        )
    lines += [
        f"Without learned concepts, {ARM_NAMES[arm]} beat the baseline by "
        f"{gains[arm, 'baseline']['gain']:.4f}."
        for arm in ("counts", "random")
        if is_better(arm, "baseline")
    ]
    return [*lines, highest]


def _build_columns(summary: dict[str, Any]) -> dict[str, list[Any]]:
    """Returns a row for each arm, with its gains over the baseline and over its control."""
    arms = summary["arms"]
    gains = {(x["arm"], x["over"]): x for x in summary["gains"]}
    columns = {"arm": list(arms)}
    for name in ("seeds", "mrr", "interval", "hits@1", "hits@3", "hits@10"):
        columns[name] = [x[name] for x in arms.values()]
    columns["control"] = [CONTROLS.get(arm) for arm in arms]
    for label, references in ("baseline", dict.fromkeys(arms, "baseline")), ("control", CONTROLS):
        paired = [gains.get((arm, references.get(arm)), {}) for arm in arms]
        for name in ("gain", "interval", "p"):
            columns[f"{name}_over_{label}"] = [gain.get(name) for gain in paired]
    return columns
