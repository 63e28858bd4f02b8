"""Plots of groups' rows: a panel for each model, and a line for each method."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conformae_jax.evaluation.significance import compute_mean_interval
from conformae_jax.sweeps.sweep import get_test_mrr, pair_by_seed
from experiments import tables
from experiments.study import RunGroup, Study

Point = tuple[RunGroup, Any, Sequence[float]]
"""A group, its x value, and a value for each of its seeds."""

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLORS = {
    "baseline": "#000000",
    "random": "#999999",
    "conforma": "#0072b2",
    "conformae": "#d55e00",
    "default": "#009e73",
}
_MAX_COLUMNS = 3


def save_plot(
    study: Study,
    name: str,
    points: Sequence[Point],
    x_label: str,
    y_label: str,
    *,
    by_rank: bool = True,
) -> str:
    """Saves means with their 95% intervals, and returns the Markdown that shows them, if any.

    Without `by_rank`, a scorer's ranks share a panel.
    """
    from matplotlib.figure import Figure

    x_values = list(dict.fromkeys(x for _, x, _ in points))
    panels: dict[str, dict[str, list[Point]]] = {}
    for point in points:
        if len(point[2]):
            group = point[0]
            title = tables.format_model(group) if by_rank else tables.format_name(group.scorer)
            panels.setdefault(title, {}).setdefault(group.arm, []).append(point)
    if not panels:
        return ""
    columns = min(len(panels), _MAX_COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(1 + 4 * columns, 3.4 * rows), layout="constrained")
    for number, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw_panel(axes, lines, x_values)
        axes.set(title=f"{study.data}, {title}", xlabel=x_label, ylabel=y_label)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90, metadata={"Software": None})
    study.write_output(f"{name}.png", image.getvalue())
    return f"![{y_label} by {x_label.lower()}]({name}.png)"


def get_mrrs(group: RunGroup) -> list[float]:
    """Returns each seed's test MRR."""
    return [get_test_mrr(row) for row in group.rows]


def compute_gains(
    groups: Sequence[RunGroup], group: RunGroup, metric: tables.Metric = get_test_mrr
) -> Any:
    """Returns each seed's gain over the baseline, in percent of the baseline's mean."""
    baseline = tables.find_control(groups, group, "baseline")
    values, baseline_values = pair_by_seed(group.rows, baseline.rows if baseline else [], metric)
    return 100 * (values - baseline_values) / baseline_values.mean() if len(values) else []


def _draw_panel(axes: Any, lines: Mapping[str, list[Point]], x_values: list[Any]) -> None:
    for index, (arm, points) in enumerate(lines.items()):
        means, half_widths = np.array([compute_mean_interval(values) for _, _, values in points]).T
        shift = 0.04 * (index - (len(lines) - 1) / 2)  # Keeps the bars apart.
        xs = [x_values.index(x) + shift for _, x, _ in points]
        label = tables.format_method(points[0][0])
        axes.errorbar(
            xs, means, half_widths, color=_COLORS.get(arm), marker="o", capsize=2, label=label
        )
    axes.set_xticks(range(len(x_values)), map(str, x_values))
    axes.set_xlim(-0.5, len(x_values) - 0.5)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
