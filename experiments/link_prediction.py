"""Tables 3, 16, 23 and 24, and the run times of section 6."""

from experiments import figures, tables
from experiments.study import RunGroup, Study, main

_HITS = (1, 3, 5, 10, 50)


def run_experiment(study: Study) -> str:
    """Each method's test metrics over scorers, ranks and seeds, with its run times."""
    groups = study.collect_rows(study.make_link_prediction_groups())
    points = [(group, group.rank, figures.get_mrrs(group)) for group in groups]
    hits = [[*tables.format_group(x), *(_format_hits(study, x, k) for k in _HITS)] for x in groups]
    return tables.format_page(
        study,
        "Link prediction (Tables 3, 16, 23 and 24)",
        groups,
        tables.format_protocol(groups),
        tables.format_comparison(study, groups, "links"),
        figures.save_plot(study, "link_prediction", points, "Rank", "Test MRR", by_rank=False),
        "## Hits\n\nThe paper's figures are in parentheses.",
        tables.format_table([*tables.GROUP_HEADER, *(f"Hits@{k}" for k in _HITS)], hits),
        tables.format_training(groups),
    )


def _format_hits(study: Study, group: RunGroup, k: int) -> str:
    text = tables.format_mean([row["test"][f"hits@{k}"] for row in group.rows])
    return tables.append_paper_value(text, study, "links", group, f"hits@{k}")


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
