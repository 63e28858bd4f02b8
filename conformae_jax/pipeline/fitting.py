"""A whole run: training, the prior, the metrics, fine-tuning and the output directory."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from conformae_jax.artifacts import outputs, storage
from conformae_jax.artifacts.directory import RunDirectory, has_settings
from conformae_jax.backend import is_accelerator
from conformae_jax.clustering import Clusterer
from conformae_jax.components import TrainingComponents
from conformae_jax.concepts.augmentation import Features
from conformae_jax.concepts.e_steps import EStep
from conformae_jax.config.defaults import resolve_config
from conformae_jax.config.settings import Config, ResolvedConfig
from conformae_jax.data.graph import Graph
from conformae_jax.data.labels import format_label_sample
from conformae_jax.data.splits import sparsify
from conformae_jax.errors import InputError
from conformae_jax.evaluation.ranking import rank_triples
from conformae_jax.inference import measurement
from conformae_jax.inference.calibrating import fit_calibration
from conformae_jax.inference.state import Record
from conformae_jax.io import files
from conformae_jax.model import Model
from conformae_jax.pipeline import loop
from conformae_jax.pipeline.compatibility import apply_earlier_defaults
from conformae_jax.pipeline.fine_tuning import fine_tune, select_extra_splits
from conformae_jax.pipeline.limits import check_memory_limit
from conformae_jax.pipeline.preparation import Preparation
from conformae_jax.pipeline.priors import try_prior
from conformae_jax.pipeline.search import require_optuna, search_settings
from conformae_jax.reranking.attributes.statistics import has_attributes
from conformae_jax.scorers.base import Scorer
from conformae_jax.sharding import describe_devices
from conformae_jax.training.losses import Loss, Regularizer
from conformae_jax.training.optimizers import Optimizer

logger = logging.getLogger(__name__)


def fit(
    graph: Graph,
    config: Config | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    scorer: Scorer | None = None,
    optimizer: Optimizer | None = None,
    features: Features | None = None,
    cluster: Clusterer | None = None,
    e_step: EStep | None = None,
    loss: Loss | None = None,
    regularizer: Regularizer | None = None,
    callback: Callable[[Record], object] | None = None,
    source_flags: str = "",
) -> Model:
    """Trains a model, and measures it on the held-out triples.

    The model then also trains on the splits that `load_graph` held out; see `Config.train_on_all`.

    Args:
      graph: From `load_graph`.
      config: By default, settings that follow from the graph's size and the device.
      out: The run's directory. The same call resumes from its last checkpoint.
      scorer: Replaces `config.scorer` and `config.rank`.
      optimizer: Any optax transformation; replaces `config.optimizer`.
      features: Computes the features that are clustered into the initial concepts.
      cluster: Replaces `config.clusterer`.
      e_step: Replaces `config.e_step`.
      loss: Replaces the softmax cross-entropy.
      regularizer: Replaces `config.regularizer`; `config.regularization` is its weight.
      callback: Called after each epoch with its row of `history.jsonl`, as a dictionary.
      source_flags: The lines of `flags.txt` that say where the graph came from.

    Raises:
      InputError: For a setting that cannot work here, or an `out` that holds something else.
      DivergenceError: If the loss or a score is not finite.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"fit takes a Graph, not a {type(graph).__name__}: call load_graph first.")
    requested = Config() if config is None else config
    if not isinstance(requested, Config):
        raise InputError(f"fit takes a Config, such as Config(rank=64), and not {requested!r}.")
    path = None if out is None else files.parse_directory_path(out)
    if path:
        graph, requested = apply_earlier_defaults(path, graph, requested)
    if requested.train_fraction < 1:
        graph = sparsify(graph, requested.train_fraction, requested.seed)
    extra_splits = select_extra_splits(requested, graph)
    if requested.train_on_all is None and not extra_splits:
        # Otherwise it stays None, since True would include a given split when the run is repeated.
        requested = requested.replace(train_on_all=False)
    if scorer is not None:
        # These two defaults assume rows of one width, and a score that is linear in the relation.
        requested = requested.replace(
            rank=getattr(scorer, "rank", scorer.entity_size),
            regularizer=requested.regularizer or "n3",
            relation_loss=requested.relation_loss or 0,
        )
    resolved = _resolve_for_device(requested, graph, path)
    components = TrainingComponents(
        resolved, scorer, optimizer, features, cluster, e_step, loss, regularizer
    )
    if e_step and requested.method != "conformae":
        logger.warning(
            "The custom e_step is not used: `method=%s` has no E-step.", requested.method
        )
    if has_attributes(graph) and not (resolved.concept_prior and len(graph.valid)):
        logger.warning(
            "`text` and `features` do not affect predictions: they are evidence for the concept "
            "prior, which needs `concept_prior` and validation triples."
        )
    check_memory_limit(components.config, graph)
    if requested.search_seconds:
        require_optuna(graph)
    logger.info("%s, on %s.", graph, describe_devices())
    _warn_on_untrained_relations(graph, extra_splits)

    if path is None:
        return _train_and_evaluate(components, requested, graph, extra_splits, None, callback)
    graph = storage.merge_saved_annotations(graph, path)
    with RunDirectory.open(path, components, graph) as directory:
        if directory.is_finished:
            try:
                return _open_finished_run(directory, scorer, source_flags)
            except storage.DamagedModelError:
                logger.warning("Its model is damaged or missing, so it is rebuilt.")
        model = _train_and_evaluate(components, requested, graph, extra_splits, directory, callback)
        outputs.write_outputs(directory.path, model, source_flags)
        directory.is_finished = True
        directory.write_status()
    return model


def _resolve_for_device(requested: Config, graph: Graph, path: Path | None) -> ResolvedConfig:
    """Takes this device's defaults, unless `path` has a run with the other device type's."""
    on_accelerator = is_accelerator()
    config = resolve_config(requested, graph, on_accelerator=on_accelerator)
    other = resolve_config(requested, graph, on_accelerator=not on_accelerator)
    return other if path and has_settings(path, other) else config


def _train_and_evaluate(
    components: TrainingComponents,
    requested: Config,
    graph: Graph,
    extra_splits: tuple[str, ...],
    directory: RunDirectory | None,
    callback: Callable[[Record], object] | None,
) -> Model:
    def report_epoch(history: list[Record]) -> None:
        if directory:
            directory.write_history(history)
        if callback:
            callback(dict(history[-1]))

    if requested.search_seconds:
        components = _apply_search(components, requested, graph, directory)
    with Preparation(components, graph) as preparation:
        preparation.compile_ahead()
        checkpoints = directory.checkpoints() if directory else None
        model = preparation.build_model(
            loop.train_model(components, graph, checkpoints, report_epoch)
        )
        if len(graph.valid):
            model = _validate_model(model, preparation)
            model = model.replace(calibration=fit_calibration(model))
        elif components.config.concept_prior:
            logger.warning("With no validation triples, there is no concept prior or early stop.")
    del preparation  # So that fine-tuning can free the counts of the measured model.
    # Saved before the test, which on a large graph is the last long step. But a model that is not
    # yet fine-tuned does not replace the complete one of a run that is being extended.
    if not (extra_splits and directory and directory.had_model):
        _save_model(directory, model)
    if len(graph.test):
        model = model.replace(test_ranks=model.rank_split("test"))
    model = model.replace(metrics=measurement.complete_metrics(model))
    if extra_splits:
        model = fine_tune(components, model, extra_splits, directory)
    _save_model(directory, model)
    return model


def _validate_model(model: Model, preparation: Preparation) -> Model:
    """Returns `model` with its validation ranks, and with the prior if that improves them."""
    valid = model.graph.valid
    model = model.replace(valid_ranks=rank_triples(model.scores, model.known(), valid))
    if model.config.concept_prior:
        model = try_prior(model, preparation.get_rules(), preparation.get_attributes())
    ranks = measurement.add_mirror_rivals(model, valid, model.rank_split("valid"))
    return model.replace(valid_ranks=ranks)


def _open_finished_run(directory: RunDirectory, scorer: Scorer | None, source_flags: str) -> Model:
    """Loads the model, and rewrites each other file of the run that is missing or truncated."""
    logger.info("This run has already finished.")
    model = Model.load(directory.path, scorer=scorer)
    model = model.replace(metrics=measurement.complete_metrics(model))
    outputs.repair_outputs(directory.path, model, source_flags)
    return model


def _warn_on_untrained_relations(graph: Graph, extra_splits: tuple[str, ...]) -> None:
    relations = [getattr(graph, split)[:, 1] for split in ("train", *extra_splits)]
    counts = np.bincount(np.concatenate(relations), minlength=graph.num_relations)
    if labels := [graph.relations[relation] for relation in np.flatnonzero(counts == 0)]:
        logger.warning(
            "Untrained relations, which have no training triple: %s. The metrics include their "
            "held-out triples, and predict and discover refuse them.",
            format_label_sample(labels, limit=20),
        )


def _apply_search(
    components: TrainingComponents, requested: Config, graph: Graph, directory: RunDirectory | None
) -> TrainingComponents:
    settings = directory.searched if directory else None
    if settings is None:
        settings = search_settings(components, requested, graph)
    if directory:
        directory.searched = settings
        directory.write_status()
    return components.replace_settings(**settings, search_seconds=0)


def _save_model(directory: RunDirectory | None, model: Model) -> None:
    if directory:
        storage.write_model(directory.path, model)
