"""Score functions from the embeddings or the predictions of another library's model."""

from collections.abc import Callable

import jax
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from conformae_jax.data.edges import decode_direction
from conformae_jax.errors import InputError
from conformae_jax.evaluation.ranking import Scores
from conformae_jax.scorers.base import EmbeddingScores, Params, Scorer

ScoreFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], ArrayLike]
"""`(entities [batch], relations [batch], is_inverse [batch]) -> [batch, num_entities]`."""


def wrap_embeddings(scorer: Scorer, entities: ArrayLike, relations: ArrayLike) -> EmbeddingScores:
    """Returns the score function of embeddings that were trained elsewhere.

    Args:
      scorer: The model that they were trained with, such as `DistMult(rank)`.
      entities: `[num_entities, scorer.entity_size]`, in the order of `graph.entities`. A complex
        row is converted to `[real | imaginary]`.
      relations: `[num_relations, scorer.relation_size]`, in the order of `graph.relations`.
    """
    entity_rows = _convert_table("entities", entities, scorer.entity_size)
    relation_rows = _convert_table("relations", relations, scorer.relation_size)
    with_isa_row = np.pad(relation_rows, ((0, 1), (0, 0)))
    params = Params(jax.device_put(entity_rows), jax.device_put(with_isa_row), {}, len(entity_rows))
    return EmbeddingScores(scorer, params)


def wrap_score_function(function: ScoreFunction, num_entities: int) -> Scores:
    """Returns a score function that calls `function` on the host, with NumPy arrays of ids.

    Args:
      function: Deterministic, and does not call JAX. It scores every entity as the object of each
        `(entity, relation)`, or as the subject where `is_inverse` is true. Higher is better.
      num_entities: The number of candidates.
    """
    scores = _HostScores(function, num_entities)
    # JAX would report the same error from inside a compiled program, as a runtime failure.
    scores.call_function(np.array([[0, 0], [0, 1]], np.int32))
    return scores


class _HostScores(struct.PyTreeNode):
    function: ScoreFunction = struct.field(pytree_node=False)
    num_entities: int = struct.field(pytree_node=False)

    def __call__(self, queries: jax.Array) -> jax.Array:
        result_type = jax.ShapeDtypeStruct((len(queries), self.num_entities), np.float32)
        return jax.pure_callback(self.call_function, result_type, queries)

    def call_function(self, queries: ArrayLike) -> np.ndarray:
        entities, directions = np.asarray(queries).astype(np.int64).T
        scores = np.asarray(self.function(entities, *decode_direction(directions)), np.float32)
        if scores.shape != (expected_shape := (len(entities), self.num_entities)):
            raise InputError(
                f"`function` returned shape {scores.shape}; expected {expected_shape}, a row for "
                "each query and a column for each entity."
            )
        return scores


def _convert_table(name: str, table: ArrayLike, width: int) -> np.ndarray:
    """Returns `table` as float32 `[n, width]`, or raises `InputError` for the parameter `name`."""
    rows = np.asarray(table)
    if rows.dtype.kind == "c":
        rows = np.concatenate([rows.real, rows.imag], axis=-1)
    if rows.shape[1:] != (width,) or rows.dtype.kind not in "fiu":
        raise InputError(
            f"`{name}` is {rows.dtype} of shape {rows.shape}; `scorer` expects numeric rows of "
            f"width {width}."
        )
    if not np.isfinite(rows).all():
        raise InputError(f"`{name}` contains NaN or infinite values.")
    return rows.astype(np.float32)
