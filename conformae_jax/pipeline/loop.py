"""The caller's side of the algorithms: validation, early stopping, checkpoints and progress."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from conformae_jax.artifacts.checkpoints import Checkpoints, CheckpointState
from conformae_jax.artifacts.termination import defer_sigterm
from conformae_jax.components import TrainingComponents
from conformae_jax.concepts.augmentation import count_concepts
from conformae_jax.data.graph import Graph
from conformae_jax.errors import DivergenceError, TerminatedError
from conformae_jax.evaluation.metrics import rank_metrics
from conformae_jax.evaluation.ranking import rank_triples
from conformae_jax.hosts import gather_values
from conformae_jax.inference.state import Record
from conformae_jax.ops.index import Index, index_triples
from conformae_jax.scorers.base import EmbeddingScores, Params
from conformae_jax.sharding import copy_to_host, describe_devices
from conformae_jax.training.averaging import update_parameter_average

logger = logging.getLogger(__name__)

# A uniform prediction has a loss of log(num_entities). Adagrad bounds its steps, so a learning
# rate that is far too high may never reach NaN.
_MAX_LOSS = 1e6
# Above this many triples times entities, an epoch is validated on a sample of the triples.
_MAX_VALIDATION_PAIRS = 2**30
# On a large graph the MRR can stay at chance for several epochs, before it rises within one or two.
_MIN_STOPPING_MRR = 0.01


class TrainingResult(NamedTuple):
    """The best epoch's weights and roles, and a record of every epoch."""

    params: Params
    roles: np.ndarray | None
    history: list[Record]


def find_best_epoch(history: list[Record]) -> int:
    """Returns the first epoch with the highest validation MRR, or else the last epoch."""
    validated = [record for record in history if "valid_mrr" in record]
    return max(validated or history[-1:], key=lambda record: record.get("valid_mrr", 0))["epoch"]


def train_model(
    components: TrainingComponents,
    graph: Graph,
    checkpoints: Checkpoints | None = None,
    on_epoch: Callable[[list[Record]], None] = lambda history: None,
) -> TrainingResult:
    """Trains until the last epoch or an early stop, from the latest checkpoint if there is one.

    Args:
      components: The scorer, the trainer and the settings.
      graph: Trained on `train`, and validated on `valid` if it has any.
      checkpoints: Where to resume from and save to. The last one is written in the background,
        so call its `wait_for_write` afterwards, as `RunDirectory` does.
      on_epoch: Called with the history after each epoch.

    Raises:
      DivergenceError: If the loss or a score is not finite.
      TerminatedError: After a checkpoint at the end of the epoch in which any host got SIGTERM.
    """
    config, scorer = components.config, components.trainer.scorer
    start_time = time.perf_counter()
    current = _restore_or_init_state(components, graph, checkpoints)
    history = current.history
    seconds = history[-1]["train_seconds"] if history else time.perf_counter() - start_time

    valid = graph.valid[:: len(graph.valid) * graph.num_entities // _MAX_VALIDATION_PAIRS + 1]
    filter_index = None
    if len(graph.valid):
        filter_index = index_triples(graph.facts, graph.num_entities, mesh=components.mesh)

    def validate_epoch(filter_index: Index) -> None:
        ranks = rank_triples(EmbeddingScores(scorer, current.params), filter_index, valid)
        history[-1]["valid_mrr"] = rank_metrics(ranks)["mrr"]
        if find_best_epoch(history) == len(history):
            current.best = None  # Frees the old copy before the new one is made.
            current.best = _copy_params(current.params), current.concepts

    epochs = components.epochs(graph, current.state, current.concepts)
    shows_progress = config.progress and jax.process_index() == 0
    sigterm = defer_sigterm() if checkpoints else contextlib.nullcontext(lambda: False)
    progress_bar = tqdm.tqdm(
        desc=f"Training on {describe_devices()}",
        total=config.epochs,
        initial=len(history),
        unit="epoch",
        disable=not shows_progress,
        mininterval=0.5,
    )
    with sigterm as has_received_sigterm, progress_bar:
        while len(history) < config.epochs and not _should_stop_early(history, config.patience):
            start_time = time.perf_counter()
            current.state, current.concepts, info = next(epochs)
            if current.average:
                current.average = update_parameter_average(
                    current.average, current.state.params, info.epoch
                )
            history.append({"epoch": info.epoch, "loss": _check_loss(info.loss, info.epoch)})
            seconds += time.perf_counter() - start_time
            history[-1]["train_seconds"] = round(seconds, 3)
            if current.concepts is not None:
                history[-1]["concepts_in_use"] = len(np.unique(copy_to_host(current.concepts)))
            if info.moved is not None:
                history[-1]["moved"] = float(info.moved)
            if filter_index and info.epoch % config.validate_every == 0:
                validate_epoch(filter_index)
                progress_bar.set_postfix_str(
                    f"valid MRR {history[-1]['valid_mrr']:.4f}", refresh=False
                )
            is_terminated = False
            if checkpoints:
                conditions = gather_values([checkpoints.is_due(), has_received_sigterm()])
                is_due, is_terminated = np.any(conditions, axis=0).tolist()
                if is_due or is_terminated:
                    checkpoints.save(current)
            on_epoch(history)
            progress_bar.update()
            if is_terminated:
                raise TerminatedError(
                    f"Stopped by SIGTERM, with a checkpoint of epoch {info.epoch}. "
                    "Run the same command to resume."
                )
        if checkpoints:
            checkpoints.save(current, in_background=True)

    # Off the schedule, so kept out of the checkpoint: a longer run would not have validated here.
    if filter_index and "valid_mrr" not in history[-1]:
        validate_epoch(filter_index)
    params, concepts = current.best or (current.params, current.concepts)
    return TrainingResult(params, None if concepts is None else copy_to_host(concepts), history)


def _restore_or_init_state(
    components: TrainingComponents, graph: Graph, checkpoints: Checkpoints | None
) -> CheckpointState:
    if checkpoints and checkpoints.find_latest_epoch():
        logger.info("Resuming from epoch %d.", checkpoints.find_latest_epoch())
        return checkpoints.restore(functools.partial(components.init_train_state, graph))
    concepts = components.first_concepts(graph)
    count = 0 if concepts is None else count_concepts(concepts, components.config.num_concepts)
    state = components.init_train_state(graph, count)
    return CheckpointState(
        state, concepts, _copy_params(state.params) if components.config.averaging else None
    )


@jax.jit
def _copy_params(params: Params) -> Params:
    return jax.tree.map(jnp.copy, params)


def _should_stop_early(history: list[Record], patience: int) -> bool:
    if not patience or all(x.get("valid_mrr", 0) < _MIN_STOPPING_MRR for x in history):
        return False
    since_best = itertools.islice(history, find_best_epoch(history), None)
    return sum("valid_mrr" in record for record in since_best) >= patience


def _check_loss(loss: jax.Array, epoch: int) -> float:
    if not float(loss) < _MAX_LOSS:
        raise DivergenceError(
            f"Training diverged: the loss of epoch {epoch} is {float(loss):.3g}. "
            "Lower `learning_rate`."
        )
    return float(loss)
