"""Features of a triple from the facts around its two ends, without the triple itself."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from conformae_jax.calibration.logistic import look_up_values
from conformae_jax.data.edges import build_edges, invert_direction
from conformae_jax.data.queries import encode_query_keys

# A span of more edges than this is read at evenly spaced positions.
_MAX_SPAN_LENGTH = 48
_CHUNK_SIZE = 2**14


class PathMatches(NamedTuple):
    """Paths of one or two facts between the ends of some triples, in the order of the triples.

    Attributes:
      rows: The triple that each path belongs to.
      first: The position in `Neighborhoods.edges` of its first edge.
      second: That of its second edge, or -1.
      rules: int64, a key of the triple's relation and the directions from subject to object.
    """

    rows: np.ndarray
    first: np.ndarray
    second: np.ndarray
    rules: np.ndarray


class Neighborhoods:
    """The edges of distinct facts, by entity.

    Attributes:
      edges: `[2 * num_facts, 3]`, sorted by entity and then by answer.
      degrees: `[num_entities]`.
      answer_counts: Sparse `[num_entities, num_directions]`.
    """

    def __init__(self, facts: np.ndarray, num_entities: int, num_relations: int) -> None:
        edges = build_edges(facts)
        self.edges = edges[np.lexsort([edges[:, 1], edges[:, 2], edges[:, 0]])]
        self.degrees = np.bincount(edges[:, 0], minlength=num_entities)
        self.answer_counts = sparse.csr_array(
            (np.ones(len(edges), np.float32), (edges[:, 0], edges[:, 1])),
            (num_entities, 2 * num_relations),
        )
        self._offsets = np.cumsum(self.degrees) - self.degrees
        self._pair_keys = _encode_pairs(self.edges[:, 0], self.edges[:, 2])
        signatures = self.answer_counts.sign()
        self._sizes = signatures.sum(axis=0)
        # Indexing the matrix itself would scan a row, which has an entry for most directions.
        pairs = (signatures.T @ signatures).tocsr().sorted_indices().tocoo()
        self._cooccurrences = _encode_pairs(pairs.row, pairs.col), pairs.data

    def count_answers(self, queries: np.ndarray) -> np.ndarray:
        """Returns `[n]`, the number of facts that answer each `(entity, direction)`."""
        return _gather_entries(self.answer_counts, queries[:, 0], queries[:, 1])

    def compute_end_features(self, edges: np.ndarray, own_counts: np.ndarray) -> list[np.ndarray]:
        """Returns how well each edge's direction fits its entity, less `own_counts` such facts."""
        counts = self.count_answers(edges) - own_counts
        reverse_counts = self.count_answers(edges ^ np.array([0, 1, 0], edges.dtype))
        is_loop = edges[:, 0] == edges[:, 2]
        reverse_counts = np.maximum(reverse_counts - own_counts * is_loop, 0)
        degrees = np.maximum(self.degrees[edges[:, 0]] - own_counts * (1 + is_loop), 0)
        return [
            np.log1p(counts),
            counts == 0,
            counts == 1,
            np.log1p(reverse_counts),
            np.log1p(degrees),
            degrees == 0,
            np.log1p(self._sizes[edges[:, 1]] - (own_counts > 0) * (counts == 0)),
            *self.compute_fits(edges),
        ]

    def list_answers(self, entity: int, direction: int) -> np.ndarray:
        """Returns the answers to one query."""
        edges = self.edges[self._offsets[entity] :][: self.degrees[entity]]
        return edges[edges[:, 1] == direction, 2]

    def compute_fits(self, queries: np.ndarray) -> np.ndarray:
        """Returns `[3, n]`, how well each query's direction fits its entity's other directions.

        For each of those, take the log of the fraction of its other entities that also have the
        query's direction. The rows are the maximum, mean and minimum of that; zero if it has none.
        """
        keys = encode_query_keys(queries)
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return np.hstack([self._compute_fits(queries[x]) for x in split_chunks(first)])[:, inverse]

    def match_paths(self, triples: np.ndarray, max_length: int = _MAX_SPAN_LENGTH) -> PathMatches:
        """Finds the other facts between each triple's ends, and paths through a third entity.

        Paths start with up to `max_length` edges of the end that has fewer.
        """
        subjects, relations, objects = triples.T
        is_flipped = self.degrees[objects] < self.degrees[subjects]
        starts, goals = np.where(is_flipped, [objects, subjects], [subjects, objects])

        keys = _encode_pairs(subjects, objects)
        low, high = (np.searchsorted(self._pair_keys, keys, side) for side in ("left", "right"))
        direct_rows, direct = _expand_spans(low, high - low, max_length)
        is_own = self.edges[direct, 1] // 2 == relations[direct_rows]
        is_own &= (self.edges[direct, 1] % 2 == 0) | (subjects == objects)[direct_rows]
        direct_rows, direct = direct_rows[~is_own], direct[~is_own]

        # In the order of their goals, successive searches read the same part of the keys.
        order = np.argsort(goals, kind="stable")
        rows, near = _expand_spans(
            self._offsets[starts[order]], self.degrees[starts[order]], max_length
        )
        rows, middles = order[rows], self.edges[near, 2]
        keys = _encode_pairs(goals[rows], middles)
        far = np.minimum(np.searchsorted(self._pair_keys, keys), len(self.edges) - 1)
        is_path = (self._pair_keys[far] == keys) & (middles != starts[rows])
        is_path &= middles != goals[rows]
        rows, near, far = rows[is_path], near[is_path], far[is_path]
        first, second = np.where(is_flipped[rows], [far, near], [near, far])

        rows = np.concatenate([direct_rows, rows])
        first = np.concatenate([direct, first])
        second = np.concatenate([np.full(len(direct), -1), second])
        base = self.answer_counts.shape[1] + 1
        last_steps = np.where(second < 0, -1, invert_direction(self.edges[second, 1])) + 1
        rules = (relations[rows].astype(np.int64) * base + self.edges[first, 1]) * base + last_steps
        order = np.argsort(rows, kind="stable")
        return PathMatches(rows[order], first[order], second[order], rules[order])

    def _compute_fits(self, queries: np.ndarray) -> np.ndarray:
        table = self.answer_counts
        starts = table.indptr[queries[:, 0]]
        rows, positions = _expand_spans(starts, table.indptr[queries[:, 0] + 1] - starts)
        others, directions = table.indices[positions], queries[rows, 1]
        is_other = others != directions
        rows, others, directions = rows[is_other], others[is_other], directions[is_other]
        is_member = (self.count_answers(queries) > 0)[rows]
        shared = look_up_values(*self._cooccurrences, _encode_pairs(directions, others)) - is_member
        base_rates = (self._sizes[directions] - is_member + 0.5) / (len(self.degrees) + 1)
        log_fractions = np.log((shared + base_rates) / self._sizes[others])
        sums, sizes = (np.bincount(rows, x, len(queries)) for x in (log_fractions, None))
        return np.stack(
            [
                _reduce_rows(np.maximum, rows, log_fractions, len(queries)),
                sums / np.maximum(sizes, 1),
                _reduce_rows(np.minimum, rows, log_fractions, len(queries)),
            ]
        )


class RuleCounts:
    """How many of some facts and corruptions have a path of each rule."""

    def __init__(self, graph: Neighborhoods, triples: np.ndarray, is_fact: np.ndarray) -> None:
        self._graph = graph
        rules: tuple[list, list] = ([], [])
        for chunk in split_chunks(np.arange(len(triples))):
            paths = graph.match_paths(triples[chunk])
            is_first = _mark_distinct_rules(paths)
            for label in (False, True):
                rules[label].append(paths.rules[is_first & (is_fact[chunk][paths.rows] == label)])
        self._counts = [np.unique(np.concatenate(x), return_counts=True) for x in rules]

    def compute_features(self, triples: np.ndarray, counted_labels: np.ndarray) -> list[np.ndarray]:
        """Returns `[n]` features of the paths between each triple's ends.

        Args:
          triples: `[n, 3]`.
          counted_labels: 1 or 0 where the triple was counted as a fact or a corruption; else -1.
        """
        chunks = split_chunks(np.arange(len(triples)))
        return list(np.hstack([self._compute_chunk(triples[x], counted_labels[x]) for x in chunks]))

    def _compute_chunk(self, triples: np.ndarray, counted_labels: np.ndarray) -> np.ndarray:
        paths, size = self._graph.match_paths(triples), len(triples)
        rules, inverse = np.unique(paths.rules, return_inverse=True)
        false_counts, true_counts = (
            look_up_values(*counts, rules)[inverse] - (counted_labels[paths.rows] == label)
            for label, counts in enumerate(self._counts)
        )
        log_odds = np.log((true_counts + 1) / (false_counts + 1))
        is_direct = paths.second < 0
        features = []
        for mask in (is_direct, ~is_direct):
            rows = paths.rows[mask]
            counts = np.bincount(rows, minlength=size)
            means = np.bincount(rows, log_odds[mask], size) / np.maximum(counts, 1)
            maxima = _reduce_rows(np.maximum, rows, log_odds[mask], size)
            features += [counts > 0, np.log1p(counts), means, maxima]
        middles = self._graph.edges[paths.first[~is_direct], 2]
        allocation = np.bincount(paths.rows[~is_direct], 1 / self._graph.degrees[middles], size)
        return np.stack([*features, np.log1p(100 * allocation)], dtype=np.float32)


def _reduce_rows(function: np.ufunc, rows: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Reduces the `values` of each of the ascending `rows`. A row that has none gets zero."""
    starts, result = np.flatnonzero(np.diff(rows, prepend=-1)), np.zeros(size)
    result[rows[starts]] = function.reduceat(values, starts)
    return result


def _mark_distinct_rules(paths: PathMatches) -> np.ndarray:
    """Marks one path for each rule of each triple."""
    rules = np.unique(paths.rules, return_inverse=True)[1]
    is_first = np.zeros(len(rules), bool)
    is_first[np.unique(_encode_pairs(paths.rows, rules), return_index=True)[1]] = True
    return is_first


def _expand_spans(
    starts: np.ndarray, lengths: np.ndarray, max_length: int = _MAX_SPAN_LENGTH
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the span and the position of up to `max_length` entries of each span."""
    sizes = np.minimum(lengths, max_length)
    rows = np.repeat(np.arange(len(starts)), sizes)
    steps = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[rows]
    return rows, starts[rows] + (steps * (lengths / np.maximum(sizes, 1))[rows]).astype(int)


def _gather_entries(table: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return table[rows, columns] if len(rows) else np.zeros(0, table.dtype)


def _encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first.astype(np.int64) << 32 | second


def split_chunks(rows: np.ndarray) -> list[np.ndarray]:
    """Splits `rows`, so that the intermediate arrays of each chunk stay small."""
    return np.split(rows, range(_CHUNK_SIZE, len(rows), _CHUNK_SIZE))
