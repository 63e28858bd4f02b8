"""The training step and the epoch, for the full softmax and the sampled one alike."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh

from conformae_jax import sharding
from conformae_jax.backend import Optimization, jit_reproducibly
from conformae_jax.data.edges import build_edges, decode_direction
from conformae_jax.errors import InputError
from conformae_jax.ops.sums import gather_rows
from conformae_jax.ops.triples import Triples, take_triples
from conformae_jax.scorers.base import Params, Scorer, Shared
from conformae_jax.training import losses, sampling, shuffling
from conformae_jax.training.optimizers import Adagrad, Optimizer


class TrainState(struct.PyTreeNode):
    """Everything that an epoch changes.

    Attributes:
      params: The weights.
      opt_state: The optimiser's state.
      epoch: int32 scalar, the number of completed epochs.
    """

    params: Params
    opt_state: Any
    epoch: jax.Array


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The training configuration. Its methods are pure, and equal trainers share compiled programs.

    Attributes:
      scorer: The model.
      optimizer: Any optax transformation. With negatives, only the rows that a step touches are
        updated, which is exact for Adagrad and SGD and lazy for optimisers with momentum.
      regularizer: Maps the scorer's squared factors to a penalty for each row.
      regularization: The penalty's weight.
      batch_size: Triples in a step. Each gives two queries, one for each side.
      num_negatives: Uniform candidates that a batch adds to its own entities. Zero is the full
        softmax.
      relation_loss: The weight of predicting the relation from the two entities (Chen et al.
        2021). It requires `scorer.is_linear`.
      init_scale: The standard deviation of the initial weights.
      dtype: "float32" or "bfloat16", for the softmax's matrix products. Tables stay float32.
      mesh: Devices to split the entity table and the softmax's work over.
      loss_function: Maps the candidates' scores to a loss for each query; see `losses.Loss`.
    """

    scorer: Scorer
    optimizer: Optimizer = dataclasses.field(default_factory=Adagrad)
    regularizer: losses.Regularizer = losses.n3
    regularization: float = 0.01
    batch_size: int = 256
    num_negatives: int = 0
    relation_loss: float = 0.0
    init_scale: float = 1e-3
    dtype: str = "float32"
    mesh: Mesh | None = None
    loss_function: losses.Loss = losses.softmax_cross_entropy

    def __post_init__(self) -> None:
        if self.relation_loss and not self.scorer.is_linear:
            raise InputError(
                f"`relation_loss={self.relation_loss}` requires a score that is linear in the "
                f"relation's row, and {self.scorer!r} is nonlinear. Set `relation_loss=0`."
            )

    @jit_reproducibly(optimization=Optimization.REDUCED, static_argnums=(0, 2, 3, 4))
    def init(
        self, key: jax.Array, num_entities: int, num_relations: int, num_concepts: int = 0
    ) -> TrainState:
        """Returns the state before the first epoch."""
        entity_key, relation_key, shared_key = jax.random.split(key, 3)
        num_rows = sharding.pad_row_count(num_entities + num_concepts, self.mesh)
        params = Params(
            entities=self.scorer.init_entities(entity_key, num_rows, self.init_scale),
            relations=self.scorer.init_relations(relation_key, num_relations + 1, self.init_scale),
            shared=self.scorer.init_shared(shared_key),
            num_entities=num_entities,
            num_concepts=num_concepts,
        )
        return self._shard_state(TrainState(params, self.optimizer.init(params), jnp.int32(0)))

    @jit_reproducibly(static_argnums=0, donate_argnums=2)
    def epoch(
        self,
        key: jax.Array,
        state: TrainState,
        triples: Triples,
        weights: jax.Array | None = None,
    ) -> tuple[TrainState, jax.Array]:
        """Trains on every triple once, in one compiled program that donates `state`.

        Args:
          key: A PRNG key.
          state: Donated: do not use it afterwards.
          triples: int32 `[n, 3]`, or the result of `shard_triples`.
          weights: `[n]`, the weight of each triple; by default one.

        Returns:
          The new state, and the mean loss.
        """
        chex.assert_shape(triples, (None, 3))  # type: ignore[arg-type]
        triple_count = len(triples)
        batch_size = min(self.batch_size, triple_count)
        num_steps = -(-triple_count // batch_size)
        keys = jax.random.split(key, shuffling.ROUND_COUNT + num_steps)
        round_keys, step_keys = keys[: shuffling.ROUND_COUNT], keys[shuffling.ROUND_COUNT :]
        log_inclusion = None
        if self.num_negatives:
            log_inclusion = sampling.compute_log_inclusion(
                triples,
                state.params.num_entities + state.params.num_concepts,
                batch_size=batch_size,
                num_negatives=self.num_negatives,
            )

        def run_step(state: TrainState, inputs: tuple) -> tuple[TrainState, jax.Array]:
            key, start = inputs
            positions = sharding.replicate(start + jnp.arange(batch_size), self.mesh)
            # The last batch is padded with repeated triples of weight zero.
            mask = positions < triple_count
            positions = jnp.where(mask, positions, positions - triple_count)
            indices = shuffling.permute_indices(round_keys, positions, triple_count)
            if weights is not None:
                mask = mask * weights[indices]
            return self.step(key, state, take_triples(triples, indices), mask, log_inclusion)

        starts = np.arange(0, triple_count, batch_size, dtype=np.int32)
        state, step_losses = jax.lax.scan(run_step, state, (step_keys, starts))
        return state.replace(epoch=state.epoch + 1), step_losses.sum() * batch_size / triple_count

    def step(
        self,
        key: jax.Array,
        state: TrainState,
        triples: jax.Array,
        mask: jax.Array,
        log_inclusion: jax.Array | None = None,
    ) -> tuple[TrainState, jax.Array]:
        """Takes one gradient step, and returns the new state and the loss.

        Given `log_inclusion` (from `compute_log_inclusion`), it gathers the rows of a sample of
        candidates, takes the same step on that subtable, and writes the rows back.
        """
        if log_inclusion is None:
            padding = _build_padding_mask(state.params)
            state, loss = self._apply_gradients(key, state, triples, mask, padding)
            return self._shard_state(state), loss
        sample_key, key = jax.random.split(key)
        candidates = sampling.sample_candidates(
            sample_key, triples[:, ::2], log_inclusion, self.num_negatives
        )
        rows, positions, log_inclusion = sharding.replicate(candidates, self.mesh)

        def gather_sampled_rows(table: jax.Array) -> jax.Array:
            if table.shape != state.params.entities.shape:
                raise InputError(
                    "The optimiser keeps statistics that rows share, as Adafactor does, so it "
                    f"cannot update a sample of them (`num_negatives={self.num_negatives}`). Set "
                    "`num_negatives=0`, or use an optimiser such as Adagrad or Adam."
                )
            return table.at[rows].get(mode="clip")

        substate = sharding.replicate(_map_tables(gather_sampled_rows, state), self.mesh)
        triples = sharding.replicate(triples.at[:, ::2].set(positions), self.mesh)
        substate, loss = self._apply_gradients(key, substate, triples, mask, log_inclusion)
        state = _map_tables(lambda new, old: old.at[rows].set(new, mode="drop"), substate, state)
        return self._shard_state(state), loss

    def loss(
        self,
        key: jax.Array,
        params: Params,
        triples: jax.Array,
        mask: jax.Array,
        log_inclusion: jax.Array | None = None,
    ) -> tuple[jax.Array, Shared]:
        """The regularised loss of a batch, a mean over its triples and both of their sides.

        Args:
          key: A PRNG key, for the scorer's dropout.
          params: Every row of `params.entities` is a candidate.
          triples: int32 `[batch, 3]`.
          mask: `[batch]`, each triple's weight; false or zero on padding.
          log_inclusion: As in `multiclass_loss`.

        Returns:
          The loss, and the entries of `params.shared` to overwrite.
        """
        edges, mask = build_edges(triples), jnp.tile(mask, 2)
        entities = gather_rows(params.entities, edges[:, 0])
        answers = jnp.concatenate(jnp.split(entities, 2)[::-1])
        relation_ids, is_inverse = decode_direction(edges[:, 1])
        relations, inverse = gather_rows(params.relations, relation_ids), is_inverse[:, None]

        def compute_queries(relations: jax.Array) -> tuple[jax.Array, Shared]:
            return self.scorer.training_query(
                key, params.shared, entities, relations, inverse, mask > 0
            )

        queries, relation_vjp, statistics = jax.vjp(compute_queries, relations, has_aux=True)
        if self.num_negatives:
            queries = sharding.split_rows(queries, self.mesh)
        loss = losses.multiclass_loss(
            queries,
            self.scorer.encode_candidates(params.shared, params.entities),
            edges[:, 2],
            log_inclusion=log_inclusion,
            certain=edges[:, 0],
            dtype=self.dtype,
            score_candidates=self.scorer.score_candidates,
            loss_function=self.loss_function,
        )
        if self.relation_loss:
            # The score is linear in the relation, so its gradient is the relation query.
            (relation_queries,) = relation_vjp(answers)
            loss += self.relation_loss * losses.multiclass_loss(
                relation_queries, params.relations, relation_ids, dtype=self.dtype
            )
        if self.regularization:
            factors = self.scorer.squared_factors(entities, relations, answers, inverse)
            loss += self.regularization * self.regularizer(factors)
        return jnp.mean(loss * mask), statistics

    def _apply_gradients(
        self,
        key: jax.Array,
        state: TrainState,
        triples: jax.Array,
        mask: jax.Array,
        log_inclusion: jax.Array | None,
    ) -> tuple[TrainState, jax.Array]:
        (loss, statistics), gradients = jax.value_and_grad(self.loss, argnums=1, has_aux=True)(
            key, state.params, triples, mask, log_inclusion
        )
        updates, opt_state = self.optimizer.update(gradients, state.opt_state, state.params)
        params = jax.tree.map(jnp.add, state.params, updates)
        params = params.replace(shared={**params.shared, **statistics})
        return state.replace(params=params, opt_state=opt_state), loss

    def _shard_state(self, state: TrainState) -> TrainState:
        replicated = sharding.replicate(state, self.mesh)
        return _map_tables(lambda _, rows: sharding.split_rows(rows, self.mesh), replicated, state)


def _map_tables(function: Callable[..., jax.Array], first: Any, *others: Any) -> Any:
    """Maps over the entity table and the optimiser's copies of it; the rest comes from `first`."""

    def map_node(node: Any, *other_nodes: Any) -> Any:
        if not isinstance(node, Params):
            return node
        tables = [params.entities for params in (node, *other_nodes)]
        # `optax.partition` leaves an empty node where an optimiser does not apply.
        return node.replace(entities=jax.tree.map(function, *tables))

    return jax.tree.map(map_node, first, *others, is_leaf=lambda node: isinstance(node, Params))


def _build_padding_mask(params: Params) -> jax.Array | None:
    """Returns the `log_inclusion` that excludes a sharded table's padding from the full softmax."""
    num_rows = params.num_entities + params.num_concepts
    if num_rows == len(params.entities):
        return None
    return jnp.where(jnp.arange(len(params.entities)) < num_rows, 0.0, jnp.inf)
