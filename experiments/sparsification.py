"""Figure 2, and Tables 4 and 25."""

from typing import Any

from conformae_jax.config.defaults import resolve_config
from experiments import figures, tables
from experiments.study import Study, main


def run_experiment(study: Study) -> str:
    """Each method on a share of the training triples, which a seed draws alike for them all."""
    graph = study.sweep.graph
    changes: dict[str, Any] = {}
    if epochs := study.axes.sparse_epochs:
        # Validation costs as much as on the whole graph, so it comes no more often in a run.
        full_config = resolve_config(study.config, graph)
        interval = round(epochs * (full_config.validate_every or 1) / (full_config.epochs or 1))
        changes = {"epochs": epochs, "validate_every": max(interval, 1)}
    groups = [
        group
        for model in study.iter_models()
        for fraction in study.axes.fractions
        for group in study.make_groups(
            *model, f"{100 * fraction:g}%", train_fraction=fraction, **changes
        )
    ]
    study.collect_rows(groups)
    mrrs = [(group, group.variant, figures.get_mrrs(group)) for group in groups]
    gains = [(group, group.variant, figures.compute_gains(groups, group)) for group in groups]
    return tables.format_page(
        study,
        "Sparsification (Figure 2, Tables 4 and 25)",
        groups,
        tables.format_protocol(groups),
        f"The {len(graph.valid):,} validation triples stay whole beside a share of the "
        f"{len(graph.train):,} of train, so a prior that is fitted on them has more to learn from "
        "than the other methods. The paper has only plots; its text reports a gain of over 80% on "
        "WN18RR at 5%.",
        tables.format_comparison(study, groups),
        figures.save_plot(study, "sparsification", mrrs, "Share of train", "Test MRR"),
        figures.save_plot(study, "sparsification_gain", gains, "Share of train", "Gain in MRR, %"),
        tables.format_training(groups),
    )


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
