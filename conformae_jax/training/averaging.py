"""A running average of the weights, which ranks better than the last iterate."""

import functools

import jax

from conformae_jax.scorers.base import Params


@functools.partial(jax.jit, donate_argnums=0)
def update_parameter_average(average: Params, params: Params, epoch: int) -> Params:
    """Adds the weights after `epoch`, counted from 1, to `average`, which is donated.

    Epoch `t` has weight `t * (t + 1)`, so early epochs decay (Shamir and Zhang 2013).
    """
    return jax.tree.map(lambda old, new: old + (new - old) * (3 / (epoch + 2)), average, params)
