"""Tables 17 to 22."""

import numpy as np

from experiments import measures, tables
from experiments.study import Study, main

_NUM_TRIPLES = 10
_HEADER = ("Subject", "Relation", "Object", "Baseline's rank", "Rank")


def run_experiment(study: Study) -> str:
    """The test triples whose object gains most over the baseline, for the first model and seed."""
    graph = study.sweep.graph
    arms = dict.fromkeys(["baseline", *study.axes.arms])
    model = next(study.iter_models())
    groups = study.collect_rows([study.make_group(arm, *model, seeds=1) for arm in arms])
    ranks = {
        group.arm: measures.unpack_ranks(row[measures.OBJECT_RANKS])
        for group in groups
        for row in group.rows
        if measures.OBJECT_RANKS in row
    }
    blocks = [
        f"The filtered rank of the object, of {len(graph.test):,} test triples, by the gain in its "
        "reciprocal. These are the extremes of one seed: the random concepts show how large they "
        "are by chance."
    ]
    for group in groups[1:]:
        if not ranks.keys() >= {"baseline", group.arm}:
            continue
        before, after = ranks["baseline"], ranks[group.arm]
        gains, lines = 1 / after - 1 / before, []
        for i in np.argsort(-gains, kind="stable")[: min(_NUM_TRIPLES, np.sum(gains > 0))]:
            subject, relation, object_ = graph.test[i]
            names = graph.readable_names
            triple = [names[subject], graph.relations[relation], names[object_]]
            lines.append([*triple, _format_rank(before[i]), _format_rank(after[i])])
        blocks += [
            f"## {tables.format_method(group)}, {tables.format_model(group)}",
            f"{np.sum(gains > 0):,} triples gain and {np.sum(gains < 0):,} lose.",
            tables.format_table(_HEADER, lines),
        ]
    title = "The triples that gain most (Tables 17 to 22)"
    return tables.format_page(study, title, groups, *blocks)


def _format_rank(rank: float) -> str:
    return f"{rank:g}" + " or worse" * bool(rank == measures.MAX_RANK)


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
