"""Markdown from the rows of groups, however many of their runs are finished."""

import csv
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from conformae_jax.evaluation.significance import compute_mean_interval, compute_wilcoxon_p_value
from conformae_jax.sweeps.sweep import Row, get_test_mrr, pair_by_seed
from experiments.study import RunGroup, Study

Metric = Callable[[Row], float]
MISSING = "-"
_NAMES = {
    "baseline": "Baseline",
    "counts": "Counts alone",
    "random": "Random concepts",
    "conforma": "ConFormA",
    "conformae": "ConFormAE",
    "default": "Our default",
    "complex": "ComplEx",
    "distmult": "DistMult",
    "cp": "CP",
    "tucker": "TuckER",
}
GROUP_HEADER = ("Model", "Method", "Seeds")


def format_page(study: Study, title: str, groups: Sequence[RunGroup], *blocks: str) -> str:
    """Returns a document: the title, how complete it is, the blocks, and how to read them."""
    # Two lines of a table may show the very same runs.
    distinct = {repr(study.sweep.resolve_settings(x.runs[0])): x for x in groups}.values()
    rows = [row for group in distinct for row in group.rows]
    diverged, total = sum(x.num_diverged for x in distinct), sum(len(x.runs) for x in distinct)
    status = f"{len(rows) + diverged} of {total} runs are finished"
    status += f"; {diverged} diverged and are excluded." if diverged else "."
    notes = "± is the half-width of a 95% Student's t interval over seeds, on one fixed split."
    if any(row["settings"]["num_negatives"] for row in rows):
        notes += " † marks the sampled softmax, where the paper has the full one. Ranks are exact."
    if priors := [row["prior_kept"] for row in rows if "prior_kept" in row]:
        notes += (
            " Our default has its own settings, and fits a prior on the validation triples; "
            f"{sum(priors)} of {len(priors)} runs kept theirs."
        )
    return "\n\n".join(filter(None, [f"# {title}: {study.data}", status, *blocks, notes])) + "\n"


def format_table(header: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    """Returns a Markdown table. A label cannot break out of its field."""

    def escape_field(value: Any) -> str:
        return re.sub(r"([\\|<\[*`])", r"\\\1", " ".join(str(value).split()))

    fields = [[escape_field(value) for value in line] for line in (header, *lines)]
    return tabulate(fields[1:], fields[0], "github", disable_numparse=bool(fields[1:]))


def format_name(key: str) -> str:
    """Returns the display name of an arm or a scorer."""
    return _NAMES.get(key, key)


def format_model(group: RunGroup) -> str:
    """Returns the scorer and rank, such as "ComplEx 100"."""
    return f"{format_name(group.scorer)} {group.rank}"


def format_method(group: RunGroup) -> str:
    """Returns the arm's name, marked if it used the sampled softmax."""
    is_sampled = any(row["settings"]["num_negatives"] for row in group.rows)
    return format_name(group.arm) + " †" * is_sampled


def format_group(group: RunGroup) -> list[str]:
    """Returns the fields under `GROUP_HEADER`."""
    count = f"{len(group.rows)}" + f" of {len(group.runs)}" * (len(group.rows) < len(group.runs))
    model = ", ".join(filter(None, [format_model(group), group.variant]))
    return [model, format_method(group), count]


def format_interval(values: Any, spec: str = ".4f") -> str:
    """Formats the mean, with its confidence interval if there are two or more values."""
    if not len(values):
        return MISSING
    mean, half_width = compute_mean_interval(values)
    interval = "" if math.isnan(half_width) else f" ± {half_width:{spec.lstrip('+')}}"
    return f"{mean:{spec}}{interval}"


def format_ranges(title: str, results: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    """Returns a table of each metric's mean, minimum and maximum, from each line's seeds."""

    def format_range(values: list[float]) -> str:
        if not values:
            return MISSING
        spec = ".0f" if isinstance(values[0], int) else ".3f"
        spread = f" ({min(values):{spec}} to {max(values):{spec}})" if len(values) > 1 else ""
        return f"{np.mean(values):{spec}}{spread}"

    names = list(dict.fromkeys(name for rows in results.values() for name in rows[0]))
    lines = [
        [label, *(format_range([row[name] for row in rows if name in row]) for name in names)]
        for label, rows in results.items()
    ]
    return format_table([title, *names], lines)


def format_mean(values: Sequence[float], spec: str = ".4f") -> str:
    """Formats the mean without an interval."""
    return f"{np.mean(values):{spec}}" if values else MISSING


def append_paper_value(text: str, *key: Any) -> str:
    """Appends `get_paper_value(*key)` in parentheses, if the paper has one."""
    return text if (value := get_paper_value(*key)) == MISSING else f"{text} ({value})"


def find_control(groups: Sequence[RunGroup], group: RunGroup, arm: str) -> RunGroup | None:
    """Returns the group of `arm` with the same variant, or else with no variant."""
    others = {
        x.variant: x for x in groups if (x.arm, x.scorer, x.rank) == (arm, group.scorer, group.rank)
    }
    return None if group.arm in (arm, "baseline") else others.get(group.variant, others.get(""))


def format_gain(
    group: RunGroup, other: RunGroup | None, metric: Metric = get_test_mrr
) -> list[str]:
    """Returns the paired gain over `other`, the relative gain, and the Wilcoxon p-value."""
    values, controls = pair_by_seed(group.rows, other.rows if other else [], metric)
    if not len(values):
        return [MISSING] * 3
    p_value = f"{compute_wilcoxon_p_value(values, controls):.3g}" if len(values) > 1 else MISSING
    relative_gain = f"{values.mean() / controls.mean() - 1:+.1%}"
    return [format_interval(values - controls, "+.4f"), relative_gain, p_value]


def format_comparison(
    study: Study,
    groups: Sequence[RunGroup],
    paper_table: str = "",
    *,
    metric: Metric = get_test_mrr,
    controls: Sequence[RunGroup] = (),
) -> str:
    """Returns each group's MRR and its gains over the baseline and the random concepts.

    Those two are looked up in `groups` and `controls`.
    """
    lines, candidates = [], [*controls, *groups]
    for group in groups:
        over_baseline = format_gain(group, find_control(candidates, group, "baseline"), metric)
        over_random = format_gain(group, find_control(candidates, group, "random"), metric)[::2]
        published = [get_paper_value(study, paper_table, group, "mrr")] if paper_table else []
        values = format_interval([metric(row) for row in group.rows])
        lines.append([*format_group(group), values, *published, *over_baseline, *over_random])
    header = [*GROUP_HEADER, "MRR", *["Paper"] * bool(paper_table)]
    return format_table([*header, "Over baseline", "Relative", "p", "Over random", "p"], lines)


def format_protocol(groups: Sequence[RunGroup]) -> str:
    """Returns the description of the protocol behind `format_comparison`."""
    sizes = [f"{row['test']['num_triples']:,}" for group in groups for row in group.rows] or ["the"]
    return (
        f"Filtered ranks of both ends of {sizes[0]} test triples. Gains are paired by seed. p is "
        "the one-sided Wilcoxon signed-rank test's, which cannot go under 0.05 with fewer than "
        "five seeds."
    )


def format_training(groups: Sequence[RunGroup]) -> str:
    """Returns the epochs and times. A best epoch near the last suggests training for longer."""
    lines = []
    for group in groups:
        rows, baseline = group.rows, find_control(groups, group, "baseline")
        epochs = [format_mean([row[x] for row in rows], ".0f") for x in ("best_epoch", "epochs")]
        times = [
            f"{np.median([row[x] for row in group.rows]):.2f}" if group.rows else MISSING
            for x in ("epoch_seconds", "seconds")
        ]
        slowdown = format_gain(group, baseline, _get_epoch_seconds)[1]
        devices = ", ".join(sorted({row["device"] for row in group.rows})) or MISSING
        lines.append([*format_group(group), *epochs, times[0], slowdown, times[1], devices])
    header = [*GROUP_HEADER, "Best epoch", "Epochs", "Seconds an epoch", "Over baseline"]
    header += ["Seconds a run", "Device"]
    return (
        "## Training\n\nEpochs are means and times are medians. A run's time includes clustering, "
        "validation, the test and any compilation.\n\n" + format_table(header, lines)
    )


def get_paper_value(study: Study, table_name: str, group: RunGroup, metric: str) -> str:
    """Returns the paper's value for the group, from its table of that name, if it has one."""
    key = (table_name, study.data, group.scorer, str(group.rank), group.variant, group.arm)
    return _load_paper_values().get(key, {}).get(metric) or MISSING


def _get_epoch_seconds(row: Row) -> float:
    return max(row["epoch_seconds"], 1e-3)  # The history has whole milliseconds.


@functools.cache
def _load_paper_values() -> dict[tuple[str, ...], dict[str, str]]:
    with Path(__file__).with_name("paper.csv").open(encoding="utf-8") as file:
        return {tuple(line.values())[:6]: line for line in csv.DictReader(file)}
