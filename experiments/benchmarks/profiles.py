"""The sizes of every measurement. Profiles differ in nothing else."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple


class Shape(NamedTuple):
    """The size of a generated graph."""

    num_entities: int
    num_triples: int
    num_relations: int = 20


GENERATED = {
    "generated-300": Shape(300, 3_000),
    "generated-300-relations": Shape(300, 3_000, num_relations=100),
    "generated-3k": Shape(3_000, 30_000),
    "generated-10k": Shape(10_000, 100_000),
    "generated-12k": Shape(12_000, 120_000),
    "generated-relations": Shape(1_000, 100_000, num_relations=5_000),
    "generated-100k": Shape(100_000, 1_000_000),
    "generated-sparse-400k": Shape(400_000, 500_000),
    "generated-1m": Shape(1_000_000, 10_000_000),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """Sizes. A batch is counted in queries, of which a triple gives two.

    Attributes:
      sections: What runs without `--only`.
      graphs: If any are named, the sections leave the others out.
      device: "cpu" or "cuda", for us and the peers alike.
      deadline: Seconds after which a whole profile measures nothing more.
      repeats: Timed calls after the first, of which the median counts.
      matmul_size: The side of the square matrices that find the peak.
      quality_graphs: For each graph, PyTorch's N3 weight and batch.
      kernel_graph: The graph of the step and of ranking.
      steps: Steps in one timed call.
      ranked_triples: How many we and PyTorch rank.
      pykeen_triples: How many of them PyKEEN ranks.
      concept_epochs: Epochs that are timed after the first, rounded up to whole E-step periods.
      feature_graphs: For each graph, the flags of its run, unless `--runs` has one.
      feature_rank: The rank at which the scorers' epochs are timed.
      scale_epochs: Zero is as many as the default recipe chooses.
      runs: A directory with finished runs, named as their graphs; the reference's in `reference`.
      reference: A checkout of another version, whose commands are timed beside these.
      shape_flags: The flags of the runs on the next two.
      growth_graphs: A graph, and one of ten times its size.
      relations_graph: A graph with more relations than entities, or nearly.
      host_graphs: For each graph, the flags of its runs on several processes.
    """

    sections: tuple[str, ...]
    graphs: tuple[str, ...] = ()
    device: str = "cpu"
    deadline: float = math.inf
    repeats: int = 3
    matmul_size: int = 3072

    quality_graphs: Mapping[str, tuple[float, int]]
    quality_rank: int = 100
    quality_epochs: int = 8

    kernel_graph: str = "wn18rr"
    step_rank: int = 500
    step_batches: tuple[int, ...] = (100, 500)
    steps: int = 5
    ranking_ranks: tuple[int, ...] = (100, 500)
    ranked_triples: int = 2048
    pykeen_triples: int = 256
    ranking_batch: int = 256
    pykeen_batch: int = 64

    concept_graphs: tuple[str, ...] = ("wn18rr", "fb15k-237")
    concept_rank: int = 100
    concept_epochs: int = 2

    num_clusters: int = 50
    kmeans_rows: int = 100_000
    spectral_rows: int = 6_000

    demo_flags: tuple[str, ...] = ()
    feature_graphs: Mapping[str, tuple[str, ...]]
    feature_rank: int = 50
    num_queries: int = 1000
    runs: str | None = None
    reference: str | None = None

    shape_flags: tuple[str, ...] = ("--rank=64", "--epochs=10")
    growth_graphs: tuple[str, str] = ("generated-10k", "generated-100k")
    relations_graph: str = "generated-relations"

    scale_graphs: tuple[str, str] = ("generated-100k", "generated-1m")
    scale_rank: int = 64
    scale_epochs: int = 1

    host_graphs: Mapping[str, tuple[str, ...]]

    paper_rank: int = 2000
    paper_epochs: int = 1

    @property
    def graph_names(self) -> list[str]:
        """Every graph that some section uses."""
        groups = (self.quality_graphs, self.concept_graphs, self.feature_graphs, self.scale_graphs)
        return sorted(
            {self.kernel_graph, self.relations_graph}.union(
                *groups, self.growth_graphs, self.host_graphs
            )
        )


_CPU = Profile(
    sections=(
        "quality",
        "step",
        "ranking",
        "concepts",
        "clustering",
        "startup",
        "commands",
        "calls",
        "shapes",
        "scale",
    ),
    quality_graphs={"wn18rr": (0.1, 500), "fb15k-237": (0.05, 1000), "generated-12k": (0.05, 500)},
    feature_graphs={"umls": (), "wn18rr": (), "generated-12k": ("--rank=64", "--epochs=2")},
    host_graphs={
        "generated-sparse-400k": (
            *("--method=baseline", "--rank=64", "--epochs=1", "--notrain_on_all"),
            *("--train_fraction=0.05", "--valid_fraction=0.0002", "--test_fraction=0.0002"),
        ),
        "generated-300": ("--epochs=10",),
    },
)

_GPU = dataclasses.replace(
    _CPU,
    sections=("paper", "step", "ranking", "quality"),
    device="cuda",
    deadline=475,
    matmul_size=8192,
    quality_graphs={"wn18rr": (0.1, 500)},
    steps=200,
    ranked_triples=16_384,
    pykeen_triples=2048,
    ranking_batch=2048,
    pykeen_batch=2048,
    concept_epochs=10,
    paper_epochs=100,
)

_SMOKE = Profile(
    sections=(*_CPU.sections, "paper"),
    repeats=1,
    matmul_size=512,
    quality_graphs={"generated-300": (0.05, 100)},
    quality_rank=16,
    quality_epochs=2,
    kernel_graph="generated-300",
    step_rank=16,
    step_batches=(100,),
    steps=2,
    ranking_ranks=(16,),
    ranked_triples=100,
    pykeen_triples=50,
    ranking_batch=64,
    concept_graphs=("generated-300",),
    concept_rank=16,
    num_clusters=5,
    kmeans_rows=1000,
    spectral_rows=300,
    demo_flags=("--method=baseline", "--rank=16", "--epochs=1"),
    feature_graphs={"generated-300": ("--rank=16", "--epochs=2")},
    feature_rank=8,
    num_queries=20,
    shape_flags=("--rank=16", "--epochs=2"),
    growth_graphs=("generated-300", "generated-3k"),
    relations_graph="generated-300-relations",
    scale_graphs=("generated-300", "generated-3k"),
    scale_rank=16,
    host_graphs={"generated-300": ("--noconcept_prior", "--rank=16", "--epochs=2")},
    paper_rank=16,
    paper_epochs=2,
)

PROFILES = {"smoke": _SMOKE, "cpu": _CPU, "gpu": _GPU}
