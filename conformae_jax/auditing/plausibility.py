"""The log odds that each fact is genuine, against a fact with one end replaced."""

import numpy as np

from conformae_jax.auditing.neighborhoods import Neighborhoods, RuleCounts, split_chunks
from conformae_jax.auditing.network import fit_network
from conformae_jax.auditing.projections import assign_folds, compute_projection_features
from conformae_jax.calibration.sampling import corrupt_triples
from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.data.triples import encode_row_keys, is_in

# The number of corruptions is that of the facts, within these limits.
_CORRUPTION_COUNT_RANGE = (4_000, 100_000)
# The fraction of the replacements that ignore the relation's types.
_UNIFORM_FRACTION = 0.6
# An error can be added beside the true fact or replace it. This fraction replaces it.
_REPLACING_FRACTION = 0.25
_SELF_LOOP_FRACTION = 0.01


def score_plausibility(seed: int, graph: Graph, neighborhoods: Neighborhoods) -> np.ndarray:
    """Returns `[len(graph.train)]`. No fact is evidence for itself, in a feature or as a label.

    Args:
      seed: Of the corruptions, the projections and the networks.
      graph: With all the distinct facts as `train`.
      neighborhoods: Of those facts.
    """
    rng, facts = np.random.default_rng(seed), graph.train
    size = int(np.clip(len(facts), *_CORRUPTION_COUNT_RANGE))
    sources = rng.permutation(len(facts))[:size]
    corruptions, kept_sides = corrupt_triples(
        rng, facts[np.resize(sources, size)], graph, _UNIFORM_FRACTION
    )
    # The two ends of a self loop are as similar as can be, so without false ones all would pass.
    loop_rows = np.flatnonzero(rng.random(len(corruptions)) < _SELF_LOOP_FRACTION)
    corruptions[loop_rows, ::2] = corruptions[loop_rows, 2 * kept_sides[loop_rows], None]
    rows = np.unique(encode_row_keys(corruptions), return_index=True)[1]
    rows = rows[~is_in(corruptions[rows], facts)]
    corruptions = corruptions[rows]
    triples = np.concatenate([facts, corruptions])
    is_fact = np.arange(len(triples)) < len(facts)
    is_example = ~is_fact
    is_example[sources] = True

    is_replacing = rng.random(len(rows)) < _REPLACING_FRACTION
    columns = compute_projection_features(rng, facts, graph.num_entities, triples)
    for side, edges in enumerate(np.split(build_edges(triples), 2)):
        own_counts = np.concatenate(
            [np.ones(len(facts)), is_replacing & (kept_sides[rows] == side)]
        )
        features = neighborhoods.compute_end_features(edges, own_counts.astype(np.float32))
        columns += [x.astype(np.float32) for x in features]
    columns.append(triples[:, 0] == triples[:, 2])
    rules = RuleCounts(neighborhoods, triples[is_example], is_fact[is_example])
    columns += rules.compute_features(triples, np.where(is_example, is_fact, -1))
    table = _standardize_columns(columns)

    logits, halves = np.zeros(len(facts), np.float32), assign_folds(triples) % 2
    for half in (0, 1):
        rows = np.flatnonzero(is_example & (halves != half))
        if is_fact[rows].all() or not is_fact[rows].any():
            continue
        arguments = (table[rows], triples[rows, 1], is_fact[rows], graph.num_relations)
        network = fit_network(rng, *arguments)
        rows = np.flatnonzero(is_fact & (halves == half))
        for chunk in split_chunks(rows):
            logits[chunk] = network.compute_logits(table[chunk], triples[chunk, 1])
    return logits


def _standardize_columns(columns: list[np.ndarray]) -> np.ndarray:
    table = np.empty((len(columns[0]), len(columns)), np.float32)
    for index, column in enumerate(columns):
        table[:, index] = (column - column.mean()) / (column.std() + 0.05)
    return table
