import threading

import jax
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.config import defaults
from conformae_jax.pipeline import fitting, loop, preparation, priors


def test_the_main_thread_compiles_no_large_program(monkeypatch):
    """The graph has sizes of its own, so no other test has compiled these programs."""
    rng, train, main_thread_programs = np.random.default_rng(0), loop.train_model, []
    triples = np.unique(rng.integers([23, 2, 23], size=(150, 3), dtype=np.int32), axis=0)
    labels = tuple(map(str, range(23)))
    graph = cj.Graph(labels, ("r", "s"), *np.split(rng.permutation(triples), [-80, -40]))
    config = cj.Config(rank=3, epochs=3, num_concepts=1, prior_parts=("roles",), progress=False)
    instances, enter = [], preparation.Preparation.__enter__

    def train_after_compilation(*arguments):
        instances[0].__exit__(None)
        return train(*arguments)

    def record(event, duration, fun_name="", **_):
        is_main_thread = threading.current_thread() is threading.main_thread()
        if event.endswith("backend_compile_duration") and is_main_thread:
            main_thread_programs.append(fun_name)

    monkeypatch.setattr(
        preparation.Preparation, "__enter__", lambda x: instances.append(x) or enter(x)
    )
    monkeypatch.setattr(loop, "train_model", train_after_compilation)
    monkeypatch.setattr(priors, "_should_keep_prior", lambda *_: True)
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        assert cj.fit(graph, config).prior
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert "jit(augment)" in main_thread_programs
    large = {"jit(epoch)", "jit(refine_concepts)", "jit(_map_group)", "jit(_fit)"}
    assert not large.intersection(main_thread_programs)


def test_an_error_of_a_background_task_reaches_the_caller(graph, quick, monkeypatch):
    def fail(*_, **__):
        raise MemoryError("Leiden")

    monkeypatch.setattr(preparation, "find_communities", fail)
    with pytest.raises(MemoryError, match="Leiden"):
        cj.fit(graph, quick)


@pytest.mark.parametrize(
    ("triple_count", "factor"), [(5_000, 1), (70_000, 2), (300_000, 4), (3_000_000, 4)]
)
def test_an_accelerator_takes_larger_steps_on_larger_graphs(triple_count, factor):
    graph = cj.Graph(("",) * 2000, ("r",), np.zeros((triple_count, 3), np.int32))

    def get_step(on_accelerator, **settings):
        config = defaults.resolve_config(
            cj.Config(**settings), graph, on_accelerator=on_accelerator
        )
        return np.array([config.batch_size, config.num_negatives])

    assert get_step(False).tolist() == [128 if triple_count == 5_000 else 256, 256]
    np.testing.assert_array_equal(get_step(True), factor * get_step(False))
    np.testing.assert_array_equal(get_step(True, preset="paper"), get_step(False, preset="paper"))
    assert get_step(True, batch_size=7)[0] == 7


def test_a_run_keeps_its_step_on_the_other_kind_of_device(graph, quick, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "_MIN_STEP_COUNT", 1)
    monkeypatch.setattr(fitting, "is_accelerator", lambda: False)
    config = cj.fit(graph, quick, out=tmp_path).config
    monkeypatch.setattr(fitting, "is_accelerator", lambda: True)
    assert fitting._resolve_for_device(quick, graph, None).batch_size == 4 * config.batch_size
    assert cj.fit(graph, quick, out=tmp_path).config == config
