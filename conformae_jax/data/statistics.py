"""Statistics of a graph: its size, its sparsity, and the leakage between its splits."""

from typing import Any

import numpy as np

from conformae_jax.data.graph import Graph
from conformae_jax.data.triples import (
    find_inverse_relations,
    generate_mirrors,
    is_in,
    sort_unique_triples,
)
from conformae_jax.errors import InputError

FREQUENCY_BINS = ("rare", "medium", "common")
# From the paper's Table 26. `compute_frequency_thresholds` reproduces its other data sets' values.
UMLS_THRESHOLDS = (20, 150)


def graph_statistics(graph: Graph) -> dict[str, Any]:
    """Describes a graph in plain values, ready for JSON; `docs/data.md` explains each key."""
    splits = {"train": graph.train, "valid": graph.valid, "test": graph.test}
    counts = {name: _count_relation_triples(graph, triples) for name, triples in splits.items()}
    all_triples = sort_unique_triples(graph.facts)
    inverses = find_inverse_relations(all_triples)
    pairs = np.array([pair for pair in inverses if pair[0] != pair[1]], int).reshape(-1, 2)
    degrees = graph.degrees
    return {
        "num_entities": graph.num_entities,
        "num_relations": graph.num_relations,
        "num_triples": len(all_triples),
        "splits": {name: len(triples) for name, triples in splits.items()},
        "entity_density": 2 * len(graph.train) / max(1, int(np.count_nonzero(degrees))),
        "relation_density": len(graph.train) / graph.num_relations,
        "relations": {
            label: {name: int(counts[name][relation]) for name in splits}
            for relation, label in enumerate(graph.relations)
        },
        "duplicates": graph.notes.get("duplicates", 0),
        "skipped_literals": graph.notes.get("skipped_literals", 0),
        "skipped_quoted_triples": graph.notes.get("skipped_quoted_triples", 0),
        "negatives": len(graph.negatives),
        "self_loops": int((all_triples[:, 0] == all_triples[:, 2]).sum()),
        "symmetric_relations": [graph.relations[a] for a, b in inverses if a == b],
        "inverse_relations": [[graph.relations[a], graph.relations[b]] for a, b in pairs],
        "leaks": {name: _count_leaks(graph, splits[name], pairs) for name in ("valid", "test")},
        "test_in_valid": int(is_in(graph.test, graph.valid).sum()),
        "unseen_entities": int((degrees == 0).sum()),
        "triples_with_unseen_entity": {
            name: int((degrees[splits[name][:, ::2]] == 0).any(axis=1).sum())
            for name in ("valid", "test")
        },
        "untested_relations": [graph.relations[r] for r in np.flatnonzero(counts["test"] == 0)],
    }


def compute_frequency_thresholds(graph: Graph) -> tuple[int, int]:
    """Returns `(n // 10, n)`, where `n` is the power of ten nearest to the mean relation size."""
    common = 10 ** max(1, round(np.log10(max(1, len(graph.train) / graph.num_relations))))
    return common // 10, common


def assign_frequency_bins(
    graph: Graph, thresholds: tuple[int, int] | None = None
) -> tuple[tuple[str, ...], np.ndarray]:
    """Sorts the relations by their number of training triples, as the paper's Table 26 does.

    Args:
      graph: The graph.
      thresholds: `(low, high)`: a relation is rare with fewer than `low` triples and common with
        more than `high`. By default `compute_frequency_thresholds(graph)`.

    Returns:
      `("rare", "medium", "common")`, and each relation's int32 index into that, `[num_relations]`.
    """
    low, high = thresholds or compute_frequency_thresholds(graph)
    if low > high:
        raise InputError(f"The frequency thresholds {low} and {high} must be in ascending order.")
    counts = _count_relation_triples(graph, graph.train)
    return FREQUENCY_BINS, (counts >= low).astype(np.int32) + (counts > high)


def _count_relation_triples(graph: Graph, triples: np.ndarray) -> np.ndarray:
    return np.bincount(triples[:, 1], minlength=graph.num_relations)


def _count_leaks(graph: Graph, held_out: np.ndarray, pairs: np.ndarray) -> dict[str, int]:
    """Counts the held-out triples that `train` has as they are, mirrored, or as an inverse."""
    is_involved = np.zeros(graph.num_entities, bool)
    is_involved[held_out[:, ::2]] = True
    train = graph.train[is_involved[graph.train[:, 0]] & is_involved[graph.train[:, 2]]]
    mirrors = held_out[held_out[:, 0] != held_out[:, 2], ::-1]
    rows, inverse_triples = generate_mirrors(held_out, np.concatenate([pairs, pairs[:, ::-1]]))
    return {
        "in_train": int(is_in(held_out, train).sum()),
        "mirrored": int(is_in(mirrors, train).sum()),
        "inverse": len(np.unique(rows[is_in(inverse_triples, train)])),
    }
