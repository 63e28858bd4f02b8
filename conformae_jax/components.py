"""Builds the pure components from settings: the trainer, initial concepts and the epochs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from conformae_jax import algorithms, sharding
from conformae_jax.clustering import Clusterer
from conformae_jax.clustering.kmeans import kmeans
from conformae_jax.clustering.spectral import spectral_clustering
from conformae_jax.concepts import augmentation, e_steps
from conformae_jax.concepts.roles import init_roles
from conformae_jax.config.settings import ResolvedConfig
from conformae_jax.data.features import path_features
from conformae_jax.data.graph import Graph
from conformae_jax.scorers.base import Scorer
from conformae_jax.scorers.factory import build_scorer
from conformae_jax.training import losses
from conformae_jax.training.optimizers import Adagrad, Adam, Optimizer
from conformae_jax.training.trainer import Trainer, TrainState

_FEATURE_EPOCHS = 20
# The implementation of each choice of a setting.
_OPTIMIZERS: dict[str, Callable[[float], Optimizer]] = {"adagrad": Adagrad, "adam": Adam}
_REGULARIZERS = {"n3": losses.n3, "l2": losses.l2, "dura": losses.dura}
_CLUSTERERS: dict[str, Clusterer] = {"spectral": spectral_clustering, "kmeans": kmeans}
_E_STEPS: dict[str, e_steps.EStep] = {
    "default": e_steps.reassign_concepts,
    "soft": e_steps.soft_refine_concepts,
    "paper": e_steps.assign_concepts,
}


@dataclasses.dataclass(frozen=True)
class TrainingComponents:
    """Settings, and any custom components that override those that the settings name."""

    config: ResolvedConfig
    scorer: Scorer | None = None
    optimizer: Optimizer | None = None
    features: augmentation.Features | None = None
    cluster: Clusterer | None = None
    e_step: e_steps.EStep | None = None
    loss: losses.Loss | None = None
    regularizer: losses.Regularizer | None = None
    mesh: Mesh | None = dataclasses.field(default_factory=sharding.make_mesh)

    def replace_settings(self, **changes: Any) -> "TrainingComponents":
        """Returns a copy with other settings."""
        return dataclasses.replace(self, config=self.config.replace(**changes))

    @property
    def custom_component_names(self) -> dict[str, str]:
        """The names of the custom components, which identify a run."""
        names = {
            name: getattr(component, "__qualname__", type(component).__qualname__)
            for name in ("optimizer", "features", "cluster", "e_step", "loss", "regularizer")
            if (component := getattr(self, name)) is not None
        }
        return names if self.scorer is None else {**names, "scorer": repr(self.scorer)}

    @property
    def trainer(self) -> Trainer:
        """The M-step."""
        config = self.config
        return Trainer(
            scorer=build_scorer(config, self.scorer),
            optimizer=self.optimizer or _OPTIMIZERS[config.optimizer](config.learning_rate),
            regularizer=self.regularizer or _REGULARIZERS[config.regularizer],
            regularization=config.regularization,
            batch_size=config.batch_size,
            num_negatives=config.num_negatives,
            relation_loss=config.relation_loss,
            init_scale=config.init_scale,
            dtype=config.dtype,
            mesh=self.mesh,
            loss_function=self.loss or losses.softmax_cross_entropy,
        )

    def first_concepts(self, graph: Graph) -> jax.Array | None:
        """Returns int32 `[num_entities]`, or None for the baseline."""
        config, key = self.config, self._derive_key(0)
        if config.method == "baseline":
            return None
        if self.features is None and self.cluster is None:
            if config.first_concepts == "random":
                return augmentation.random_concepts(key, graph.num_entities, config.num_concepts)
            if config.first_concepts == "relations":
                return jnp.asarray(init_roles(key, graph, config.num_concepts))
        features: augmentation.Features = functools.partial(
            path_features, min_length=min(2, config.path_length), max_length=config.path_length
        )
        if config.first_concepts == "embeddings":
            features = functools.partial(self._train_embedding_features, graph)
        return augmentation.cluster_entities(
            key,
            graph,
            config.num_concepts,
            features=self.features or features,
            cluster=self.cluster or _CLUSTERERS[config.clusterer],
        )

    def init_train_state(self, graph: Graph, num_concepts: int) -> TrainState:
        """Returns the state before the first epoch."""
        return self.trainer.init(
            self._derive_key(1), graph.num_entities, graph.num_relations, num_concepts
        )

    def epochs(
        self, graph: Graph, state: TrainState, concepts: jax.Array | None
    ) -> algorithms.Epochs:
        """Returns the infinite iterator of the epochs after `state`."""
        config = self.config
        e_step = self.e_step or self._select_e_step()
        return algorithms.conformae(
            self._derive_key(2),
            self.trainer,
            jnp.asarray(graph.train) if self.e_step else graph.train,
            state,
            concepts,
            e_step=e_step if config.method == "conformae" else None,
            epochs_per_e_step=config.epochs_per_e_step,
            warmup_epochs=config.warmup_epochs,
            max_share=self._max_isa_share,
        )

    def plan_compilation(self, graph: Graph, state: TrainState) -> list[Callable[[], object]]:
        """Returns functions that compile the programs of `epochs`, from the shapes in `state`."""
        trainer, key, triples = self.trainer, self._derive_key(2), graph.train
        concepts = np.zeros(graph.num_entities, np.int32)
        if state.params.num_concepts:
            augment = functools.partial(augmentation.augment, max_share=self._max_isa_share)
            triples = jax.eval_shape(augment, graph.train, concepts, graph.num_relations)
        sizes = (graph.num_entities, graph.num_relations, state.params.num_concepts)
        calls: list[tuple] = [
            (Trainer.init, trainer, key, *sizes),
            (Trainer.epoch, trainer, key, state, triples),
        ]
        if self.config.method == "conformae" and self.e_step is None:
            e_step = self._select_e_step()
            calls.append((e_step, trainer.scorer, state.params, graph.train, concepts))
        return [functools.partial(_compile_function, *call) for call in calls]

    @property
    def _max_isa_share(self) -> float | None:
        return None if self.config.max_isa_share == math.inf else self.config.max_isa_share

    def _select_e_step(self) -> e_steps.EStep:
        """The default E-step preserves the structure of `init_roles`, and of no other start."""
        config, has_custom_start = self.config, self.features or self.cluster
        if (config.e_step, config.first_concepts) == ("default", "relations") and (
            not has_custom_start
        ):
            return e_steps.refine_concepts
        return _E_STEPS[config.e_step]

    def _derive_key(self, stream_index: int) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.config.seed), stream_index)

    def _train_embedding_features(self, graph: Graph, *_: Any) -> np.ndarray:
        """Trains a baseline and returns its entity embeddings (Table 15)."""
        epochs = self.epochs(graph, self.init_train_state(graph, 0), None)
        last_index = min(self.config.epochs, _FEATURE_EPOCHS) - 1
        state, _concepts, _info = next(itertools.islice(epochs, last_index, None))
        return sharding.copy_to_host(state.params.entities)[: graph.num_entities]


def _compile_function(function: Any, *arguments: Any) -> None:
    function.lower(*arguments).compile()
