import dataclasses

import jax
import numpy as np

from conformae_jax.backend import jit_reproducibly


@dataclasses.dataclass(frozen=True)
class Scaler:
    factor: int

    @jit_reproducibly(static_argnums=0)
    def scale(self, values):
        return self.factor * values


def test_a_method_runs_at_the_top_level_and_inside_other_transformations(backend):
    scale, values = Scaler(3).scale, np.arange(4.0, dtype=np.float32)
    for function in (scale, jax.jit(scale), jax.vmap(scale), lambda x: jax.lax.map(scale, x)):
        np.testing.assert_array_equal(function(values), 3 * values)
    assert jax.eval_shape(scale, values).shape == (4,)
    assert "multiply" in Scaler.scale.lower(Scaler(3), values).as_text()
