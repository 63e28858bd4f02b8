"""Each entity's probability of each role, from one soft E-step on the final weights."""

import numpy as np

from conformae_jax.concepts.e_steps import soft_assign_concepts, soft_refine_concepts
from conformae_jax.errors import InputError
from conformae_jax.inference.state import ModelState
from conformae_jax.sharding import copy_to_host

MIN_LISTED_PROBABILITY = 0.01


def estimate_role_probabilities(model: ModelState) -> np.ndarray:
    """Returns float32 `[num_entities, num_concepts]`, by the soft form of the model's E-step."""
    if model.roles is None:
        raise InputError("This model has no concepts, as it is a baseline.")
    e_step = soft_assign_concepts if model.config.e_step == "paper" else soft_refine_concepts
    return copy_to_host(e_step(model.scorer, model.params, model.trained_triples, model.roles))
