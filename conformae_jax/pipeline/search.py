"""A search for better settings within a time budget, on the validation triples."""

import importlib.util
import logging
import time
from typing import Any

import jax

from conformae_jax.components import TrainingComponents
from conformae_jax.config.settings import Config
from conformae_jax.data.graph import Graph
from conformae_jax.errors import DivergenceError, InputError
from conformae_jax.pipeline import loop
from conformae_jax.pipeline.limits import check_memory_limit

logger = logging.getLogger(__name__)

# Each setting is tried at these multiples of its default. They are few, as each compiles anew.
_FACTORS = {
    "regularization": (1, 0.125, 0.25, 0.5, 2, 4),
    "learning_rate": (1, 0.5, 2),
    "rank": (1, 0.5, 2),
}
_RELATION_LOSSES = (0.0, 0.25, 1.0)
_MAX_TRIALS = 500


class _SearchTimeoutError(Exception):
    pass


def require_optuna(graph: Graph) -> None:
    """Raises `InputError` if a search cannot run."""
    if importlib.util.find_spec("optuna") is None:
        raise InputError("`search_seconds` needs Optuna: pip install optuna.")
    if not len(graph.valid):
        raise InputError("`search_seconds` needs validation triples, and the graph has none.")
    if jax.process_count() > 1:
        raise InputError("`search_seconds` runs on one host. Search there, and reuse flags.txt.")


def search_settings(
    components: TrainingComponents, requested: Config, graph: Graph
) -> dict[str, Any]:
    """Returns the best values found for the settings that `requested` leaves at None.

    The defaults are tried first, so the result is never worse on validation. A trial that is
    running at the deadline stops after its epoch, and does not count.
    """
    import optuna

    deadline = time.monotonic() + requested.search_seconds
    defaults = components.config
    space = {name: [getattr(defaults, name) * x for x in xs] for name, xs in _FACTORS.items()}
    space["rank"] = [max(round(rank), 1) for rank in space["rank"]]
    if components.trainer.scorer.is_linear:
        space["relation_loss"] = [defaults.relation_loss, *_RELATION_LOSSES]
    space = {
        name: list(dict.fromkeys(xs))
        for name, xs in space.items()
        if getattr(requested, name) is None
    }
    scores: dict[tuple, float] = {}

    def check_deadline(history: list) -> None:
        if time.monotonic() > deadline:
            raise _SearchTimeoutError

    def run_trial(trial: optuna.Trial) -> float:
        settings = {name: trial.suggest_categorical(name, xs) for name, xs in space.items()}
        if (key := tuple(settings.values())) not in scores:
            trial_components = components.replace_settings(**settings, progress=False)
            check_memory_limit(trial_components.config, graph)
            history = loop.train_model(trial_components, graph, on_epoch=check_deadline).history
            scores[key] = history[loop.find_best_epoch(history) - 1]["valid_mrr"]
            logger.info("Search: valid MRR %.4f with %s.", scores[key], settings)
        return scores[key]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=requested.seed, n_startup_trials=4)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial({name: xs[0] for name, xs in space.items()})
    study.optimize(
        run_trial,
        n_trials=_MAX_TRIALS,
        timeout=requested.search_seconds,
        catch=(DivergenceError, InputError, _SearchTimeoutError),
    )
    if not scores:
        logger.warning("No trial ended in `search_seconds`, so the defaults are used.")
    return study.best_params if scores else {}
