"""Moves triples between splits: holding out, sparsifying and merging."""

import dataclasses
import logging

import numpy as np

from conformae_jax.data.graph import Graph, make_empty_triples
from conformae_jax.data.labels import Vocabulary, format_label_sample
from conformae_jax.data.options import SplitOptions
from conformae_jax.data.triples import (
    drop_duplicates,
    find_mirror_pairs,
    find_rows,
    generate_mirrors,
    is_in,
)
from conformae_jax.errors import InputError

logger = logging.getLogger(__name__)

_DEFAULT_FRACTION = 0.1
# Ranking costs triples times entities, so a held-out split shrinks as the entities grow.
_RANKING_BUDGET = 5_000 * 1_000_000
_DEFAULT_SIZE_RANGE = (2_000, 10_000)


class NothingToHoldOutError(InputError):
    """Every triple is needed in train."""


def split_graph(graph: Graph, options: SplitOptions) -> Graph:
    """Holds out from `train` the splits that the graph lacks; those it has are not altered.

    Every entity and relation of a newly held-out triple stays in `train`. A graph that has a
    validation split gets a test split only if `options.test_fraction` asks for one.

    If nothing can be held out and `options` requests no size or relation, the graph is not split.

    Raises:
      InputError: If the options concern a split that is given.
      NothingToHoldOutError: If nothing can be held out, and `options` requests a size or relation
        or no two triples share an entity.
    """
    if options.trains_on_all:
        return merge_splits(graph)
    fractions = _resolve_fractions(graph, options)
    if fractions == (0, 0):
        return graph

    has_given_split = len(graph.valid) + len(graph.test) > 0
    # A given split is usually not grouped, and the generated one must have the same distribution.
    is_grouped = not has_given_split if options.keep_mirrors is None else options.keep_mirrors
    groups = _group_mirrors(graph.train) if is_grouped else np.arange(len(graph.train))
    is_eligible = np.ones(len(graph.train), bool)
    if options.test_relations:
        relation_ids = Vocabulary(graph.relations, kind="relation").ids(options.test_relations)
        is_eligible = np.isin(graph.train[:, 1], relation_ids)
    rng = np.random.default_rng(options.split_seed)
    valid_rows, test_rows = _select_rows(rng, graph, groups, is_eligible, fractions)
    if not len(valid_rows) + len(test_rows) and not has_given_split:
        _report_unsplittable(graph, options)
        return graph

    if options.test_relations and fractions[0] != 0:
        # Early stopping and the prior serve every relation, so validation covers the others too.
        is_selected = is_eligible[test_rows]
        valid_rows = np.concatenate([valid_rows, test_rows[~is_selected]])
        test_rows = test_rows[is_selected]
        rows = np.delete(np.arange(len(graph.train)), np.concatenate([valid_rows, test_rows]))
        remainder = dataclasses.replace(graph, train=graph.train[rows])
        is_other = ~np.isin(groups[rows], groups[is_eligible])
        other_rows, _ = _select_rows(rng, remainder, groups[rows], is_other, (fractions[0], 0))
        valid_rows = np.concatenate([valid_rows, rows[other_rows]])

    names = [name for name, rows in {"valid": valid_rows, "test": test_rows}.items() if len(rows)]
    result = dataclasses.replace(
        graph,
        train=np.delete(graph.train, np.concatenate([valid_rows, test_rows]), axis=0),
        valid=np.concatenate([graph.valid, graph.train[valid_rows]]),
        test=np.concatenate([graph.test, graph.train[test_rows]]),
        generated_splits=(*graph.generated_splits, *names),
        has_grouped_mirrors=is_grouped or graph.has_grouped_mirrors,
    )
    if fractions[1] != 0:
        _warn_on_untested_relations(result, graph.train[is_eligible, 1])
    return result


def sparsify(graph: Graph, fraction: float, seed: int) -> Graph:
    """Keeps a random `fraction` of `train` and moves the rest to `withheld`.

    The vocabulary is unchanged. For one seed, a smaller fraction keeps a subset of a larger one.
    """
    if not 0 < fraction <= 1:
        raise InputError(f"`train_fraction={fraction}` must be greater than 0 and at most 1.")
    if fraction == 1:
        return graph
    ranks = np.random.default_rng(seed).permutation(len(graph.train))
    kept = ranks < max(1, round(fraction * len(graph.train)))
    withheld = np.concatenate([graph.withheld, graph.train[~kept]])
    return dataclasses.replace(graph, train=graph.train[kept], withheld=withheld)


def merge_splits(graph: Graph) -> Graph:
    """Returns the graph with the distinct triples of train, valid and test as its `train`."""
    train = drop_duplicates(np.concatenate([graph.train, graph.valid, graph.test]))
    withheld = graph.withheld[~is_in(graph.withheld, train)]
    return dataclasses.replace(
        graph,
        train=train,
        valid=make_empty_triples(),
        test=make_empty_triples(),
        withheld=withheld,
        generated_splits=(),
        has_grouped_mirrors=False,
    )


def _select_rows(
    rng: np.random.Generator,
    graph: Graph,
    groups: np.ndarray,
    is_eligible: np.ndarray,
    fractions: tuple[float | None, float | None],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of `train` for validation and test: `fractions` of the eligible ones."""
    if not is_eligible.any():
        return np.zeros(0, int), np.zeros(0, int)
    sizes = [_compute_split_size(x, int(is_eligible.sum()), graph.num_entities) for x in fractions]
    rows, groups = _find_removable_rows(rng, graph, groups, is_eligible)
    target_count, removable_count = sum(sizes), int(is_eligible[rows].sum())
    if 0 < removable_count < target_count:
        valid_count = -(-removable_count * sizes[0] // target_count)
        sizes = [valid_count, removable_count - valid_count]
        logger.warning(
            "Only %d triples can be held out, not %d: training needs the others to cover every "
            "entity and relation.",
            *(removable_count, target_count),
        )
    groups = np.cumsum(np.diff(groups, prepend=groups[:1]) != 0)
    group_sizes = np.bincount(groups, is_eligible[rows]).astype(int)
    is_valid = _select_groups(group_sizes, sizes[0])
    is_test = _select_groups(np.where(is_valid, 0, group_sizes), sizes[1])
    return rows[is_valid[groups]], rows[is_test[groups]]


def _select_groups(group_sizes: np.ndarray, target_size: int) -> np.ndarray:
    """Marks the first nonempty groups that fit in `target_size`, or the first if none fits."""
    is_selected = (group_sizes > 0) & (np.cumsum(group_sizes) <= target_size)
    while remaining_size := target_size - group_sizes[is_selected].sum():
        is_available = (group_sizes > 0) & ~is_selected
        fitting = np.flatnonzero(is_available & (group_sizes <= remaining_size))
        if not len(fitting):
            is_selected[np.flatnonzero(is_available)[:1]] = not is_selected.any()
            break
        is_selected[fitting[0]] = True
    return is_selected


def _report_unsplittable(graph: Graph, options: SplitOptions) -> None:
    """Warns that nothing is held out. Raises if a split was requested or no entity is shared."""
    of_relations = (
        f" of {format_label_sample(options.test_relations)}" if options.test_relations else ""
    )
    cause = (
        f"Nothing can be held out: each triple{of_relations}, with any mirror, is the only one of "
        "an entity or a relation, which could then not be learned."
    )
    is_requested = options.valid_fraction or options.test_fraction or options.test_relations
    if is_requested or graph.degrees.max() <= 1:
        raise NothingToHoldOutError(
            f"{cause} Set `train_on_all`, or `valid_fraction=0` `test_fraction=0`, to train on "
            "all the triples with no test split."
        )
    logger.warning(
        "%s All %d triples are used for training, and there are no metrics.",
        *(cause, len(graph.train)),
    )


def _resolve_fractions(graph: Graph, options: SplitOptions) -> tuple[float | None, float | None]:
    """Returns the validation and test fractions to hold out; None selects the default."""
    valid = 0 if len(graph.valid) else options.valid_fraction
    test = options.test_fraction
    if len(graph.test) or (len(graph.valid) and test is None):
        test = 0
    ignored = {
        "valid_fraction": len(graph.valid) and options.valid_fraction is not None,
        "test_fraction": len(graph.test) and options.test_fraction is not None,
        "test_relations": len(graph.test) and options.test_relations,
        "keep_mirrors": (valid, test) == (0, 0) and options.keep_mirrors,
    }
    for name, is_ignored in ignored.items():
        if is_ignored:
            raise InputError(
                f"`{name}` does not apply: the graph has predefined splits. Omit it, or put all "
                "the triples in one file to generate new splits."
            )
    return valid, test


def _compute_split_size(fraction: float | None, num_triples: int, num_entities: int) -> int:
    if fraction is None:
        limit = int(np.clip(_RANKING_BUDGET // num_entities, *_DEFAULT_SIZE_RANGE))
        return min(limit, _compute_split_size(_DEFAULT_FRACTION, num_triples, num_entities))
    return max(1, round(fraction * num_triples)) if fraction else 0


def _find_removable_rows(
    rng: np.random.Generator, graph: Graph, groups: np.ndarray, is_eligible: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Finds rows that can all be removed from `train` without losing an entity or a relation.

    Groups of triples get random priorities, and the highest-priority group of each entity and
    relation stays. Groups that must stay get the highest, which makes more of the others removable.

    Returns:
      The rows in a random order with each group's together, and their non-decreasing group numbers.
    """
    num_groups = int(groups.max()) + 1
    is_required = np.ones(num_groups, bool)
    is_required[groups[is_eligible]] = False
    last = _compute_max_priorities(graph, groups)
    first = num_groups - 1 - _compute_max_priorities(graph, num_groups - 1 - groups)
    is_required[last[first == last]] = True

    priorities = (rng.permutation(num_groups) + num_groups * is_required)[groups]
    is_removable = np.arange(2 * num_groups) < num_groups
    last = _compute_max_priorities(graph, priorities)
    is_removable[last[last >= 0]] = False
    rows = np.flatnonzero(is_removable[priorities])
    keys = np.sort(priorities[rows] * len(priorities) + rows)
    return keys % len(priorities), keys // len(priorities)


def _compute_max_priorities(graph: Graph, priorities: np.ndarray) -> np.ndarray:
    """Returns the maximum of `priorities [num_train]` by entity, then by relation; -1 if none."""
    last = np.full(graph.num_entities + graph.num_relations, -1)
    for column, offset in enumerate((0, graph.num_entities, 0)):
        np.maximum.at(last[offset:], graph.train[:, column], priorities)
    return last


def _group_mirrors(triples: np.ndarray) -> np.ndarray:
    """Returns a group index for each triple, which it shares with its mirrors."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    rows, mirrors = generate_mirrors(triples, find_mirror_pairs(triples)[0])
    mirror_rows = find_rows(mirrors, triples)
    links = (rows[mirror_rows >= 0], mirror_rows[mirror_rows >= 0])
    adjacency = sparse.csr_array((np.ones(len(links[0]), bool), links), (len(triples),) * 2)
    return connected_components(adjacency, directed=False)[1].astype(np.int64)


def _warn_on_untested_relations(graph: Graph, relations: np.ndarray) -> None:
    counts = np.bincount(relations, minlength=graph.num_relations)
    counts[graph.test[:, 1]] = 0
    untested = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if len(untested):
        logger.warning(
            "Not tested: %s. These relations have too few triples that can be held out; "
            "`conformae inspect` gives the counts for each relation.",
            format_label_sample([graph.relations[relation] for relation in untested]),
        )
