"""Not in the paper: the taxonomy against known types, beside a control. It trains nothing."""

from conformae_jax.cli.common import GraphSource
from conformae_jax.concepts.communities import find_communities
from conformae_jax.concepts.signatures import build_direction_matrix
from conformae_jax.concepts.taxonomy.formation import find_taxonomy
from conformae_jax.data.options import Dialect, SplitOptions
from conformae_jax.errors import InputError
from conformae_jax.evaluation.cluster_metrics import score_concepts
from experiments import tables
from experiments.options import Seeds
from experiments.study import run_program


def run_command(source: GraphSource, seeds: Seeds, dialect: Dialect, split: SplitOptions) -> None:
    """Scores the 100 largest concepts, and the 100 largest domains and ranges of relations."""
    graph = source.load_graph(dialect, split)
    if not graph.types:
        raise InputError("The graph has no known types. Give --types.")
    rows = []
    for seed in range(seeds.seeds):
        families = find_communities(seed, graph.train, graph.num_entities, families=True)
        taxonomy = find_taxonomy(seed, graph, families)
        rows.append(
            {"concepts": len(taxonomy), **score_concepts(taxonomy.memberships, graph.types)}
        )
    control = build_direction_matrix(graph.train, graph.num_entities).sign().T.tocsr()
    results = {"Taxonomy": rows, "Domains and ranges": [score_concepts(control, graph.types)]}
    print(tables.format_ranges("", results))


if __name__ == "__main__":
    raise SystemExit(run_program("taxonomy", run_command, __doc__, None))
