"""Graphs whose shape could make a command slow: a hub, many entities, or many relations."""

from collections.abc import Iterator

from experiments.benchmarks.harness import Runner
from experiments.benchmarks.tables import Table


def measure_shapes(runner: Runner) -> Iterator[Table]:
    """Times ranking with and without a hub, and `discover` beside its exact search."""
    profile = runner.profile

    cases = {**dict.fromkeys(profile.growth_graphs, "relation_1"), profile.relations_graph: None}
    hub_rows, discovery_rows = [], []
    for graph, relation in cases.items():
        if not (trained := runner.prepare_run(graph, profile.shape_flags)):
            continue
        if graph in profile.growth_graphs:
            result = runner.run_job(
                "shapes.time_hub", run=trained["run"], count=profile.ranked_triples
            )
            before, after = result["before"], result["after"]
            hub_rows.append(
                {"graph": graph, "s": before, "with a hub s": after, "ratio": after / before}
            )
        result = runner.run_job("shapes.time_discovery", run=trained["run"], relation=relation)
        discovery_rows.append(
            {
                "graph": graph,
                "relation": relation or "all",
                "first call s": result["first"],
                "again s": result["again"],
                "exact s": result["exact"],
                "% of the exact links": 100 * result["recall"],
            }
        )
    flags = " ".join(profile.shape_flags)
    caption = f"Ranking {profile.ranked_triples:,} triples of a run with `{flags}`, once compiled."
    yield Table("A hub", caption, hub_rows)
    yield Table("Discovering 100 links", "In Python. Only the first call compiles.", discovery_rows)
