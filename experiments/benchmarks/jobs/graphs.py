"""The graphs, and the inputs that every side of a comparison shares. No JAX and no PyTorch."""

from pathlib import Path
from typing import Any

import numpy as np

from conformae_jax.data.graph import Graph
from conformae_jax.data.triples import sort_unique_triples
from conformae_jax.datasets.catalog import DATASETS
from conformae_jax.datasets.downloads import find_local_copy, get_data_directory
from conformae_jax.datasets.loading import load_graph
from conformae_jax.datasets.remotes import REMOTES
from conformae_jax.io.writers import write_table
from experiments.benchmarks.profiles import GENERATED
from experiments.benchmarks.worker import UnavailableError

_GROUP_SIZE = 30
_HUB_SHARE = 0.15


def prepare_graph(graph: str, directory: str) -> dict[str, Any]:
    """Returns the `source` to load: a generated TSV, or the name of a data set that is here."""
    if graph in GENERATED:
        path = Path(directory) / f"{graph}.tsv"
        write_triples(path, generate_triples(0, *GENERATED[graph]))
        return {"source": str(path)}
    if not all(find_local_copy(REMOTES[file]) for file in DATASETS[graph].files):
        raise UnavailableError(
            f"{graph} is not in {get_data_directory()}. "
            f"`conformae inspect --data={graph}` downloads it."
        )
    return {"source": graph}


def count_steps(source: str, batch_size: int) -> dict[str, Any]:
    """Returns the number of steps in an epoch."""
    return {"steps": -(-len(load_graph(source).train) // batch_size)}


def generate_triples(
    seed: int, num_entities: int, num_triples: int, num_relations: int = 20
) -> np.ndarray:
    """Returns distinct triples, int32 `[num_triples, 3]`, in which every entity takes part.

    Entities fall into hidden groups, and a relation links each group to the one a fixed offset
    away, which is learnable. The rest of the links go to hubs. Subjects, relations, hubs and
    the members of a group are all drawn from power laws.
    """
    rng = np.random.default_rng(seed)
    num_groups = num_entities // _GROUP_SIZE
    shifts = rng.integers(num_groups, size=num_relations)

    def sample_power_law(limit: int, size: int, power: int) -> np.ndarray:
        return (limit * rng.random(size) ** power).astype(np.int32)

    def sample_links(subjects: np.ndarray) -> np.ndarray:
        size = len(subjects)
        relations = sample_power_law(num_relations, size, 2)
        groups = (subjects + shifts[relations]) % num_groups
        members = groups + num_groups * sample_power_law(_GROUP_SIZE, size, 3)
        objects = np.where(
            rng.random(size) < _HUB_SHARE, sample_power_law(num_entities, size, 4), members
        )
        return np.stack([subjects, relations, objects], axis=1, dtype=np.int32)

    triples = sample_links(np.arange(num_entities))
    while len(triples) < num_triples:
        new_triples = sample_links(sample_power_law(num_entities, num_triples - len(triples), 2))
        triples = sort_unique_triples(np.concatenate([triples, new_triples]))
    # Popular entities must not sit side by side in the tables.
    triples[:, ::2] = rng.permutation(num_entities)[triples[:, ::2]]
    return rng.permutation(triples)


def write_triples(path: Path, triples: np.ndarray) -> None:
    """Writes ids as a TSV of labels."""
    columns = {}
    for name, ids in zip(("subject", "relation", "object"), triples.T, strict=True):
        prefix = "relation" if name == "relation" else "entity"
        columns[name] = np.array([f"{prefix}_{i}" for i in range(ids.max() + 1)], object)[ids]
    write_table(path, columns)


def select_triples(graph: Graph, count: int) -> np.ndarray:
    """Returns `count` facts, the held-out ones first."""
    return np.concatenate([graph.test, graph.valid, graph.train])[:count]


def make_integer_weights(graph: Graph, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns ComplEx weights whose scores float32 and TF32 hold exactly, in any order of sums.

    So every library must give the very same ranks, ties included.

    Returns:
      The entities `[n, 2 * rank]`, each `[real | imaginary]`; and the relations
      `[r, 2, 2 * rank]`, each with its conjugate as its reciprocal.
    """
    rng = np.random.default_rng(0)
    entities, relations = (
        rng.integers(-8, 9, (rows, 2 * rank), np.int8).astype(np.float32)
        for rows in (graph.num_entities, graph.num_relations)
    )
    return entities, np.stack(
        [relations, relations * np.repeat(np.array([1, -1], np.float32), rank)], axis=1
    )
