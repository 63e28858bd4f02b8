"""The defaults with which an earlier format's run was trained, so that the same call opens it."""

import dataclasses
from pathlib import Path

import numpy as np

from conformae_jax.artifacts.directory import read_initial_format
from conformae_jax.artifacts.storage import FORMAT_2_SETTINGS, FORMAT_4_SETTINGS
from conformae_jax.config.settings import Config
from conformae_jax.data.graph import Graph
from conformae_jax.data.options import DEFAULT_SPLIT, SplitOptions
from conformae_jax.data.splits import merge_splits, split_graph
from conformae_jax.data.triples import sort_unique_triples


def apply_earlier_defaults(run: Path, graph: Graph, config: Config) -> tuple[Graph, Config]:
    """Turns off the defaults that the format in which `run` was started did not have.

    Those are the associations before format 5, the second stage before format 3, and
    `keep_mirrors` and `train_on_all` in format 1.
    """
    version = read_initial_format(run)
    if version in (1, 2, 3, 4) and config.num_associations is None:
        config = config.replace(**FORMAT_4_SETTINGS)
    if version in (1, 2) and config.listwise is None:
        config = config.replace(**FORMAT_2_SETTINGS | {"num_associations": config.num_associations})
    if version != 1 or not graph.generated_splits:
        return graph, config
    if graph.has_grouped_mirrors:
        unsplit = dataclasses.replace(merge_splits(graph), train=sort_unique_triples(graph.facts))
        if np.array_equal(split_graph(unsplit, DEFAULT_SPLIT).train, graph.train):
            graph = split_graph(unsplit, SplitOptions(keep_mirrors=False))
    return graph, config.replace(train_on_all=bool(config.train_on_all))
