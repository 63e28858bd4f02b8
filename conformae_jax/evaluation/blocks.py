"""A block model over concepts, which evaluates them by held-out links and needs no known types."""

import numpy as np
from numpy.typing import ArrayLike

from conformae_jax.data.edges import build_edges
from conformae_jax.errors import InputError


def held_out_likelihood(concepts: ArrayLike, train: np.ndarray, held_out: np.ndarray) -> float:
    """Returns the mean log-likelihood gain of a held-out triple from the concepts, in nats.

    The model is a degree-corrected block model with a table for each relation. Given the relation,
    it draws one end's concept, then the other end's concept given the first, then a member of each
    in proportion to its degree. Its log-likelihood is averaged over the two orders of the ends, and
    that of the model with one concept is subtracted, which cancels the members' degrees. So zero
    means that the concepts carry no information, and surplus concepts lower the value.

    Each table backs off to a coarser one by Witten and Bell's rule, which has no parameter. Only
    nonzero counts are stored.

    Args:
      concepts: int `[num_entities]`; -1 is a concept like any other.
      train: int `[n, 3]`, the triples that fill the tables.
      held_out: int `[m, 3]`. Triples with an entity that is not in `train` are skipped.
    """
    concepts = np.unique(np.asarray(concepts), return_inverse=True)[1]
    degrees = np.bincount(train[:, ::2].ravel(), minlength=len(concepts))
    held_out = held_out[(degrees[held_out[:, ::2]] > 0).all(axis=1)]
    if not len(held_out):
        raise InputError("No held-out triple joins two training entities; hold out more triples.")
    edges = np.concatenate([build_edges(train), build_edges(held_out)])
    query_concepts, directions, answers = concepts[edges[:, 0]], edges[:, 1], concepts[edges[:, 2]]
    num_train = 2 * len(train)

    by_degree = (np.bincount(concepts, degrees) / num_train)[answers[num_train:]]
    by_relation = _estimate_probabilities(directions, answers, num_train, by_degree)
    by_block = _estimate_probabilities(
        directions * (query_concepts.max() + 1) + query_concepts, answers, num_train, by_relation
    )
    # Each end is the answer of one edge, so `by_relation` also covers drawing the first concept.
    return float(np.mean(np.log(by_relation / by_degree) + np.log(by_block / by_degree)))


def _estimate_probabilities(
    contexts: np.ndarray, outcomes: np.ndarray, num_train: int, fallback: np.ndarray
) -> np.ndarray:
    """Returns P(outcome | context) for the rows from `num_train` on, counted on those before."""
    width = outcomes.max() + 1
    keys, counts = np.unique((contexts * width + outcomes)[:num_train], return_counts=True)
    cumulative_counts = np.concatenate([[0], np.cumsum(counts)])
    first_keys = contexts[num_train:] * width
    query_keys = first_keys + outcomes[num_train:]
    start, end, low, high = np.searchsorted(
        keys, [first_keys, first_keys + width, query_keys, query_keys + 1]
    )
    distinct_count = np.maximum(end - start, 1)
    observed_count, total = (
        cumulative_counts[high] - cumulative_counts[low],
        cumulative_counts[end] - cumulative_counts[start],
    )
    return (observed_count + distinct_count * fallback) / (total + distinct_count)
