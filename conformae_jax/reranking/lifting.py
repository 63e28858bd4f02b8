"""A score function that raises the scores of trained facts and of their absent mirrors.

The prior is fitted with known answers filtered out, so its scores for them are arbitrary. On a
split that groups mirrors, it also never sees a held-out answer whose mirror is in train, so it
ranks such candidates last. `LiftedScores` corrects both, and changes no other score.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from conformae_jax.data.edges import build_edges
from conformae_jax.data.triples import (
    find_mirror_pairs,
    generate_mirrors,
    is_in,
    sort_unique_triples,
)
from conformae_jax.evaluation.ranking import Scores
from conformae_jax.ops.index import Index, index_triples
from conformae_jax.ops.lookups import build_answer_mask

# A score that exceeds its lower bound by this much is not changed.
_MARGIN = 0.5
# Below this fraction of mirrored triples, a relation pair lifts nothing.
_MIN_RECIPROCITY = 0.1
# The fraction of missing facts that no mirror implies, even in a fully symmetric relation.
_MIN_UNMIRRORED_FRACTION = 0.01


class Mirrors(struct.PyTreeNode):
    """Triples that are not trained, and whose mirror is.

    Attributes:
      index: Those triples.
      log_odds: float32 `[2 * num_relations]`, by direction: the log odds that one such answer is
        the missing fact of its query, against all the other unknown candidates together.
    """

    index: Index
    log_odds: jax.Array


class LiftedScores(struct.PyTreeNode):
    """Wraps `base`. Lifts keep the order among a query's facts, and among its mirrors.

    Attributes:
      base: The learned score function.
      facts: The trained facts. Each scores above every other candidate of its query.
      mirrors: Each scores above the log-sum-exp of the other unknown candidates plus its log odds.
    """

    base: Scores
    facts: Index
    mirrors: Mirrors | None = None

    @property
    def num_entities(self) -> int:
        """The number of candidates."""
        return self.base.num_entities

    def __call__(self, queries: jax.Array) -> jax.Array:
        """Returns `[batch, num_entities]` for queries `(entity, direction)`."""
        return self._lift_scores(self.base(queries), queries)

    def compute_lifts(self, edges: jax.Array) -> jax.Array:
        """Returns `[batch]`, what is added to the base score of each edge's answer."""
        scores = self.base(edges[:, :2])
        lifts = self._lift_scores(scores, edges[:, :2]) - scores
        return jnp.take_along_axis(lifts, edges[:, 2:], axis=1)[:, 0]

    def _lift_scores(self, scores: jax.Array, queries: jax.Array) -> jax.Array:
        is_fact = build_answer_mask(self.facts, queries, scores.shape[1])
        if self.mirrors is not None:
            is_mirror = build_answer_mask(self.mirrors.index, queries, scores.shape[1])
            is_excluded = is_fact | is_mirror | (jnp.arange(scores.shape[1]) == queries[:, :1])
            total = jax.nn.logsumexp(jnp.where(is_excluded, -jnp.inf, scores), 1, keepdims=True)
            bound = total + self.mirrors.log_odds[queries[:, 1:2]]
            scores = jnp.where(is_mirror, clamp_smoothly(scores, bound), scores)
        bound = jnp.where(is_fact, -jnp.inf, scores).max(axis=1, keepdims=True)
        return jnp.where(is_fact, clamp_smoothly(scores, bound), scores)


def find_absent_mirrors(
    triples: np.ndarray, num_entities: int, num_relations: int
) -> Mirrors | None:
    """Returns the mirrors that distinct `triples` imply and lack, or None if there are none.

    The odds assume that facts are missing at random, at a low rate `m`. If a fraction `p` of a
    relation's implied triples is present, an absent one is true with probability `m p / (1 - p)`.
    A query has `m u` other missing answers, where `u` is its mean count of answers that no mirror
    implies. The ratio of the two does not depend on `m`.
    """
    pairs, fractions = find_mirror_pairs(triples)
    # The sources of one target share its odds, so a weak source must not dilute a strong one.
    max_fractions = np.zeros(num_relations)
    np.maximum.at(max_fractions, pairs[:, 1], fractions)
    pairs = pairs[fractions >= np.maximum(0.75 * max_fractions[pairs[:, 1]], _MIN_RECIPROCITY)]
    implied = sort_unique_triples(generate_mirrors(triples, pairs)[1])
    triples = triples[np.isin(triples[:, 1], pairs[:, 1])]
    is_present = is_in(implied, triples)
    if is_present.all():
        return None

    present_counts, absent_counts, triple_counts = (
        np.bincount(rows[:, 1], minlength=num_relations).repeat(2)
        for rows in (implied[is_present], implied[~is_present], triples)
    )
    queries = sort_unique_triples(build_edges(triples) * [1, 1, 0])
    query_counts = np.bincount(queries[:, 1], minlength=2 * num_relations)
    unmirrored_counts = triple_counts - present_counts + _MIN_UNMIRRORED_FRACTION * triple_counts
    odds = present_counts / (absent_counts + 1) * query_counts / np.maximum(unmirrored_counts, 1)
    log_odds = np.log(np.where(odds > 0, odds, 1)).astype(np.float32)
    return Mirrors(index_triples(implied[~is_present], num_entities), jax.device_put(log_odds))


def clamp_smoothly(scores: jax.Array, bound: jax.Array) -> jax.Array:
    """A strictly increasing map onto values above `bound`; the identity from `bound + _MARGIN`.

    Its tail is hyperbolic, because an exponential one would round low scores to ties in float32.
    """
    excess = scores - bound
    return jnp.where(excess < _MARGIN, bound + _MARGIN**2 / (2 * _MARGIN - excess), scores)
