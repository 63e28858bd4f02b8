"""The three probabilities: the features of each, and the fitted state that a run stores."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from conformae_jax.calibration.counts import QueryCounts
from conformae_jax.calibration.logistic import (
    Design,
    LogisticMap,
    build_design,
    split_segments,
)
from conformae_jax.data.edges import build_edges
from conformae_jax.data.queries import encode_query_keys

# No estimate is displayed as a certainty, which is reserved for known triples.
MAX_PROBABILITY = 0.999
# The order of the norm that turns an expected count into a probability: the higher, the sharper.
_SATURATION_ORDER = 8
_MIN_LOG_PROBABILITY = -40
# Conditioning multiplies an answer's odds by at most `1 / (1 - _MAX_HIDDEN_SHARE)`.
_MAX_HIDDEN_SHARE = 0.9
_TOP_LINK_SLOPE = 0.1


class ScoredEdges(NamedTuple):
    """Edges, each with its score and those of its query's unknown candidates.

    Attributes:
      edges: int `[n, 3]`, rows `(entity, direction, answer)`.
      scores: `[n]`.
      log_totals: `[n]`, the log-sum-exp of the candidates' scores.
      best_scores: `[n]`, their maximum.
    """

    edges: np.ndarray
    scores: np.ndarray
    log_totals: np.ndarray
    best_scores: np.ndarray

    @property
    def log_probabilities(self) -> np.ndarray:
        """The log-softmax of each score."""
        return np.clip(self.scores.astype(float) - self.log_totals, _MIN_LOG_PROBABILITY, -1e-6)

    @property
    def margins(self) -> np.ndarray:
        """Each score minus the best, at most zero."""
        return np.clip(self.scores.astype(float) - self.best_scores, _MIN_LOG_PROBABILITY, 0)

    def select(self, rows: np.ndarray | slice) -> "ScoredEdges":
        """Returns a subset of the edges."""
        return ScoredEdges._make(column[rows] for column in self)

    def select_first_answers(self) -> "ScoredEdges":
        """Returns the first edge of each query."""
        return self.select(np.unique(encode_query_keys(self.edges), return_index=True)[1])

    def concatenate(self, other: "ScoredEdges") -> "ScoredEdges":
        """Returns these edges followed by `other`."""
        return ScoredEdges._make(map(np.concatenate, zip(self, other, strict=True)))

    def split_sides(self) -> tuple["ScoredEdges", "ScoredEdges"]:
        """Returns the two halves of edges that are in the order of `build_edges`."""
        half = len(self.edges) // 2
        return self.select(slice(half)), self.select(slice(half, None))


def build_scored_edges(
    counts: QueryCounts, edges: np.ndarray, scores: np.ndarray, normalizers: Sequence[np.ndarray]
) -> ScoredEdges:
    """Takes the `Normalizers` of each edge. A query's entity competes only where it can answer."""
    log_totals, best_scores, self_scores = normalizers
    is_candidate = counts.allows_self_loops(edges) | (edges[:, 0] == edges[:, 2])
    self_scores = np.where(is_candidate, self_scores, -np.inf)
    log_totals = np.logaddexp(log_totals, self_scores, dtype=float)
    return ScoredEdges(edges, scores, log_totals, np.maximum(best_scores, self_scores))


class LinkWeights(NamedTuple):
    """A link's score is the mean, over its two sides, of a query's term plus its log-softmax.

    Attributes:
      exponent: The weight of the log of the query's estimated missing count.
      relation_offsets: Added for each relation id; zero for later ones.
    """

    exponent: np.ndarray = np.ones(())
    relation_offsets: np.ndarray = np.zeros(0)

    def compute_query_terms(self, missing: np.ndarray, directions: np.ndarray | int) -> np.ndarray:
        """Returns `[n]`, for the estimates `missing [n]` of queries in `directions`."""
        offsets = np.append(self.relation_offsets, 0)
        return self.exponent * np.log(missing) + offsets.take(directions // 2, mode="clip")

    def compute_terms(self, counts: QueryCounts, side: ScoredEdges) -> np.ndarray:
        """Returns `[n]`, the term of each edge."""
        terms = self.compute_query_terms(counts.estimate_missing(side.edges), side.edges[:, 1])
        return terms + side.scores - side.log_totals


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Maps that were fitted on the validation triples, before the model trained on them.

    Attributes:
      missing_rate: The number of validation triples for each training triple.
      answer_map: For `build_answer_design`.
      hiding_fraction: For `condition_on_hiding`.
      link_weights: The weights in the score of `discover`.
      link_map: For `build_link_design`.
      corruption_map: For `build_truth_design`: true triples against corruptions.
      negative_map: The same against the known negatives; None if there are none.
      corruption_share: The fraction of the false triples that are corruptions.
      top_answers: `[n, 2]`: the probability of the top answer to each of a sample of test queries,
        and whether it was a test answer.
      test_triples: int32 `[m, 3]`, a sample of the test split.
      test_probabilities: `[m]`, the probability that each is true.
      links: int32 `[k, 3]`, the likeliest missing links of a sample of queries, best first.
      link_probabilities: `[k]`.
      link_knots: For `build_link_design`. The default is that of format 3.
    """

    missing_rate: float
    answer_map: LogisticMap
    hiding_fraction: float
    link_weights: LinkWeights
    link_map: LogisticMap
    corruption_map: LogisticMap
    negative_map: LogisticMap | None = None
    corruption_share: float = 1.0
    top_answers: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 2)))
    test_triples: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 3), "i"))
    test_probabilities: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    links: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 3), "i"))
    link_probabilities: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    link_knots: np.ndarray = dataclasses.field(default_factory=lambda: np.r_[-4, -2.5, -1:3])

    def estimate_answers(
        self, counts: QueryCounts, answers: ScoredEdges, visible_rate: float = 0
    ) -> np.ndarray:
        """Returns the probability that each is a missing answer, given that its query has one.

        Args:
          counts: Of the trained triples.
          answers: With the known facts filtered.
          visible_rate: The held-out triples that are not filtered, for each trained triple. If
            there are any, they are the missing facts.
        """
        missing = counts.estimate_missing(answers.edges, as_fitted=True)
        expected = (visible_rate or self.missing_rate) * missing
        logits = self.answer_map.compute_logits(build_answer_design(counts, answers, expected))
        return condition_on_hiding(logits, expected, 0 if visible_rate else self.hiding_fraction)

    def estimate_links(self, scores: np.ndarray, visible_rate: float = 0) -> np.ndarray:
        """Returns the probability that each link is missing, from its score in `discover`."""
        logits = self.link_map.compute_logits(build_link_design(scores, self.link_knots))
        if visible_rate:
            return _convert_logits(logits + np.log(visible_rate / self.missing_rate))
        return saturate_ratios(logits)

    def estimate_truth(
        self, counts: QueryCounts, objects: ScoredEdges, subjects: ScoredEdges
    ) -> np.ndarray:
        """Returns the probability that each triple is true, from the edges of its two sides."""
        design = build_truth_design(counts, objects, subjects)
        logits = self.corruption_map.compute_logits(design)
        if self.negative_map is not None:
            # The false class is a mixture, so its likelihood ratios add.
            logits = -np.logaddexp(
                np.log(self.corruption_share) - logits,
                np.log1p(-self.corruption_share) - self.negative_map.compute_logits(design),
            )
        return _convert_logits(logits)

    def drop_links(self, facts: np.ndarray) -> Self:
        """Returns a copy without the stored links that share a query with any of `facts`."""
        keys, fact_keys = (encode_query_keys(build_edges(x)) for x in (self.links, facts))
        is_kept = ~np.isin(keys, fact_keys).reshape(2, -1).any(axis=0)
        links, probabilities = self.links[is_kept], self.link_probabilities[is_kept]
        return dataclasses.replace(self, links=links, link_probabilities=probabilities)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the state as a flat mapping, for `from_arrays`."""
        arrays: dict[str, np.ndarray] = {}
        for name, value in vars(self).items():
            if isinstance(value, LogisticMap | LinkWeights):
                arrays |= {f"{name}/{field}": x for field, x in value._asdict().items()}
            elif value is not None:
                arrays[name] = np.asarray(value)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self | None:
        """Returns the calibration that `to_arrays` described, or None for no arrays."""
        fields: dict[str, Any] = {}
        for name in (field.name for field in dataclasses.fields(cls)):
            if name in arrays:
                fields[name] = arrays[name] if arrays[name].ndim else arrays[name].item()
            for kind in (LogisticMap, LinkWeights):
                if f"{name}/{kind._fields[0]}" in arrays:
                    fields[name] = kind._make(arrays[f"{name}/{x}"] for x in kind._fields)
        return cls(**fields) if fields else None


def build_answer_design(counts: QueryCounts, answers: ScoredEdges, expected: np.ndarray) -> Design:
    """The main feature is the probability if the softmax were exact and the missing count Poisson.

    `expected [n]` is the mean of that count. Within a query, the map is monotone in the score.
    """
    edges, log_probabilities = answers.edges, answers.log_probabilities
    expected = np.maximum(expected, 1e-6)
    multiplicities = expected / -np.expm1(-expected)  # The mean count, given at least one.
    log_misses = multiplicities * np.log(-np.expm1(log_probabilities))
    log_hits = np.log(np.maximum(-np.expm1(log_misses), np.exp(log_probabilities)))
    logits = np.minimum(log_hits - log_misses, 12)
    answer_counts = counts.count_answers(edges)
    columns = [
        *split_segments(logits, (-4, -2, 0, 2, 4), slope=0.7),
        *split_segments(np.maximum(answers.margins, -4), (-0.5,), slope=0.1),
        (np.log(multiplicities), 0),
        (np.log1p(answer_counts) / 2, 0),
        (answer_counts == 0, 0),
        (np.log1p(counts.degrees[edges[:, 0]]) / 2, 0),
        (counts.degrees[edges[:, 0]] == 0, 0),
    ]
    return build_design(columns, [(encode_direction_keys(edges), 1)])


def condition_on_hiding(logits: np.ndarray, expected: np.ndarray, fraction: float) -> np.ndarray:
    """Returns the probabilities of answers that are known not to be validation answers.

    In the fit, the answers that the graph really lacks competed with the validation answers, which
    are hidden afterwards. So a probability `p` becomes `p / (1 - q)`, where `q` is the probability
    that the candidate would have been a validation answer.

    Args:
      logits: From the map of `build_answer_design`.
      expected: As for that function.
      fraction: Of `q` to apply. The softmax over the remaining candidates accounts for the rest.
    """
    shares = fraction * -np.expm1(-expected) * np.exp(np.minimum(logits, 30))  # q / (1 - p)
    return _convert_logits(logits - np.log1p(-np.minimum(shares, _MAX_HIDDEN_SHARE)))


def build_link_design(scores: np.ndarray, knots: np.ndarray) -> Design:
    """The odds are the ratio of held-out triples to unknown candidates with each score `[n]`.

    Among the highest scores a difference is often noise, so there the default slope is nearly zero.
    """
    columns = split_segments(scores, knots.tolist(), slope=1)
    return build_design([*columns[:-3], *((x, _TOP_LINK_SLOPE) for x, _ in columns[-3:])])


def build_truth_design(counts: QueryCounts, objects: ScoredEdges, subjects: ScoredEdges) -> Design:
    """Has features of both sides, with slopes by direction and an intercept for each query."""
    columns, groups = [], [(encode_direction_keys(objects.edges), np.ones(len(objects.edges)))]
    for side in (objects, subjects):
        log_counts = np.log1p(counts.count_answers(side.edges)) / 2
        columns += [
            *split_segments(side.log_probabilities / 2, (-4, -2), slope=0.3),
            (np.maximum(side.margins, -10) / 2, 0.1),
            (np.log(counts.estimate_missing(side.edges, as_fitted=True)) / 2, 0.3),
            (log_counts, 0),
        ]
        groups += [
            (encode_query_keys(side.edges), np.ones(len(side.edges))),
            # Bounded, so that far down the ranking every relation has the shared positive slope.
            (encode_direction_keys(side.edges, 1), np.maximum(side.log_probabilities, -8) / 2 + 2),
            (encode_direction_keys(side.edges, 2), log_counts - 1),
        ]
    return build_design(columns, groups)


def saturate_ratios(log_ratios: np.ndarray) -> np.ndarray:
    """Returns a smooth `min(ratio, 1)`: no more of the candidates than all can be missing."""
    log_probabilities = -np.logaddexp(0, -_SATURATION_ORDER * log_ratios) / _SATURATION_ORDER
    return MAX_PROBABILITY * np.exp(log_probabilities)


def _convert_logits(logits: np.ndarray) -> np.ndarray:
    return MAX_PROBABILITY * special.expit(logits)


def encode_direction_keys(edges: np.ndarray, kind: int = 0) -> np.ndarray:
    """Returns a key for each direction and `kind` of effect. It is negative, unlike a query's."""
    return -1 - edges[:, 1].astype(np.int64) - (kind << 32)
