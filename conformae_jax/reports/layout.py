"""The map's layout: a circle for each group, with a dot for each of its entities.

A projection of all the embeddings to two dimensions makes most groups overlap, so the layout has
two steps. The circles start at the principal components of their members' means, and are packed
without overlap. Each is then filled evenly, in the order of its own members' principal
components. Distances are therefore not to scale.
"""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conformae_jax.clustering.matrices import normalize_rows

WIDTH, HEIGHT = 800, 620

_MARGIN = np.array([44, 34])
_PACKING_STEPS, _MAX_SVD_ROWS = 200, 160
# A dot's radius relative to its exclusive area's, and its maximum in canvas units.
_DOT_RADIUS, _MAX_DOT_RADIUS = 0.62, 9
_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)
# A caption's dimensions in the style sheet's font.
_CHARACTER_WIDTH, _LINE_HEIGHT, _LINE_LENGTH = 6.2, 13, 22


class Layout(NamedTuple):
    """Positions within `WIDTH` by `HEIGHT`.

    Attributes:
      centers: `[num_groups, 2]`.
      radii: `[num_groups]`.
      dots: `[num_rows, 2]`.
      dot_radius: The same for all dots.
    """

    centers: np.ndarray
    radii: np.ndarray
    dots: np.ndarray
    dot_radius: float


class Caption(NamedTuple):
    """Lines of text, centred on `x`, the first with its baseline at `y`."""

    x: float
    y: float
    lines: list[str]


def compute_layout(vectors: np.ndarray, groups: np.ndarray) -> Layout:
    """Positions `vectors [n, size]`, whose `groups [n]` are consecutive integers from 0."""
    sizes = np.bincount(groups)
    means = sparse.csr_array((1 / sizes[groups], (groups, np.arange(len(groups))))) @ vectors
    # In these units, each dot has a circle of radius one to itself.
    radii = np.sqrt(sizes) + _DOT_RADIUS + 0.15
    gap = 2.2 * np.sqrt(len(groups)) / max(len(sizes), 12) ** 0.85
    centers = _pack_circles(_project_to_plane(normalize_rows(means)), radii + gap / 2)
    dots = centers[groups]
    for group in range(len(sizes)):
        dots[groups == group] += _arrange_on_spiral(_project_to_plane(vectors[groups == group]))

    low, high = (centers - radii[:, None]).min(axis=0), (centers + radii[:, None]).max(axis=0)
    canvas = np.array([WIDTH, HEIGHT])
    extent = canvas - 2 * _MARGIN
    scale = min(*(extent / (high - low)), _MAX_DOT_RADIUS / _DOT_RADIUS)
    # Moving the circles apart fills the canvas's longer side, and cannot make them overlap.
    stretch = np.minimum(extent / (high - low), 2 * scale)
    positions = (centers - (low + high) / 2) * stretch + canvas / 2
    dots = positions[groups] + (dots - centers[groups]) * scale
    return Layout(positions, radii * scale, dots, _DOT_RADIUS * scale)


def position_captions(layout: Layout, names: Sequence[str]) -> list[Caption | None]:
    """Positions each name below, above or on its circle; None if each position has an overlap."""
    captions: list[Caption | None] = []
    boxes = np.zeros((0, 4))
    for group, name in enumerate(names):
        lines = _wrap_caption(name)
        half = np.array([_CHARACTER_WIDTH * max(map(len, lines)), _LINE_HEIGHT * len(lines)]) / 2
        radius = layout.radii[group]
        captions.append(None)
        for shift in (radius + half[1] + 1, -radius - half[1] - 2, 0):
            middle = np.clip(layout.centers[group] + [0, shift], half, [WIDTH, HEIGHT] - half)
            distances = np.hypot(*np.maximum(abs(layout.centers - middle) - half, 0).T)
            overlaps_circle = np.delete(distances < layout.radii - 3, group).any()
            hides_circle = not shift and radius < 2 * _LINE_HEIGHT
            overlaps_text = (abs(boxes[:, :2] - middle) < boxes[:, 2:] + half + 1).all(axis=1).any()
            if not (overlaps_circle or hides_circle or overlaps_text):
                boxes = np.vstack([boxes, [*middle, *half]])
                captions[-1] = Caption(middle[0], middle[1] - half[1] + _LINE_HEIGHT - 3, lines)
                break
    return captions


def _wrap_caption(name: str) -> list[str]:
    """Wraps a name to two lines, truncating the middle, as names often differ at the end."""
    name = name.replace("_", " ")
    lines = textwrap.wrap(name, _LINE_LENGTH) or [""]
    if len(lines) <= 2:
        return lines
    return [f"{lines[0]}…", textwrap.wrap(name[::-1], _LINE_LENGTH)[0][::-1]]


def _project_to_plane(vectors: np.ndarray) -> np.ndarray:
    """Returns `[n, 2]`: the first two principal components, up to the scale of each."""
    centered = vectors - vectors.mean(axis=0)
    sample = centered[:: -(-len(vectors) // _MAX_SVD_ROWS)]
    # The Gram matrix has the same left singular vectors, at a cost independent of the rank.
    axes = sample.T @ np.linalg.svd(sample @ sample.T, hermitian=True).U[:, :2]
    return np.pad(centered @ axes, ((0, 0), (0, 2 - axes.shape[1])))


def _pack_circles(start: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Returns non-overlapping centers, packed from `start` to the canvas's aspect ratio."""
    # Complex numbers halve the work; the noise separates circles with equal start positions.
    noise = np.random.default_rng(0).normal(0, 0.01, start.shape)
    points = (start / (start.std(axis=0) + 1e-6) + noise) @ [1, 1j * HEIGHT / WIDTH]
    points *= np.linalg.norm(radii)
    min_distances = np.add.outer(radii, radii)
    np.fill_diagonal(min_distances, 0)
    weights = radii**2 / np.add.outer(radii**2, radii**2)
    for attraction in np.linspace(0.2, 0, _PACKING_STEPS) ** 2:
        points -= attraction * (points.real + 1j * points.imag * WIDTH / HEIGHT)
        offsets = np.subtract.outer(points, points)
        overlaps = np.maximum(min_distances / (abs(offsets) + 1e-9) - 1, 0)
        points += (offsets * (overlaps * weights)).sum(axis=1)
    points *= max(1, (min_distances / (abs(np.subtract.outer(points, points)) + 1e-9)).max())
    return np.column_stack([points.real, points.imag])


def _arrange_on_spiral(points: np.ndarray) -> np.ndarray:
    """Moves `points [n, 2]` onto a Fermat spiral, preserving their row-major order."""
    count = len(points)
    spiral = np.sqrt(np.arange(count) + 0.5) * np.exp(1j * _GOLDEN_ANGLE * np.arange(count))
    slots = np.column_stack([spiral.real, spiral.imag]) * (count > 1)

    def sort_row_major(points: np.ndarray) -> np.ndarray:
        rows = np.argsort(np.argsort(points[:, 1])) // round(count**0.5)
        return np.lexsort((points[:, 0], rows))

    arranged = np.empty_like(slots)
    arranged[sort_row_major(points)] = slots[sort_row_major(slots)]
    return arranged
