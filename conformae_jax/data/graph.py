"""The knowledge graph: labels, and splits of integer triples."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from conformae_jax.data.labels import format_label_sample


def make_empty_triples() -> np.ndarray:
    """Returns an empty split."""
    return np.zeros((0, 3), np.int32)


@dataclasses.dataclass(frozen=True)
class Interpretation:
    """How one file of triples was read.

    Attributes:
      file: Its path, or the kind of table in memory.
      split: The split that it holds, or None if it is the only file.
      format: Such as "CSV" or "Turtle".
      delimiter: The delimiter of a text, or None.
      has_header: Whether the columns have names.
      columns: The name or position of the column of each role, such as "subject".
      ignored_columns: The other columns.
      sample_triples: The first three facts.
    """

    file: str
    split: str | None
    format: str
    delimiter: str | None
    has_header: bool
    columns: Mapping[str, str]
    ignored_columns: tuple[str, ...]
    sample_triples: tuple[tuple[str, str, str], ...]

    def format_details(self) -> dict[str, str]:
        """Returns the format, the columns and the sample as text of bounded length."""
        delimiter = f", delimiter {self.delimiter!r}" if self.delimiter else ""
        sample = (tuple(label[:60] for label in triple) for triple in self.sample_triples)
        return {
            "format": self.format + delimiter,
            "columns": ", ".join(f"{role} = {name!r}" for role, name in self.columns.items()),
            "ignored columns": format_label_sample(self.ignored_columns, 10) or "none",
            "sample": ", ".join(map(repr, sample)),
        }

    def format_summary(self, others: Sequence["Interpretation"] = ()) -> str:
        """Returns one line that names all the files, with the details of this one."""
        files = format_label_sample([x.file for x in (self, *others)])
        return "; ".join([files, *(f"{key}: {x}" for key, x in self.format_details().items())])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A knowledge graph. A triple is a row `(subject, relation, object)` of ids.

    Attributes:
      entities: The label of each entity id, as typed.
      relations: The label of each relation id, as typed.
      train: int32 `[num_train, 3]`, the only triples learned before the metrics are measured.
      valid: int32 `[num_valid, 3]`; may be empty.
      test: int32 `[num_test, 3]`; may be empty.
      withheld: int32 `[num_withheld, 3]`, triples that `sparsify` removed from `train`. They are
        still true, so rankings filter them.
      names: A readable name for each entity id, not necessarily unique; or None.
      types: For each known type, the int32 ids of its members; or None. Types may overlap and
        need not cover the entities. They only score concepts and are never an input.
      notes: Counts recorded by the reader, such as that of merged duplicates.
      generated_splits: Which of "valid" and "test" `split_graph` held out. The others were given.
      has_grouped_mirrors: Whether `split_graph` kept each triple in one split with its mirrors.
      negatives: int32 `[num_negatives, 3]`, triples that are known to be false; may be empty.
      texts: A description of each entity id, empty where there is none; or None.
      text_vectors: float16 `[num_entities, size]`, the encoded `texts`, of unit norm or zero.
      text_encoder: The name of the encoder of `text_vectors`, if there are any.
      features: For each numeric attribute, float32 `[num_entities]` with NaN where it is missing.
      interpretations: How each of the user's files was read. A run does not save them.
    """

    entities: tuple[str, ...]
    relations: tuple[str, ...]
    train: np.ndarray
    valid: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    test: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    withheld: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    names: tuple[str, ...] | None = None
    types: Mapping[str, np.ndarray] | None = None
    notes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    generated_splits: tuple[str, ...] = ()
    has_grouped_mirrors: bool = False
    negatives: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    texts: tuple[str, ...] | None = None
    text_vectors: np.ndarray | None = None
    text_encoder: str | None = None
    features: Mapping[str, np.ndarray] | None = None
    interpretations: tuple[Interpretation, ...] = ()

    @property
    def num_entities(self) -> int:
        """The number of entities over all splits."""
        return len(self.entities)

    @property
    def num_relations(self) -> int:
        """The number of relations over all splits."""
        return len(self.relations)

    @property
    def facts(self) -> np.ndarray:
        """Every triple known to be true, int32 `[n, 3]`. Not deduplicated across splits."""
        return np.concatenate([self.train, self.valid, self.test, self.withheld])

    @property
    def degrees(self) -> np.ndarray:
        """The number of times each entity occurs in `train`, `[num_entities]`."""
        return np.bincount(self.train[:, ::2].ravel(), minlength=self.num_entities)

    @property
    def readable_names(self) -> tuple[str, ...]:
        """The names where there are any, and otherwise the labels."""
        return self.names or self.entities

    def __repr__(self) -> str:
        return (
            f"Graph({self.num_entities:,} entities, {self.num_relations:,} relations, "
            f"{len(self.train):,} train, {len(self.valid):,} valid, {len(self.test):,} test)"
        )
