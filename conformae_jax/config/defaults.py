"""Settings that follow from a graph's size and density, and never from its name."""

import math
from typing import Any, cast

from conformae_jax.config.settings import PRIOR_PARTS, Config, ResolvedConfig
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.scorers.registry import SCORERS

# Up to here, a sample of candidates would hold much of the table anyway.
_MAX_FULL_SOFTMAX = 1500
# Below this density, a row gets few updates: it needs larger steps and a larger `init_scale`.
_MAX_SPARSE_DENSITY = 10
# An accelerator's batch grows by up to this factor, while an epoch keeps this many steps.
_MAX_STEP_FACTOR, _MIN_STEP_COUNT = 4, 128
_MIN_LISTWISE_TRIPLES, _MIN_BEST_EPOCHS = 1000, 24
# Each association has a float16 estimate for each entity.
_MIN_ASSOCIATIONS, _MAX_ASSOCIATIONS, _MAX_ESTIMATES = 256, 2048, 2**26


def resolve_config(config: Config, graph: Graph, *, on_accelerator: bool = False) -> ResolvedConfig:
    """Returns `config` with a value for each setting that it leaves at None.

    With `on_accelerator`, the default preset takes larger steps.

    Raises:
      InputError: If a setting cannot work on this graph.
    """
    if not len(graph.train):
        raise InputError("The graph has no training triples.")
    is_paper, entry = config.preset == "paper", SCORERS[config.scorer]
    defaults = (_select_paper_settings if is_paper else _select_default_settings)(config, graph)
    if entry.is_distance:
        defaults |= _select_distance_settings(config, graph)
    if on_accelerator and not is_paper:
        defaults |= _scale_step(defaults, graph)
    defaults |= _select_tucker_settings(graph) if entry.has_core else {"dropout": 0.0}
    if config.method == "baseline":
        defaults["concept_prior"] = False
    explicit = {name: value for name, value in vars(config).items() if value is not None}
    has_prior = (defaults | explicit)["concept_prior"]
    has_whole_prior = has_prior and not is_paper and set(config.prior_parts) == set(PRIOR_PARTS)
    defaults["num_associations"] = _select_association_count(graph) if has_whole_prior else 0
    config = Config(**defaults | _select_second_stage(config, graph, has_prior) | explicit)
    if config.method != "baseline" and (config.num_concepts or 0) > graph.num_entities:
        raise InputError(
            f"`num_concepts={config.num_concepts}` is more than the graph's "
            f"{graph.num_entities} entities. Lower it."
        )
    return cast(ResolvedConfig, config)


def _select_default_settings(config: Config, graph: Graph) -> dict[str, Any]:
    num_entities, num_triples = graph.num_entities, len(graph.train)
    is_small = num_entities <= _MAX_FULL_SOFTMAX
    is_sparse = _compute_density(graph) < _MAX_SPARSE_DENSITY
    # The second term keeps the entity table near half a gigabyte.
    target_rank = min(2.5 * num_triples**0.5, 2**26 / num_entities)
    is_distance = SCORERS[config.scorer].is_distance
    max_rank = 128 if config.scorer == "transe" else 256 if is_sparse or is_distance else 512
    rank = config.rank or _round_to_power_of_two(target_rank, 32, max_rank)
    # A factorisation of low rank converges later, and its epochs are cheap.
    base_epochs = 30 if (is_sparse or rank <= 128) and not is_distance else 20
    epochs = round(_clip_value(base_epochs * (1e5 / num_triples) ** 0.5, 10, 60))
    validate_every = config.validate_every or max(round(epochs / (4 if is_distance else 12)), 1)
    return {
        "rank": rank,
        "reciprocal": True,
        "epochs": max(epochs, _MIN_BEST_EPOCHS) if config.preset == "best" else epochs,
        "batch_size": 128 if is_sparse or is_small else 256,
        "optimizer": "adagrad",
        "learning_rate": 0.3 if is_sparse else 0.1 if is_small else 0.15,
        "regularizer": "dura" if is_sparse else "n3",
        "regularization": _select_regularization(graph),
        "relation_loss": 0.0 if is_sparse or rank < (128 if is_small else 512) else 0.25,
        "num_negatives": 0 if is_small else 256,
        "init_scale": 0.03 if is_sparse else 1e-3,
        "averaging": True,
        "num_concepts": _select_concept_count(graph),
        "first_concepts": "relations",
        "e_step": "default",
        "epochs_per_e_step": 2,
        "warmup_epochs": 2,
        "max_isa_share": 0.1,
        "concept_prior": True,
        "validate_every": validate_every,
        # However often it validates, a run outlasts a plateau of a quarter of its epochs.
        "patience": max(round(epochs / 4 / validate_every), 3),
    }


def _select_second_stage(config: Config, graph: Graph, has_prior: bool) -> dict[str, Any]:
    """By default it takes no longer than the rest of a run, which rules it out on a small graph."""
    is_best = config.preset == "best"
    is_large = graph.num_entities > _MAX_FULL_SOFTMAX and len(graph.valid) >= _MIN_LISTWISE_TRIPLES
    listwise = config.listwise
    if listwise is None:
        is_default = has_prior and config.preset != "paper" and (is_best or is_large)
        listwise = is_default or bool(config.network_queries)
    # In a dense graph, a subgraph of fixed size holds too little of a query's neighbourhood.
    has_network = listwise and (is_best or _compute_density(graph) < _MAX_SPARSE_DENSITY)
    query_count = count_network_queries(len(graph.train), is_best=is_best) if has_network else 0
    return {"listwise": listwise, "network_queries": query_count}


def _select_association_count(graph: Graph) -> int:
    """In a sparse graph few entities share a fact, and a small one's embeddings have full rank."""
    if graph.num_entities <= _MAX_FULL_SOFTMAX or _compute_density(graph) < _MAX_SPARSE_DENSITY:
        return 0
    count = min(_MAX_ESTIMATES // graph.num_entities, _MAX_ASSOCIATIONS)
    return count if count >= _MIN_ASSOCIATIONS else 0


def count_network_queries(triple_count: int, *, is_best: bool) -> int:
    """Returns the number of queries that the graph network trains on."""
    return min(30 * triple_count, 600_000) if is_best else min(2 * triple_count, 150_000)


def _scale_step(settings: dict[str, Any], graph: Graph) -> dict[str, Any]:
    """Returns a larger step for an accelerator, where a small one is bound by kernel launches."""
    step_count = len(graph.train) / settings["batch_size"]
    factor = min(2 ** int(math.log2(max(step_count / _MIN_STEP_COUNT, 1))), _MAX_STEP_FACTOR)
    if factor == 1:
        return {}
    batch_size = factor * settings["batch_size"]
    return {
        "batch_size": batch_size,
        "num_negatives": batch_size if settings["num_negatives"] else 0,
    }


def _select_paper_settings(config: Config, graph: Graph) -> dict[str, Any]:
    """Points of appendix G's grid, for graphs the size of UMLS, of WN18RR and of FB15k-237."""
    is_small = graph.num_entities <= _MAX_FULL_SOFTMAX
    is_sparse = _compute_density(graph) < _MAX_SPARSE_DENSITY
    return {
        "rank": 200 if is_small else 500,
        "reciprocal": False,
        "epochs": 100,
        "batch_size": 50 if is_small else 100 if is_sparse else 500,
        "optimizer": "adagrad",
        "learning_rate": 0.1,
        "regularizer": "n3",
        "regularization": 0.01 if is_small else 0.1 if is_sparse else 0.05,
        "relation_loss": 0.0,
        "num_negatives": 0,
        "init_scale": 1e-3,
        "averaging": False,
        "num_concepts": min(30 if is_small else 50, graph.num_entities),
        "first_concepts": "paths" if config.method == "conforma" else "random",
        "e_step": "paper",
        "epochs_per_e_step": 1,
        "warmup_epochs": 0,
        "max_isa_share": math.inf,
        "concept_prior": False,
        "validate_every": 3,
        "patience": 0,
    }


def _select_tucker_settings(graph: Graph) -> dict[str, Any]:
    """Its core grows as the cube of the rank, and dropout replaces the regulariser."""
    return {
        "rank": 50,
        "reciprocal": True,
        "optimizer": "adam",
        "learning_rate": 0.01,
        "dropout": 0.03 if graph.num_entities <= _MAX_FULL_SOFTMAX else 0.2,
        "regularization": 0.0,
        "relation_loss": 0.0,
        "init_scale": 0.05,
    }


def _select_distance_settings(config: Config, graph: Graph) -> dict[str, Any]:
    """The rows' scale is the softmax's inverse temperature, so a large penalty underfits."""
    settings = {
        "reciprocal": True,
        "batch_size": 128 if graph.num_entities <= _MAX_FULL_SOFTMAX else 256,
        "learning_rate": 0.2,
        "regularizer": "l2",
        "regularization": 0.0,
        "relation_loss": 0.0,
        "init_scale": 0.1,
    }
    if _compute_density(graph) >= _MAX_SPARSE_DENSITY:
        return settings
    if config.scorer == "rotate":
        return settings | {"reciprocal": False, "learning_rate": 0.5, "regularization": 0.006}
    return settings | {"learning_rate": 0.15, "init_scale": 0.01}


def _select_regularization(graph: Graph) -> float:
    """Few triples, a low density, or many entities: each makes overfitting easier."""
    triple_count_term = 0.08 * (1700 / len(graph.train)) ** 1.8
    density = _compute_density(graph)
    density_term = 0.05 if density < _MAX_SPARSE_DENSITY else 0.1 * (14 / density) ** 1.8
    entity_count_term = min(0.01 * (graph.num_entities / 300) ** 0.42, 0.05)
    return round(_clip_value(max(triple_count_term, density_term, entity_count_term), 0.01, 0.1), 3)


def _select_concept_count(graph: Graph) -> int:
    """More with more entities or relations, as long as each has members and triples enough."""
    target_count = max(math.isqrt(graph.num_entities), graph.num_relations) // 2
    max_count = min(graph.num_entities // 4, math.isqrt(len(graph.train)) // 2, 100)
    return max(min(target_count, max_count), 1)


def _compute_density(graph: Graph) -> float:
    """The mean number of training triples that an entity is in."""
    return 2 * len(graph.train) / graph.num_entities


def _round_to_power_of_two(value: float, lower: int, upper: int) -> int:
    return int(_clip_value(2 ** round(math.log2(value)), lower, upper))


def _clip_value(value: float, lower: float, upper: float) -> float:
    return min(max(value, lower), upper)
