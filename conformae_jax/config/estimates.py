"""Rough time and memory of a run, known before it starts."""

import os
from typing import NamedTuple

from conformae_jax.config.settings import ResolvedConfig
from conformae_jax.data.graph import Graph
from conformae_jax.scorers.registry import SCORERS

_BASE_BYTES = 0.6e9
_FLOPS_PER_CORE = 7e10
_SECONDS_PER_UPDATE = 2e-9
_SECONDS_PER_SHORTLIST = 2e-3
_SECONDS_PER_NETWORK_QUERY = (5e-4, 1.7e-3)  # Of the default network, and of the larger one.
_MAX_LOGITS = 2**27  # As in `training.losses`, which would import JAX.
_MAX_RANKING_SCORES = 2**28
_BYTES_PER_RANKING_SCORE = 16
_MAX_RANKING_FRACTION = 0.25  # Of an accelerator's memory; ranking uses smaller batches to fit.


class Estimate(NamedTuple):
    """Both values can be off by a factor of two.

    Attributes:
      seconds: For all the epochs and the prior, on this machine's CPU.
      memory_bytes: The peak, on one CPU device.
    """

    seconds: float
    memory_bytes: float


class MemoryEstimate(NamedTuple):
    """The peak bytes on each device, and in the main memory of each process.

    The arrays of CPU devices are in main memory, so they count in both.
    """

    device_bytes: float
    host_bytes: float


class _Shapes(NamedTuple):
    row_width: int
    core_size: int
    batch_size: int
    candidate_count: int


def estimate_cost(config: ResolvedConfig, graph: Graph) -> Estimate:
    """Estimates a run from its settings and the graph's size."""
    width, core, batch, candidates = _compute_shapes(config, graph)
    flops = _FLOPS_PER_CORE * min(os.cpu_count() or 1, 8)
    updates = (candidates + 2 * graph.num_relations + 4 * batch) * width + core
    step = 12 * batch * (candidates * width + core) / flops + _SECONDS_PER_UPDATE * updates
    num_ranked = len(graph.valid) * config.epochs / config.validate_every + len(graph.test)
    seconds = config.epochs * len(graph.train) / batch * step
    seconds += 2 * num_ranked * graph.num_entities * width / flops
    if config.concept_prior:
        seconds += (2 * len(graph.valid) + len(graph.test)) * (4e-4 + 3e-8 * graph.num_entities)
    if config.listwise:
        seconds += 15 + _SECONDS_PER_SHORTLIST * (len(graph.valid) + len(graph.test))
    seconds += _SECONDS_PER_NETWORK_QUERY[config.preset == "best"] * config.network_queries
    return Estimate(seconds + 10, estimate_memory(config, graph).host_bytes)


def estimate_memory(
    config: ResolvedConfig,
    graph: Graph,
    *,
    device_count: int = 1,
    local_device_count: int = 1,
    accelerator_bytes: float | None = None,
) -> MemoryEstimate:
    """Estimates the peak memory of a run whose entity table is sharded over `device_count`.

    Args:
      config: The resolved settings.
      graph: The graph to train on.
      device_count: The devices of all processes.
      local_device_count: The devices of this process.
      accelerator_bytes: The memory of one accelerator; None for CPU devices.
    """
    width, core, batch, candidates = _compute_shapes(config, graph)
    table_bytes = 4 * graph.num_entities * width
    replicated_bytes = 4 * (2 * graph.num_relations * width + core)
    shard_bytes = table_bytes / device_count + replicated_bytes
    # The weights, the best weights so far, the optimiser's state and the running average.
    state_copies = 3 + config.averaging + (config.optimizer == "adam")

    logit_count = min(2 * batch * candidates, _MAX_LOGITS) / device_count
    temporary_bytes = 4 * (3 * logit_count + 20 * batch * width + 6 * batch * core ** (2 / 3))
    if not config.num_negatives:  # A dense gradient and its transpose.
        temporary_bytes += 2 * shard_bytes
    if accelerator_bytes:
        query_count = 2 * max(len(graph.valid), len(graph.test))
        score_count = min(query_count * graph.num_entities / device_count, _MAX_RANKING_SCORES)
        score_bytes = min(
            _BYTES_PER_RANKING_SCORE * score_count, _MAX_RANKING_FRACTION * accelerator_bytes
        )
        # Ranking also holds a float16 copy of the table, and never overlaps a training step.
        temporary_bytes = max(temporary_bytes, score_bytes + 1.5 * table_bytes / device_count)

    # The triples and the filter's index are sharded, and the prior's counts are replicated.
    prior_bytes = 115 * len(graph.train) + 2 * config.num_associations * graph.num_entities
    prior_bytes *= config.concept_prior
    device_bytes = state_copies * shard_bytes + temporary_bytes
    device_bytes += 44 * len(graph.train) / device_count + prior_bytes

    # Each process holds the whole graph, and saves only its own rows of the table.
    host_bytes = _BASE_BYTES + 72 * len(graph.train) + prior_bytes
    local_bytes = table_bytes * local_device_count / device_count + replicated_bytes
    host_bytes += local_bytes + 13 * config.num_associations**2  # The latter's matrix inversion.
    if accelerator_bytes:  # A checkpoint copies the local shards of the state to the host.
        host_bytes += state_copies * local_bytes
    else:
        host_bytes += local_device_count * device_bytes
    return MemoryEstimate(device_bytes, host_bytes)


def _compute_shapes(config: ResolvedConfig, graph: Graph) -> _Shapes:
    batch_size = min(config.batch_size, len(graph.train))
    sampled = 2 * batch_size + config.num_negatives if config.num_negatives else graph.num_entities
    return _Shapes(
        row_width=config.rank * SCORERS[config.scorer].width_factor,
        core_size=config.rank**3 if SCORERS[config.scorer].has_core else 0,
        batch_size=batch_size,
        candidate_count=min(sampled, graph.num_entities),
    )
