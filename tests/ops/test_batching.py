import jax
import numpy as np
import pytest

from conformae_jax.backend import Optimization
from conformae_jax.ops.batching import BatchPlan, map_batches, plan_batches


def shift(offset, rows, *, scale):
    return {"rows": scale * rows + offset, "sums": rows.sum(axis=1)}


def some_rows(count):
    return np.random.default_rng(count).integers(9, size=(count, 3), dtype=np.int32)


@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize("count", [1, 4, 63, 64, 65, 200])
def test_results_come_back_whole_and_in_order(count, batch_size):
    rows = some_rows(count)
    actual = map_batches(shift, rows, 0.5, plan=BatchPlan(batch_size), scale=3)
    for name, expected in shift(0.5, rows, scale=3).items():
        assert isinstance(actual[name], np.ndarray)
        np.testing.assert_array_equal(actual[name], expected)


def test_neither_the_number_of_rows_nor_new_arguments_compile_again():
    shapes = []

    def record(offset, rows):
        shapes.append(rows.shape)
        return rows + offset

    for count in (3, 70, 200):
        map_batches(record, some_rows(count), np.int32(count), plan=BatchPlan(4))
    assert shapes == [(4, 3)]


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_batches_shrink_to_keep_their_scores_within_one_gigabyte(monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    entities = 10 ** np.arange(8)
    sizes = np.array([plan_batches(10_000, int(count)).size for count in entities])
    assert (np.diff(sizes) <= 0).all()
    assert (np.log2(sizes) % 1 == 0).all()
    assert (4 * sizes * entities <= 2**30).all()
    assert plan_batches(1, 100).size < plan_batches(10_000, 100).size


@pytest.mark.parametrize("runs_once", [False, True])
def test_more_work_never_lowers_the_optimization(monkeypatch, runs_once):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    levels = [plan_batches(4**x, 1000, runs_once=runs_once).optimization for x in range(12)]
    assert levels == sorted(levels)
    assert set(levels) == set(Optimization)
