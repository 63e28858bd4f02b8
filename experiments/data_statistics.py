"""Tables 1 and 26."""

from conformae_jax.data.statistics import graph_statistics
from experiments import measures, tables
from experiments.study import Study, main

_HEADER = ("Train", "Valid", "Test", "Entities", "Relations", "Relation density", "Entity density")
_PAPER = {
    "umls": (5216, 652, 661, 135, 46, 113, 77),
    "wn18rr": (86835, 3034, 3134, 40943, 11, 7891, 4),
    "fb15k-237": (272115, 17535, 20466, 27395, 237, 1148, 38),
}


def run_experiment(study: Study) -> str:
    """The graph's sizes and densities. It trains nothing."""
    graph = study.sweep.graph
    statistics = graph_statistics(graph)
    names = ("num_entities", "num_relations", "relation_density", "entity_density")
    lines = {"Ours": (*statistics["splits"].values(), *(statistics[name] for name in names))}
    if study.data in _PAPER:
        lines["Paper"] = _PAPER[study.data]
    table = tables.format_table(
        ["", *_HEADER], ([name, *(f"{x:,.0f}" for x in line)] for name, line in lines.items())
    )
    low, high = measures.get_frequency_thresholds(study.data, graph)
    return (
        f"# Data statistics (Tables 1 and 26): {study.data}\n\n{table}\n\n"
        "A density is the mean number of training triples that a relation, or an entity of train, "
        f"is in. A relation is rare with fewer than {low:,} and common with more than {high:,}.\n"
    )


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
