"""Continues training from the measured weights, so that the model learns the held-out triples.

Unless the held-out triples are a tiny fraction, its epochs have the array shapes and the `Trainer`
of the main ones, so nothing compiles again.
"""

import dataclasses
import itertools
import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax import algorithms
from conformae_jax.artifacts.directory import RunDirectory
from conformae_jax.components import TrainingComponents
from conformae_jax.concepts.communities import assign_new_entity_communities
from conformae_jax.concepts.taxonomy.extension import extend_taxonomy
from conformae_jax.config.settings import Config
from conformae_jax.data.graph import Graph, make_empty_triples
from conformae_jax.inference.measurement import MEASURED_BEFORE
from conformae_jax.model import Model
from conformae_jax.pipeline import loop
from conformae_jax.training.trainer import TrainState

logger = logging.getLogger(__name__)

# Fine-tuning epochs for each main epoch, beside the one that initialises the optimizer's state.
_EPOCH_RATIO = 0.14
# A held-out triple's sampling weight, relative to a training triple's.
_OVERSAMPLING = 2
# The most triples in an epoch, for each held-out one; but a small epoch is not worth compiling.
_MAX_REPLAY_RATIO, _MIN_EPOCH_SIZE = 100, 2**19


def select_extra_splits(config: Config, graph: Graph) -> tuple[str, ...]:
    """Returns the held-out splits to train on after measuring; see `Config.train_on_all`."""
    return tuple(
        split
        for split in ("valid", "test")
        if len(getattr(graph, split))
        and (
            config.train_on_all or (config.train_on_all is None and split in graph.generated_splits)
        )
    )


def fine_tune(
    components: TrainingComponents,
    measured: Model,
    splits: tuple[str, ...],
    directory: RunDirectory | None,
) -> Model:
    """Returns a model that has also trained on `splits`.

    It keeps the ranks and metrics, the concepts, and the prior's weights and rules.
    """
    graph, history = measured.graph, measured.history
    held_out = np.concatenate([getattr(graph, split) for split in splits])
    # Every held-out triple must be sampled, also where they outnumber the training triples.
    epoch_count = max(
        round(_EPOCH_RATIO * len(history)), math.ceil(len(held_out) / len(graph.train) + 0.5)
    )
    logger.info("Continuing training with the %d held-out triples.", len(held_out))
    fields = {x.name: getattr(components, x.name) for x in dataclasses.fields(components) if x.init}
    fields["config"] = components.config.replace(epochs=epoch_count)
    # A run that is extended to more epochs has other measured weights, and so another stage.
    stage = f"fine_tuning_after_{len(history)}"
    estimated_seconds = history[-1]["train_seconds"] / len(history) * epoch_count
    # Hosts differ in their timings, and must agree on whether to write checkpoints.
    is_long = jax.process_count() > 1 or estimated_seconds >= components.config.checkpoint_seconds
    checkpoints = directory.checkpoints(stage) if directory and is_long else None
    result = loop.train_model(
        _FineTuningComponents(**fields, measured=measured, held_out=held_out),
        dataclasses.replace(graph, valid=make_empty_triples()),
        checkpoints,
    )

    model = measured.replace(
        params=result.params,
        trained_splits=splits,
        metrics={**measured.metrics, "measured": MEASURED_BEFORE},
    )
    # An entity that only a given split names has no community yet.
    has_unseen_entity = not graph.degrees[held_out[:, ::2]].all()
    if has_unseen_entity and model.communities is not None and model.families is not None:
        arguments = (model.trained_triples, graph.num_entities)
        model = model.replace(
            communities=assign_new_entity_communities(model.communities, *arguments),
            families=assign_new_entity_communities(model.families, *arguments, families=True),
        )
        if model.taxonomy is not None:
            model = model.replace(taxonomy=extend_taxonomy(model.taxonomy, *arguments))
    return model


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FineTuningComponents(TrainingComponents):
    """Starts from the weights and roles of `measured`, and mixes `held_out` into each epoch."""

    measured: Model
    held_out: np.ndarray

    def first_concepts(self, graph: Graph) -> jax.Array | None:
        """Returns the measured model's roles, which stay fixed."""
        return jax.device_put(self.measured.roles)

    def init_train_state(self, graph: Graph, num_concepts: int) -> TrainState:
        """Returns a copy of the measured weights, with a new optimizer state."""
        return self._reset_params(
            super().init_train_state(graph, self.measured.params.num_concepts)
        )

    def epochs(
        self, graph: Graph, state: TrainState, concepts: jax.Array | None
    ) -> algorithms.Epochs:
        """Yields the epochs that follow `state`. Each depends only on the state and its index."""
        fixed = self.replace_settings(warmup_epochs=2**30)  # No E-step runs.

        def run_epoch(state: TrainState, epoch: int, size: int) -> Any:
            sample = dataclasses.replace(
                graph, train=self._sample_triples(graph.train, epoch, size)
            )
            return next(TrainingComponents.epochs(fixed, sample, state, concepts))

        first_epoch = int(state.epoch)
        if first_epoch == 0:
            # With empty accumulators, an adaptive optimizer moves each weight by the whole learning
            # rate, which destroys trained weights. So one epoch only fills the accumulators.
            counter = _copy_arrays(state.epoch)
            state = self._reset_params(run_epoch(state, 0, len(graph.train))[0])
            state = state.replace(epoch=counter)
        size = min(len(graph.train), max(_MAX_REPLAY_RATIO * len(self.held_out), _MIN_EPOCH_SIZE))
        for epoch in itertools.count(first_epoch):
            state, _, info = run_epoch(state, epoch, size)
            yield state, concepts, info

    def _reset_params(self, state: TrainState) -> TrainState:
        return state.replace(params=_copy_arrays(self.measured.params))

    def _sample_triples(self, train: np.ndarray, epoch: int, size: int) -> np.ndarray:
        """Returns `size` triples. Successive epochs cycle through both shuffled sources."""
        rng = np.random.default_rng(self.config.seed)
        weight = _OVERSAMPLING * len(self.held_out)
        held_out_count = math.ceil(size * weight / (weight + size))
        samples = []
        for source, count in (
            (self.held_out, held_out_count),
            (train, size - held_out_count),
        ):
            indices = np.arange(epoch * count, (epoch + 1) * count)
            samples.append(source[rng.permutation(len(source)).take(indices, mode="wrap")])
        return np.concatenate(samples)


def _copy_arrays(tree: Any) -> Any:
    """Copies arrays on their devices, as an epoch donates its input."""
    if jax.process_count() > 1:  # `device_put` refuses an array that spans hosts.
        return jax.tree.map(jnp.copy, tree)
    return jax.device_put(tree, may_alias=False)  # This compiles nothing.
