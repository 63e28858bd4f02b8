import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from scipy.spatial import distance

from conformae_jax.concepts.views import ConceptViews
from conformae_jax.reports import catalog, charts, layout, maps


@pytest.mark.parametrize("sizes", [[1], [500], [1, 1], [900, 1, 1, 30], list(range(1, 60))])
def test_circles_and_dots_are_disjoint_and_within_the_canvas(sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    result = layout.compute_layout(np.random.default_rng(0).normal(size=(len(groups), 8)), groups)
    centers, radii, dots, dot_radius = result
    needed = distance.squareform(np.add.outer(radii, radii), checks=False)
    assert (distance.pdist(centers) >= needed).all()
    assert (distance.pdist(dots) >= 2 * dot_radius).all()
    assert (np.linalg.norm(dots - centers[groups], axis=1) + dot_radius <= radii[groups]).all()
    assert (centers - radii[:, None] >= 0).all()
    assert (centers + radii[:, None] <= [layout.WIDTH, layout.HEIGHT]).all()


def test_similar_groups_lie_near_each_other():
    rng = np.random.default_rng(0)
    families, groups = np.arange(18) % 3, np.repeat(np.arange(18), 10)
    vectors = rng.normal(size=(3, 16))[families[groups]] + rng.normal(0, 0.3, (len(groups), 16))
    distances = distance.pdist(layout.compute_layout(vectors, groups).centers)
    is_same_family = distance.pdist(families[:, None]) == 0
    assert distances[is_same_family].mean() < 0.7 * distances[~is_same_family].mean()


def test_the_heaviest_edge_joins_the_concepts_with_the_most_triples_between_them(run):
    graph, labels = run["graph"], run["views"]["role"]
    view = catalog.describe_view(ConceptViews(graph, run["views"]), "role")
    edges = maps.build_concept_map(graph, run["embeddings"], np.arange(len(labels)), view).edges
    pairs = [{labels[s], labels[o]} for s, _, o in graph.train if labels[s] != labels[o]]
    counts = np.array([pairs.count({edge.start.concept, edge.end.concept}) for edge in edges])
    assert counts[0] == np.unique([sorted(x) for x in pairs], axis=0, return_counts=True)[1].max()
    assert [edge.weight for edge in edges] == pytest.approx(counts / counts[0])


@hypothesis.given(st.integers(-(10**9), 10**9), st.integers(0, 10**9), st.integers(-12, 0))
def test_ticks_are_few_and_enclose_the_values(start, span, exponent):
    low, high = start * 10.0**exponent, (start + span) * 10.0**exponent
    ticks = charts.compute_ticks(low, high)
    tolerance = 1e-6 * (ticks[1] - ticks[0])
    assert 2 <= len(ticks) <= 7
    assert ticks[0] - tolerance <= low <= high <= ticks[-1] + tolerance


def test_a_curve_agrees_with_its_axes():
    history = [{"epoch": epoch, "loss": 7 / epoch} for epoch in range(1, 11)]
    (curve,) = charts.build_curves(history, best_epoch=4)
    for axis, (ticks, key) in enumerate([(curve.x_ticks, "epoch"), (curve.y_ticks, "loss")]):
        scale = np.polyfit(*np.array(ticks, float).T, 1)
        read = np.polyval(scale, np.array(curve.points)[:, axis])
        assert read == pytest.approx([record[key] for record in history], abs=0.02)
    assert curve.best == curve.points[3][0]
