"""Initial concepts for the entities, and the graph with those memberships as triples."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.clustering import Clusterer
from conformae_jax.clustering.spectral import spectral_clustering
from conformae_jax.data.features import path_features
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.ops.triples import Triples, append_triples
from conformae_jax.scorers.base import Params
from conformae_jax.sharding import copy_to_host

Features = Callable[[int, np.ndarray, int, int], np.ndarray]
"""`(seed, triples, num_entities, num_relations) -> [num_entities, size]`."""


def cluster_entities(
    key: jax.Array,
    graph: Graph,
    num_concepts: int,
    *,
    features: Features = path_features,
    cluster: Clusterer = spectral_clustering,
) -> jax.Array:
    """Propositionalises the training triples and clusters the rows: int32 `[num_entities]`."""
    feature_key, cluster_key = jax.random.split(key)
    seed = int(jax.random.key_data(feature_key)[0])
    rows = features(seed, graph.train, graph.num_entities, graph.num_relations)
    return jnp.asarray(cluster(cluster_key, rows, num_concepts), jnp.int32)


def count_concepts(concepts: jax.Array, at_least: int) -> int:
    """Returns the number of concept rows to allocate. A clusterer may exceed `at_least`."""
    return max(at_least, int(copy_to_host(concepts).max()) + 1)


def check_concepts(concepts: jax.Array, params: Params) -> None:
    """Raises `InputError` for concept ids that `params` has no rows for, which JAX would clamp."""
    ids = copy_to_host(concepts)
    if ids.shape != (params.num_entities,) or ids.dtype.kind not in "iu":
        raise InputError(
            f"The concepts are {ids.dtype} of shape {ids.shape}. A clusterer or an E-step must "
            f"return an integer for each of the {params.num_entities} entities."
        )
    if ids.min() < 0 or ids.max() >= params.num_concepts:
        raise InputError(
            f"The concept ids range from {ids.min()} to {ids.max()}. A clusterer or an E-step must "
            f"return non-negative ids below `num_concepts={params.num_concepts}`."
        )


def random_concepts(key: jax.Array, num_entities: int, num_concepts: int) -> jax.Array:
    """Assigns each entity a uniformly random concept: int32 `[num_entities]`."""
    return jax.random.randint(key, (num_entities,), 0, num_concepts)


@functools.partial(jax.jit, static_argnames="max_share")
def augment(
    triples: Triples,
    concepts: jax.Array,
    num_relations: int,
    *,
    max_share: float | None = None,
    epoch: int = 0,
) -> Triples:
    """Appends `(entity, ISA, concept)` for each entity.

    ISA is relation `num_relations`, and concept `c` is entity `num_entities + c`. The result has
    one shape whatever the memberships, so EM never recompiles.

    Args:
      triples: int32 `[n, 3]`, or the result of `shard_triples`, which stays sharded.
      concepts: int `[num_entities]`.
      num_relations: The number of real relations.
      max_share: If given, at most `max_share * n` memberships are added, which bounds their cost.
      epoch: With `max_share`, selects the entities round-robin.
    """
    chex.assert_shape([triples, concepts], [(None, 3), (None,)])  # type: ignore[list-item]
    num_entities = len(concepts)
    size = num_entities if max_share is None else int(max_share * len(triples))
    stride = -(-num_entities // max(size, 1))
    members = jnp.arange(0, num_entities if size else 0, stride)
    members = (members + epoch % stride) % num_entities
    isa = jnp.full_like(members, num_relations)
    memberships = jnp.stack([members, isa, num_entities + concepts[members]], axis=1)
    return append_triples(triples, memberships)
