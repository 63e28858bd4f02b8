import dataclasses

import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.config.defaults import resolve_config
from conformae_jax.config.estimates import estimate_cost


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rank", 0),
        ("rank", 2.5),
        ("rank", "8"),
        ("epochs", True),
        ("learning_rate", 0),
        ("learning_rate", float("nan")),
        ("learning_rate", float("inf")),
        ("train_fraction", 1.5),
        ("num_negatives", -1),
        ("seed", -1),
        ("seed", None),
        ("method", "conformaee"),
        ("prior_parts", ("counts", "role")),
        ("reciprocal", "no"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(cj.InputError, match=f"`{name}="):
        cj.Config(**{name: value})


def test_numpy_numbers_become_plain_ones():
    config = cj.Config(rank=np.int64(4), learning_rate=np.float32(0.5))
    assert (type(config.rank), type(config.learning_rate)) == (int, float)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("scorer", ["complex", "tucker"])
def test_resolving_fills_every_gap_and_keeps_what_was_given(graph, preset, scorer):
    config = resolve_config(
        cj.Config(preset=preset, scorer=scorer, regularization=0, rank=3), graph
    )
    assert None not in dataclasses.astuple(config.replace(train_on_all=False))  # `fit` sets it.
    assert (config.regularization, config.rank) == (0, 3)
    assert resolve_config(config, graph) == config


def test_the_paper_preset_has_none_of_our_additions(graph):
    config = resolve_config(cj.Config(preset="paper"), graph)
    additions = (
        config.concept_prior,
        config.relation_loss,
        config.num_negatives,
        config.reciprocal,
    )
    assert not any(additions)
    assert (config.e_step, config.max_isa_share) == ("paper", np.inf)


def test_the_baseline_has_no_prior(graph):
    assert not resolve_config(cj.Config(method="baseline"), graph).concept_prior
    with pytest.raises(cj.InputError, match="`concept_prior"):
        cj.Config(method="baseline", concept_prior=True)


def test_more_concepts_than_entities_names_the_setting(graph):
    with pytest.raises(cj.InputError, match="`num_concepts=500"):
        cj.fit(graph, cj.Config(num_concepts=500))


def test_a_rank_that_cannot_fit_is_refused_before_anything_is_written(graph, tmp_path):
    with pytest.raises(cj.InputError, match=r"needs about .* GB.*`rank="):
        cj.fit(graph, cj.Config(rank=10**9), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_estimates_grow_with_the_rank(graph):
    small, large = (
        estimate_cost(resolve_config(cj.Config(rank=rank), graph), graph) for rank in (8, 8000)
    )
    assert small.seconds < large.seconds
    assert large.memory_bytes - small.memory_bytes > 4 * 2 * 7992 * graph.num_entities
