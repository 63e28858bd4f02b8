"""Which triples a query hides, and the probabilities of those that are known."""

import jax
import numpy as np

from conformae_jax.calibration.maps import saturate_ratios
from conformae_jax.data.edges import build_edges
from conformae_jax.data.queries import convert_to_triples
from conformae_jax.data.triples import is_in
from conformae_jax.inference.state import ModelState
from conformae_jax.ops.index import Index, index_triples
from conformae_jax.reranking.lifting import Mirrors


def index_non_candidates(model: ModelState) -> Index:
    """Returns the facts that are neither held out nor unknown: the trained and the withheld."""
    if not len(model.graph.withheld):
        return model.trained_index
    triples = np.concatenate([model.trained_triples, model.graph.withheld])
    return index_triples(triples, model.graph.num_entities)


def index_hidden_triples(model: ModelState, hide: str) -> Index:
    """Returns the facts that `hide` names and, unless it is "none", the known negatives."""
    graph, facts = model.graph, model.known(hide)
    if hide == "none" or not len(graph.negatives):
        return facts
    triples = np.concatenate([graph.facts if hide == "all" else graph.train, graph.negatives])
    return index_triples(triples, graph.num_entities)


def compute_visible_rate(model: ModelState, hide: str) -> float:
    """Returns how many untrained facts pass the filter `hide`, for each trained triple."""
    if hide == "all":
        return 0
    splits = {"valid", "test", "withheld"}.difference(model.trained_splits)
    if shows_trained_facts(model, hide):
        splits.remove("withheld")
    return sum(len(getattr(model.graph, split)) for split in splits) / len(model.trained_triples)


def override_known_triples(
    model: ModelState, edges: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Gives probability 1 to the edges of trained facts, and 0 to those of known negatives."""
    triples = convert_to_triples(edges)
    probabilities = np.where(is_in(triples, model.graph.negatives), 0, probabilities)
    return np.where(is_in(triples, model.trained_triples), 1, probabilities)


def shows_trained_facts(model: ModelState, hide: str) -> bool:
    """Returns whether any trained fact passes the filter `hide`."""
    return hide == "none" or (hide == "train" and bool(model.trained_splits))


def override_absent_mirrors(
    model: ModelState, edges: np.ndarray, probabilities: np.ndarray, floors: np.ndarray | float = 0
) -> np.ndarray:
    """Gives each lifted mirror the probability that its relation's counts imply, at least `floors`.

    No validation triple is such a mirror, so no fitted map applies. For each mirrored triple the
    graph lacks `missing_rate` mirrors, and those are among the absent ones.
    """
    if model.mirrors is None or model.calibration is None:
        return probabilities
    mirrors, trained = list_mirror_edges(model.mirrors), model.trained_triples
    if not (is_mirror := is_in(edges, mirrors)).any():
        return probabilities
    is_mirrored = is_in(trained[:, ::-1] * [1, 0, 1], trained * [1, 0, 1])
    present_counts, absent_counts = (
        np.bincount(x[:, 1], minlength=2 * len(model.relations))[edges[:, 1]] + 1
        for x in (build_edges(trained[is_mirrored]), mirrors)
    )
    ratios = model.calibration.missing_rate * present_counts / absent_counts
    estimates = np.maximum(saturate_ratios(np.log(ratios)), floors)
    return np.where(is_mirror, estimates, probabilities)


def list_mirror_edges(mirrors: Mirrors) -> np.ndarray:
    """Returns the edges `(entity, direction, answer)` of the absent mirrors, on the host."""
    offsets, directions, answers, _ = jax.tree.leaves(jax.device_get(mirrors.index))
    entities = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return np.column_stack([entities, directions[: len(entities)], answers[: len(entities)]])
