"""The work of a run that needs no trained weights, done in background threads while it trains.

That is the communities, the rules, the prior's counts, and the compilation of each later program.
Leiden and XLA release the GIL. JAX makes a call wait for a compilation that is in progress, so
nothing else waits for those tasks, and it is the call that reports their errors.
"""

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import jax
import numpy as np

from conformae_jax.components import TrainingComponents
from conformae_jax.concepts.communities import find_communities
from conformae_jax.concepts.prior import Prior, PriorScores
from conformae_jax.concepts.taxonomy.formation import find_taxonomy
from conformae_jax.data.graph import Graph
from conformae_jax.evaluation.ranking import compile_ranking
from conformae_jax.model import Model
from conformae_jax.pipeline import loop
from conformae_jax.reranking import paths
from conformae_jax.reranking.attributes.statistics import (
    AttributeState,
    fit_attributes,
    has_attributes,
)
from conformae_jax.reranking.fitting import init_weights, plan_prior_compilation

Result = TypeVar("Result")

# Each compilation uses several cores, and too many at once delay the main thread's own.
_CORES_PER_COMPILATION = 2
# Leiden and the prior's counts each take about as much memory as training. On a larger graph the
# first runs before it, and the second after it.
_MAX_OVERLAPPED_TRIPLES = 4_000_000


class Preparation:
    """A context manager for the background tasks of one run.

    Attributes:
      get_rules: Waits for the path rules of the training triples, and returns them.
      get_attributes: The same for what is fitted to any texts and numeric features.
    """

    def __init__(self, components: TrainingComponents, graph: Graph) -> None:
        config = components.config
        self._recipe = components
        self._pool = ThreadPoolExecutor(6, "preparation")  # One for each task, as some wait.
        core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        thread_count = max((core_count or 1) // _CORES_PER_COMPILATION, 1)
        self._compiler = ThreadPoolExecutor(thread_count, "compilation")
        self._has_prior = bool(config.concept_prior and len(graph.valid))
        self._overlaps_training = len(graph.train) <= _MAX_OVERLAPPED_TRIPLES
        self._views = []
        if config.method != "baseline" and (config.preset != "paper" or config.concept_prior):
            find = functools.partial(find_communities, config.seed, graph.train, graph.num_entities)
            for families in (False, True):
                self._views.append(self._pool.submit(find, families=families))
                if not self._overlaps_training:
                    self._views[-1].result()

        # The draft's weights and roles are placeholders that have the shapes of the trained ones.
        role_count = 0 if config.method == "baseline" else config.num_concepts
        self._state = jax.eval_shape(lambda: components.init_train_state(graph, role_count))
        self._draft = Model(
            graph,
            config,
            self._state.params,
            np.arange(graph.num_entities, dtype=np.int32) % role_count if role_count else None,
            own_scorer=components.scorer,
            custom_components=components.custom_component_names,
        )
        self.get_rules = self._start_device_task(self._mine_rules)
        self.get_attributes = self._start_device_task(self._fit_attributes)
        self._get_complete_draft = self._start_device_task(self._complete_draft)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        for pool in (self._pool, self._compiler):
            pool.shutdown(wait=error_type is None, cancel_futures=error_type is not None)

    def compile_ahead(self) -> None:
        """Starts compiling the programs of the run."""
        if self._recipe.mesh:  # The placeholders have no shardings.
            return
        draft, graph = self._draft, self._draft.graph
        for task in self._recipe.plan_compilation(graph, self._state):
            self._compiler.submit(task)
        if len(graph.valid):
            self._compiler.submit(lambda: compile_ranking(draft.scores, draft.known(), graph))
        # The shapes of attributes and associations are not known before they are fitted.
        has_known_shapes = not (has_attributes(graph) or draft.config.num_associations)
        if self._has_prior and self._overlaps_training and has_known_shapes:
            self._pool.submit(self._compile_prior)

    def build_model(self, result: loop.TrainingResult) -> Model:
        """Returns the trained model, with its communities and counts and no prior yet."""
        metrics = {"best_epoch": loop.find_best_epoch(result.history)}
        return self._get_complete_draft().replace(
            params=result.params, roles=result.roles, history=result.history, metrics=metrics
        )

    def _start_device_task(self, task: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a function that waits for the result.

        Several hosts must use their devices in the same order, so there the function runs `task`.
        """
        return functools.cache(task) if jax.process_count() > 1 else self._pool.submit(task).result

    def _mine_rules(self) -> paths.Rules:
        config = self._recipe.config
        if not self._has_prior or "paths" not in config.prior_parts:
            return paths.make_empty_rules()
        return paths.mine_rules(config.seed, self._draft.known("train"))

    def _fit_attributes(self) -> AttributeState | None:
        seed, graph = self._recipe.config.seed, self._draft.graph
        return fit_attributes(seed, graph) if self._has_prior else None

    def _complete_draft(self) -> Model:
        draft = self._draft
        if self._views:
            communities, families = (view.result() for view in self._views)
            taxonomy = find_taxonomy(draft.config.seed, draft.graph, families)
            draft = draft.replace(communities=communities, families=families, taxonomy=taxonomy)
        if self._has_prior and self._overlaps_training:
            draft.tables  # noqa: B018 (It is a cached property.)
        return draft

    def _compile_prior(self) -> None:
        draft, rules = self._get_complete_draft(), self.get_rules()
        scores = PriorScores(draft.scorer, draft.params, draft.tables.replace(rules=rules), {})
        scores = scores.replace(weights=init_weights(scores))
        *fitting_tasks, ranking_task = plan_prior_compilation(scores, draft.graph, draft.known())
        for task in fitting_tasks:
            self._compiler.submit(task)
        if draft.config.listwise:  # The later programs depend on which stages are kept.
            return
        self._compiler.submit(ranking_task)
        if draft.mirrors is not None:
            lifted = draft.replace(prior=Prior(scores.weights, rules)).build_link_scores()
            self._compiler.submit(compile_ranking, lifted, draft.known(), draft.graph)
