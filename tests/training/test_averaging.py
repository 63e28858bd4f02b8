import jax
import numpy as np

import conformae_jax as cj
from conformae_jax.training.averaging import update_parameter_average


def test_the_average_weighs_epoch_t_as_t_times_t_plus_one():
    trainer = cj.Trainer(cj.DistMult(3), init_scale=1.0)
    average, *epochs = (trainer.init(jax.random.key(seed), 4, 2).params for seed in range(6))
    for epoch, params in enumerate(epochs, 1):
        average = update_parameter_average(average, params, epoch)
    expected = np.average([x.entities for x in epochs], axis=0, weights=[2, 6, 12, 20, 30])
    np.testing.assert_allclose(average.entities, expected, atol=1e-6)
