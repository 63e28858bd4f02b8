"""Table 15."""

from experiments import figures, tables
from experiments.study import Study, main


def run_experiment(study: Study) -> str:
    """ConFormA on clusters of a baseline's embeddings, with reciprocal relations."""
    groups, varied = [], []
    for model in study.iter_models():
        groups += study.make_groups(*model, reciprocal=True)
        for count in study.axes.concept_counts:
            group = study.make_group(
                "conforma",
                *model,
                f"{count} from embeddings",
                first_concepts="embeddings",
                num_concepts=count,
                reciprocal=True,
            )
            groups.append(group)
            varied.append((group, count))
    study.collect_rows(groups)
    points = [(group, count, figures.compute_gains(groups, group)) for group, count in varied]
    return tables.format_page(
        study,
        "Concepts from clustered embeddings (Table 15)",
        groups,
        tables.format_protocol(groups),
        "The paper has only plots; its text reports mostly a loss or no significant gain.",
        tables.format_comparison(study, groups),
        figures.save_plot(study, "embedding_concepts", points, "Concepts", "Gain in MRR, %"),
    )


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
