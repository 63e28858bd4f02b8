import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.evaluation.metrics import BREAKDOWNS, summarize_ranks


def test_metrics_by_group_against_literal_values():
    train = np.array([[0, 0, 1], [0, 1, 2]])
    graph = cj.Graph(tuple("abcd"), ("r", "s"), train)
    summary = summarize_ranks(
        graph, np.array([[0, 0, 2], [1, 1, 3]]), np.array([[1, 2], [100, 4.5]]), BREAKDOWNS
    )
    assert summary["mrr"] == pytest.approx((1 + 1 / 2 + 1 / 100 + 1 / 4.5) / 4)
    assert [summary[f"hits@{k}"] for k in (1, 3, 5, 10, 50)] == [0.25, 0.5, 0.75, 0.75, 0.75]
    assert (summary["seen"]["mrr"], summary["seen"]["num_triples"]) == (0.75, 1)

    def get_mean_ranks(name):
        return {group: x["mean_rank"] for group, x in summary[f"by_{name}"].items()}

    assert get_mean_ranks("relation") == {"r": 1.5, "s": 52.25}
    assert get_mean_ranks("side") == {"object": 50.5, "subject": 3.25}
    assert get_mean_ranks("degree") == {"0": 100, "1": 2.75, "2-3": 2}


def test_intervals_resample_triples_and_skip_unranked_sides():
    graph = cj.Graph(tuple("ab"), ("r",), np.array([[0, 0, 1]]))
    triples, ranks = np.tile([0, 0, 1], (400, 1)), np.repeat([[1.0, 1], [9, 9]], 200, axis=0)
    summary = summarize_ranks(graph, triples, ranks, degree_ranks=2 * ranks)
    # The two ranks of a triple are equal, so they are 400 observations and not 800.
    assert summary["intervals"]["hits@1"] == pytest.approx([0.451, 0.549], abs=0.007)
    assert summary["degree_baseline"]["mean_rank"] == 10

    ranks[:, 1] = np.nan
    objects = summarize_ranks(graph, triples, ranks, ["side"])
    assert objects["intervals"] == summary["intervals"]
    assert list(objects["by_side"]) == ["object"]
