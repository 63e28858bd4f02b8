"""Algorithms 1 and 2 of the paper, as infinite generators: the caller owns the loop.

Each yields `(state, concepts, info)` after an epoch. The next epoch consumes that state, so copy
whatever must outlive it. The baseline is the same loop with no concepts.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from conformae_jax.clustering import Clusterer
from conformae_jax.clustering.spectral import spectral_clustering
from conformae_jax.concepts.augmentation import (
    Features,
    augment,
    check_concepts,
    cluster_entities,
    count_concepts,
)
from conformae_jax.concepts.e_steps import (
    BUILT_IN_E_STEPS,
    EStep,
    assign_concepts,
    sample_concepts,
)
from conformae_jax.data.features import path_features
from conformae_jax.data.graph import Graph
from conformae_jax.ops.triples import shard_triples
from conformae_jax.sharding import copy_to_host, replicate
from conformae_jax.training.trainer import Trainer, TrainState


class Info(NamedTuple):
    """The statistics of an epoch.

    Attributes:
      epoch: The number of completed epochs.
      loss: Scalar, the epoch's mean loss.
      moved: The fraction of entities that its E-step reassigned; None if it had none.
    """

    epoch: int
    loss: jax.Array
    moved: float | None


Epochs = Iterator[tuple[TrainState, jax.Array | None, Info]]


def conforma(
    key: jax.Array,
    trainer: Trainer,
    graph: Graph,
    num_concepts: int,
    *,
    features: Features = path_features,
    cluster: Clusterer = spectral_clustering,
) -> Epochs:
    """Algorithm 1: clusters the entities once, and trains on the augmented graph."""
    cluster_key, init_key, key = jax.random.split(key, 3)
    concepts = cluster_entities(
        cluster_key, graph, num_concepts, features=features, cluster=cluster
    )
    num_concepts = count_concepts(concepts, num_concepts)
    state = trainer.init(init_key, graph.num_entities, graph.num_relations, num_concepts)
    return conformae(key, trainer, graph.train, state, concepts, e_step=None)


def conformae(
    key: jax.Array,
    trainer: Trainer,
    triples: jax.Array | np.ndarray,
    state: TrainState,
    concepts: jax.Array | None,
    *,
    e_step: EStep | None = assign_concepts,
    epochs_per_e_step: int = 1,
    warmup_epochs: int = 0,
    max_share: float | None = None,
) -> Epochs:
    """Algorithm 2: alternates training on the augmented graph with reassigning the concepts.

    The M-step comes first, since an E-step on untrained weights would discard `concepts`. Given a
    yielded state and its concepts, with the same key, it resumes with the same result.

    Args:
      key: A PRNG key.
      trainer: The M-step.
      triples: int32 `[n, 3]`, the training triples. They are split over any `trainer.mesh`, but
        a custom `e_step` gets them as given.
      state: From `trainer.init`, with a row for each concept. It is consumed.
      concepts: int `[num_entities]`, the initial memberships. None trains the baseline.
      e_step: None keeps the concepts fixed. After a soft one, the memberships are sampled.
      epochs_per_e_step: The paper's `n`.
      warmup_epochs: No E-step comes before this many epochs are done.
      max_share: As in `augment`.
    """
    # A different sharding of the concepts after an E-step would trigger recompilation.
    concepts = replicate(concepts, trainer.mesh)
    sharded = shard_triples(triples, trainer.mesh)
    e_step_triples: Any = sharded if e_step in BUILT_IN_E_STEPS else triples
    for epoch in itertools.count(int(state.epoch)):
        augmented, previous = sharded, None
        if concepts is not None:
            if e_step and epoch >= max(warmup_epochs, 1) and epoch % epochs_per_e_step == 0:
                previous = concepts
                concepts = e_step(trainer.scorer, state.params, e_step_triples, concepts)
                if np.shape(concepts) == (len(previous), state.params.num_concepts):
                    # Counting down keeps these keys apart from those of the M-steps.
                    concepts = sample_concepts(jax.random.fold_in(key, 2**32 - epoch), concepts)
                concepts = replicate(concepts, trainer.mesh)
            check_concepts(concepts, state.params)
            augmented = augment(
                sharded, concepts, state.params.isa, max_share=max_share, epoch=epoch
            )
        reassigned_fraction = None
        if previous is not None:
            reassigned_fraction = np.mean(copy_to_host(previous) != copy_to_host(concepts))
        state, loss = trainer.epoch(jax.random.fold_in(key, epoch), state, augmented)
        yield state, concepts, Info(epoch + 1, loss, reassigned_fraction)
