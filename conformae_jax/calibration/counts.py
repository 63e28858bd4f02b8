"""What the trained triples say about a query, before any score is computed."""

import functools

import numpy as np

from conformae_jax.calibration.logistic import look_up_values
from conformae_jax.data.edges import build_edges, decode_direction
from conformae_jax.data.queries import encode_query_keys, group_rows


class QueryCounts:
    """Counts of the trained triples. A query is a row that starts `(entity, direction)`.

    Attributes:
      degrees: `[num_entities]`, the number of triples that each entity is in.
      fitted: The counts that the calibration was fitted with: these, unless the model has since
        trained on its held-out triples.
    """

    def __init__(
        self,
        triples: np.ndarray,
        num_entities: int,
        roles: np.ndarray | None,
        fitted_triples: np.ndarray | None = None,
    ) -> None:
        self.fitted = (
            self if fitted_triples is None else QueryCounts(fitted_triples, num_entities, roles)
        )
        self.degrees = np.bincount(triples[:, ::2].ravel(), minlength=num_entities)
        self._triples = triples
        self._roles = np.zeros(num_entities, int) if roles is None else roles
        self._role_sizes = np.bincount(self._roles)

    def count_answers(self, queries: np.ndarray) -> np.ndarray:
        """Returns `[n]`, the number of trained answers to each query."""
        return look_up_values(*self._answer_counts, encode_query_keys(queries))

    def estimate_missing(self, queries: np.ndarray, *, as_fitted: bool = False) -> np.ndarray:
        """Returns `[n]`, `estimate_missing_answers` for each query.

        With `as_fitted`, it is the estimate that `fitted` gives a query with as many answers.
        """
        source, answer_counts = self.fitted if as_fitted else self, self.count_answers(queries)
        estimates = np.empty(len(queries))
        for direction, rows in group_rows(queries[:, 1]):
            roles = self._roles[queries[rows, 0]]
            estimates[rows] = source._estimate_direction(direction, answer_counts[rows], roles)
        return estimates

    def estimate_all_missing(self, direction: int) -> np.ndarray:
        """Returns `[num_entities]`, `estimate_missing_answers` for one direction."""
        (entities, counts), role_count = self.get_entities(direction), len(self._role_sizes)
        roles = np.concatenate([np.arange(role_count), self._roles[entities]])
        rates = self._estimate_direction(direction, np.pad(counts, (role_count, 0)), roles)
        estimates = rates[self._roles]
        estimates[entities] = rates[role_count:]
        return estimates

    def get_entities(self, direction: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the entities that have an answer in `direction`, and their answer counts."""
        keys, counts = self._answer_counts
        rows = slice(*np.searchsorted(keys, np.array([direction, direction + 1], np.int64) << 32))
        return keys[rows] & (2**32 - 1), counts[rows]

    def allows_self_loops(self, queries: np.ndarray) -> np.ndarray:
        """Returns bool `[n]`: whether each query's relation has a trained self loop."""
        subjects, relations, objects = self._triples.T
        return np.isin(decode_direction(queries[:, 1])[0], relations[subjects == objects])

    def _estimate_direction(
        self, direction: int, answer_counts: np.ndarray, roles: np.ndarray
    ) -> np.ndarray:
        """Returns the estimates of queries in `direction` that have `answer_counts` and `roles`."""
        entities, counts = self.get_entities(direction)
        own_roles, role_count = self._roles[entities], len(self._role_sizes)
        other_counts = self._role_sizes - np.bincount(own_roles, minlength=role_count)
        return estimate_missing_answers(
            np.concatenate([answer_counts, counts, np.zeros(role_count, int)]),
            np.concatenate([roles, own_roles, np.arange(role_count)]),
            np.concatenate([np.zeros(len(roles)), np.ones(len(entities)), other_counts]),
        )[: len(roles)]

    @functools.cached_property
    def _answer_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(encode_query_keys(build_edges(self._triples)), return_counts=True)


def estimate_missing_answers(
    counts: np.ndarray, roles: np.ndarray, multiplicities: np.ndarray | float = 1
) -> np.ndarray:
    """Estimates how many answers each entity lacks, up to a factor that is the same for all.

    By Good and Turing's argument: had one of its answers been held out, an entity with `k + 1`
    would show `k`. So those that show `k` lack `(k + 1) * N[k + 1] / N[k]` each, where `N` counts
    entities. That is counted within each role, and smoothed towards the whole graph.

    Args:
      counts: int `[n]`, each entity's number of answers for one relation and side.
      roles: int `[n]`.
      multiplicities: `[n]`, the number of entities that each row stands for.
    """

    def assign_bins(counts: np.ndarray) -> np.ndarray:
        return np.round(2 * np.log2(np.maximum(counts, 0) + 1)).astype(int)

    rates, weights = counts / 2 + 0.01, np.broadcast_to(multiplicities, counts.shape)
    for groups in (0, 64 * roles.astype(int)):
        shown, held_out = groups + assign_bins(counts), groups + assign_bins(counts - 1)
        # If most entities have one answer, the graph's rate for the few with none is far above 1.
        # Uncapped, it would dominate in a role that never has the relation.
        rates = np.where(counts == 0, np.minimum(rates, 1), rates)
        lacking = np.bincount(held_out, counts * weights, shown.max() + 1)
        rates = (lacking[shown] + 2 * rates) / (np.bincount(shown, weights)[shown] + 2)
    return rates
