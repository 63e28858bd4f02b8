"""The entry point for every graph. The readers are imported lazily, as pyarrow loads slowly."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from conformae_jax.data import options
from conformae_jax.data.graph import Graph
from conformae_jax.data.options import DEFAULT_DIALECT, DEFAULT_SPLIT, Dialect, SplitOptions
from conformae_jax.data.splits import split_graph
from conformae_jax.data.triples import drop_duplicates
from conformae_jax.datasets.demo import generate_demo_graph
from conformae_jax.errors import InputError, suggest_near_matches

logger = logging.getLogger(__name__)

DATASET_NAMES = ("demo", "umls", "wn18rr", "fb15k-237", "kinship", "nations", "codex-s")


def load_graph(
    source: options.TripleSource | Graph,
    *,
    names: options.TableSource | None = None,
    types: options.TableSource | None = None,
    text: options.TableSource | None = None,
    text_encoder: str | None = None,
    features: options.TableSource | None = None,
    negatives: options.TripleSource | None = None,
    dialect: Dialect = DEFAULT_DIALECT,
    split: SplitOptions = DEFAULT_SPLIT,
) -> Graph:
    """Loads a graph, and holds out the splits that it lacks.

    Ids follow the sorted labels, so the same triples give the same graph however they were saved.

    Example:
      >>> load_graph("demo").num_entities
      410

    Args:
      source: One of `DATASET_NAMES`, in any letter case; a directory of split files;
        one file; a data frame, pyarrow table, array or list of triples; or a `Graph`, which is
        split only if `split` is given.
      names: Readable names: a file or table of (entity, name), or a mapping.
      types: Known types, for scoring concepts: a file or table of (entity, type), or a mapping.
      text: Descriptions: a file or table of (entity, text), or a mapping.
      text_encoder: A Hugging Face repository or a directory with an ONNX encoder of `text`; by
        default all-MiniLM-L6-v2. With "none", only the names that texts mention are used.
      features: A file or table of `entity` and numeric columns.
      negatives: Triples that are known to be false.
      dialect: Overrides for the detected format, such as whether the first row is a header.
      split: How to hold out validation and test triples.

    Raises:
      InputError: If a file is invalid or ambiguous, or nothing can be held out.
    """
    if not isinstance(split, SplitOptions):
        raise InputError(f"`split={split!r}` must be a SplitOptions instance.")
    if not isinstance(dialect, Dialect):
        raise InputError(f"`dialect={dialect!r}` must be a Dialect instance.")
    dataset = _resolve_dataset_name(source)
    if isinstance(source, Graph):
        graph = source if split == DEFAULT_SPLIT else split_graph(source, split)
    elif dataset == "demo":
        graph = generate_demo_graph(split=split)
    elif dataset:
        from conformae_jax.datasets.catalog import load_dataset

        graph = split_graph(load_dataset(dataset), split)
    else:
        from conformae_jax.io.indexing import read_graph

        graph = split_graph(read_graph(source, dialect), split)

    if names is not None:
        from conformae_jax.io.annotations import read_names

        entity_names = read_names(names, graph.entities, dialect, defaults=graph.names)
        graph = dataclasses.replace(graph, names=entity_names)
    if types is not None:
        from conformae_jax.io.annotations import read_types

        graph = dataclasses.replace(graph, types=read_types(types, graph.entities, dialect))
    if negatives is not None:
        from conformae_jax.io.encoding import read_negatives

        rows = np.concatenate([graph.negatives, read_negatives(graph, negatives, dialect)])
        graph = dataclasses.replace(graph, negatives=drop_duplicates(rows))
    if any(x is not None for x in (text, text_encoder, features)):
        from conformae_jax.datasets.attributes import attach_attributes

        graph = attach_attributes(graph, text, text_encoder, features, dialect)
    return graph


def _resolve_dataset_name(source: options.TripleSource | Graph) -> str | None:
    """Returns the data set that `source` names, unless a graph exists at that path."""
    if not isinstance(source, str):
        return None
    path, name = Path(source), source.lower()
    if name not in DATASET_NAMES:
        if source != path.name or path.suffix or path.exists():
            return None
        raise InputError(
            f"{source!r} is not a file, a directory or one of the data sets "
            f"({', '.join(DATASET_NAMES)}).{suggest_near_matches(source, DATASET_NAMES)}"
        )
    if path.exists():
        from conformae_jax.io.directories import find_named_splits

        if path.is_file() or find_named_splits(path):
            logger.warning("Reading %s, not the data set of that name.", path.resolve())
            return None
    return name
