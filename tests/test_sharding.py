"""Four devices against one. The count is fixed once JAX starts, so this file is also a script."""

import dataclasses
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from conformae_jax import sharding
from conformae_jax.algorithms import conformae
from conformae_jax.concepts.augmentation import augment
from conformae_jax.concepts.e_steps import assign_concepts, reassign_concepts
from conformae_jax.data.edges import build_edges
from conformae_jax.evaluation.ranking import (
    compute_filtered_ranks,
    rank_triples,
    select_top_answers,
)
from conformae_jax.ops.index import index_triples
from conformae_jax.ops.lookups import find_answers
from conformae_jax.ops.triples import shard_triples
from conformae_jax.scorers.base import EmbeddingScores
from conformae_jax.scorers.distances import RotatE
from conformae_jax.scorers.factorizations import ComplEx, Reciprocal
from conformae_jax.training.trainer import Trainer

# Neither the rows nor the batch divide by the devices, and the E-step takes several chunks.
DEVICES, ENTITIES, RELATIONS, CONCEPTS, BATCH = 4, 3101, 3, 5, 7
TRIPLES = 41
ROWS = ENTITIES + CONCEPTS
SCORER = Reciprocal(ComplEx(3))
SOFTMAXES = {
    "distance, full": {"scorer": Reciprocal(RotatE(3)), "relation_loss": 0.0},
    "full": {},
    "sampled": {"num_negatives": 10},
}
E_STEPS = {"assign": assign_concepts, "reassign": reassign_concepts}


def get_max_array_size(compiled):
    """The most floats in one array of a device's program, which an all-gather would show."""
    shapes = re.findall(r"\bf32\[([\d,]+)\]", compiled.as_text())
    return max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes)


def count_whole_arrays(compiled):
    """The arrays of a device's program that have an entry for every triple, or for every edge."""
    shapes = re.findall(r"\bs32\[([\d,]+)\]", compiled.as_text())
    # 41 triples, 59 with the memberships, and 82 edges, each also with its padding.
    sizes = {"41", "44", "59", "60", "64", "82", "83", "84", "88"}
    return sum(not sizes.isdisjoint(shape.split(",")) for shape in shapes)


def record_em_compilations(key, trainer, triples, concepts):
    """The programs that are compiled after the first epoch."""
    state = trainer.init(key, ENTITIES, RELATIONS, CONCEPTS)
    epochs, names = conformae(key, trainer, triples, state, concepts, max_share=0.5), []

    def record_event(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    next(epochs)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    for _ in range(3):
        next(epochs)
    jax.monitoring.unregister_event_duration_listener(record_event)
    return names


def compute_results(mesh):
    """Yields the name and value of all that the tests compare."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    triples = rng.integers([ENTITIES, RELATIONS, ENTITIES], size=(TRIPLES, 3), dtype=np.int32)
    concepts = rng.integers(CONCEPTS, size=ENTITIES, dtype=np.int32)
    sharded = shard_triples(triples, mesh)
    compiled = augment.lower(sharded, concepts, RELATIONS, max_share=0.45).compile()
    augmented = compiled(sharded, concepts, RELATIONS)
    yield "augment whole", count_whole_arrays(compiled)
    yield "triple shards", [len(x.addressable_data(0)) for x in jax.tree.leaves(augmented)]
    trainer = Trainer(SCORER, batch_size=BATCH, relation_loss=0.5, init_scale=0.3, mesh=mesh)
    initial = trainer.init(key, ENTITIES, RELATIONS, CONCEPTS)
    yield "initial weights", sharding.copy_to_host(initial.params.entities)[:ROWS]

    for name, options in SOFTMAXES.items():
        variant = dataclasses.replace(trainer, **options)
        state = variant.init(key, ENTITIES, RELATIONS, CONCEPTS)
        epoch = Trainer.epoch.lower(variant, key, state, augmented).compile()
        for _ in range(2):
            state, loss = epoch(key, state, augmented)
        tables = (state.params.entities, state.opt_state.entities)
        yield f"{name} loss", loss
        yield f"{name} entities", sharding.copy_to_host(state.params.entities)[:ROWS]
        yield f"{name} relations", state.params.relations
        yield f"{name} shards", [len(s.data) for table in tables for s in table.addressable_shards]
        yield f"{name} largest", get_max_array_size(epoch)
        yield f"{name} whole", count_whole_arrays(epoch)

    if mesh:
        yield "EM compilations", record_em_compilations(key, variant, triples, concepts)
    for name, e_step in E_STEPS.items():
        compiled = e_step.lower(SCORER, initial.params, sharded, concepts).compile()
        yield name, compiled(initial.params, sharded, concepts)
        yield f"{name} largest", get_max_array_size(compiled)
        yield f"{name} whole", count_whole_arrays(compiled)

    scores = EmbeddingScores(SCORER, initial.params)
    filter_index = index_triples(triples, ENTITIES, mesh=mesh)
    yield "index shard", len(filter_index.answers.addressable_data(0))
    edges = build_edges(triples)
    yield "answer counts", jax.jit(find_answers)(filter_index, edges, edges[:, ::2])
    yield "fetched rows", sharding.fetch_rows(initial.params.entities, triples[:, 0])
    yield "ranks", rank_triples(scores, filter_index, triples)
    best = jax.jit(select_top_answers, static_argnames="k")(
        scores, filter_index, None, triples[:4, :2], k=5
    )
    yield "top answers", best[1]
    rank = jax.jit(
        lambda scores, known, edges: compute_filtered_ranks(scores(edges[:, :2]), known, edges)
    )
    compiled = rank.lower(scores, filter_index, triples[:BATCH]).compile()
    yield "ranking largest", get_max_array_size(compiled)
    nested = re.findall(r'all-reduce\(.*op_name="[^"]*while', compiled.as_text())
    yield "ranking collectives in loops", len(nested)
    yield "ranking whole", count_whole_arrays(compiled)


def run_on_cpu_devices(count, directory):
    subprocess.run([sys.executable, __file__, directory / "results.npz", str(count)], check=True)
    with np.load(directory / "results.npz") as saved:
        return dict(saved)


@pytest.fixture(scope="module")
def single_device(tmp_path_factory):
    if jax.default_backend() == "cpu":
        return dict(compute_results(None))
    return run_on_cpu_devices(1, tmp_path_factory.mktemp("sharding"))


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    return run_on_cpu_devices(DEVICES, tmp_path_factory.mktemp("sharding"))


@pytest.mark.parametrize(
    "name", ["initial weights", *E_STEPS, "top answers", "answer counts", "fetched rows"]
)
def test_the_same_as_on_one_device(single_device, four_devices, name):
    np.testing.assert_array_equal(four_devices[name], single_device[name])


def test_ranks_are_those_of_one_device(single_device, four_devices):
    # A product of another shape may round differently, and so swap two nearly equal scores.
    np.testing.assert_allclose(four_devices["ranks"], single_device["ranks"], atol=1)
    assert np.sum(four_devices["ranks"] != single_device["ranks"]) <= 2


@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_training_is_that_of_one_device(single_device, four_devices, softmax):
    for name in ("loss", "entities", "relations"):
        np.testing.assert_allclose(
            four_devices[f"{softmax} {name}"], single_device[f"{softmax} {name}"], atol=2e-4
        )


@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_each_device_keeps_its_shard_of_the_table_and_of_the_optimisers_copy(four_devices, softmax):
    assert ROWS % DEVICES
    assert four_devices[f"{softmax} shards"].tolist() == [ROWS // DEVICES + 1] * 2 * DEVICES


@pytest.mark.parametrize("program", [*SOFTMAXES, *E_STEPS, "ranking"])
def test_no_program_gathers_the_table(single_device, four_devices, program):
    name = f"{program} largest"
    assert four_devices[name] < ENTITIES * SCORER.entity_size <= single_device[name]


def test_each_device_keeps_its_shard_of_the_triples_and_of_the_index(four_devices):
    assert four_devices["triple shards"].tolist() == [11, 5]  # Of 41 triples and 18 memberships.
    assert four_devices["index shard"] == 21


@pytest.mark.parametrize("program", [*SOFTMAXES, "reassign", "augment", "ranking"])
def test_no_program_gathers_the_triples_or_the_index(single_device, four_devices, program):
    assert four_devices[f"{program} whole"] == 0 < single_device[f"{program} whole"]


def test_ranking_has_no_loop_whose_all_reduces_could_interleave_with_others(four_devices):
    assert four_devices["ranking collectives in loops"] == 0


def test_em_compiles_neither_the_epoch_nor_the_e_step_again(four_devices):
    names = four_devices["EM compilations"].tolist()
    assert names.count("jit(assign_concepts)") <= 1
    assert "jit(epoch)" not in names
    assert names, "the listener received no event"


@pytest.mark.parametrize(("backend", "row_count"), [("cpu", ROWS), ("gpu", 3120)])
def test_one_device_needs_no_mesh_and_only_an_accelerator_pads(monkeypatch, backend, row_count):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    mesh = sharding.make_mesh(jax.devices()[:1])
    assert mesh is None
    assert sharding.pad_row_count(ROWS, mesh) == row_count


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(sys.argv[2]))
    np.savez(sys.argv[1], **dict(compute_results(sharding.make_mesh())))
