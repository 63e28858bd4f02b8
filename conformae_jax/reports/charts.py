"""The geometry of the learning curves, for the template to draw as SVG."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# The plot's edges within the template's view box.
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 268, 10, 130
_MAX_POINTS, _MAX_MARKERS = 400, 20
_CURVES = {
    "loss": ("Training loss", "The mean over each epoch"),
    "valid_mrr": ("Validation MRR", "The embeddings alone"),
    "concepts_in_use": ("Concepts in use", "Roles that have members"),
    "moved": ("Share moved", "Entities that changed role in an E-step"),
}


@dataclasses.dataclass(frozen=True)
class Curve:
    """One metric over the epochs. Positions are in the units of the view box.

    Attributes:
      title: What is plotted.
      subtitle: A short description of the metric.
      points: The polyline's vertices.
      has_markers: Whether the points are few enough to show one by one.
      x_ticks: Positions with their text.
      y_ticks: The same, from the bottom up.
      best: The position of the epoch that was kept, if any.
    """

    title: str
    subtitle: str
    points: list[tuple[float, float]]
    has_markers: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    best: float | None


def build_curves(history: Sequence[Mapping[str, Any]], best_epoch: int | None) -> list[Curve]:
    """Returns a curve for each metric that `history` has, all over the same span of epochs."""
    last_epoch = max((record["epoch"] for record in history), default=1)
    curves = []
    for key in _CURVES:
        rows = [(x["epoch"], x[key]) for x in history if math.isfinite(x.get(key, math.nan))]
        if rows:
            curves.append(_build_curve(key, np.array(rows, float), last_epoch, best_epoch))
    return curves


def compute_ticks(low: float, high: float, min_step: float = 0.0) -> np.ndarray:
    """Returns two or more evenly spaced round numbers that enclose `low` and `high`.

    Example:
      >>> compute_ticks(3.1, 4.8).tolist()
      [3.0, 3.5, 4.0, 4.5, 5.0]
    """
    min_spacing = max((high - low) / 4, 1e-4 * abs(high), min_step) or 0.01
    power = 10.0 ** math.floor(math.log10(min_spacing))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_spacing)
    first = math.floor(low / step)
    return step * np.arange(first, max(math.ceil(high / step), first + 1) + 1)


def _build_curve(key: str, rows: np.ndarray, last_epoch: int, best_epoch: int | None) -> Curve:
    values, is_count = rows[:, 1], key == "concepts_in_use"
    low = 0 if is_count or key == "moved" else values.min()
    levels = compute_ticks(low, values.max(), min_step=is_count)
    epochs = [epoch for epoch in compute_ticks(0, last_epoch, min_step=1) if epoch <= last_epoch]

    def scale_x(epoch: float) -> float:
        return round(float(np.interp(epoch, (0, last_epoch), (_LEFT, _RIGHT))), 1)

    def scale_y(value: float) -> float:
        return round(float(np.interp(value, levels[[0, -1]], (_BOTTOM, _TOP))), 1)

    def format_tick(level: float) -> str:
        return f"{100 * level:g}%" if key == "moved" else f"{level:g}"

    indices = np.linspace(0, len(rows) - 1, min(len(rows), _MAX_POINTS)).round().astype(int)
    return Curve(
        *_CURVES[key],
        points=[(scale_x(epoch), scale_y(value)) for epoch, value in rows[indices]],
        has_markers=len(rows) <= _MAX_MARKERS,
        x_ticks=[(scale_x(epoch), f"{epoch:,.0f}") for epoch in epochs],
        y_ticks=[(scale_y(level), format_tick(level)) for level in levels],
        best=None if best_epoch is None else scale_x(best_epoch),
    )
