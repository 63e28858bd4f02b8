"""Figures 4 and 5, and the choices of appendices G.2 and G.3."""

from typing import Any

from experiments import figures, tables
from experiments.study import Study, main


def run_experiment(study: Study) -> str:
    """One setting at a time: concepts, epochs per E-step, start, path length and clusterer."""
    axes = study.axes
    factors: dict[str, tuple[str, tuple[Any, ...], tuple[str, ...]]] = {
        "num_concepts": ("Concepts", axes.concept_counts, ("random", "conforma", "conformae")),
        "epochs_per_e_step": ("Epochs per E-step", axes.e_step_periods, ("conformae",)),
        "first_concepts": ("First concepts", ("random", "paths"), ("conformae",)),
        "path_length": ("Longest path", axes.path_lengths, ("conforma",)),
        "clusterer": ("Clusterer", ("spectral", "kmeans"), ("conforma",)),
    }
    controls = [group for model in study.iter_models() for group in study.make_groups(*model)]
    varied = {
        name: [
            study.make_group(arm, *model, str(value), **{name: value})
            for model in study.iter_models()
            for value in values
            for arm in arms
            if arm in axes.arms
        ]
        for name, (_, values, arms) in factors.items()
    }
    groups = study.collect_rows([*controls, *(x for variants in varied.values() for x in variants)])
    blocks = [tables.format_protocol(groups), "## Nothing varied"]
    blocks.append(tables.format_comparison(study, controls))
    for name, variants in varied.items():
        title = factors[name][0]
        points = [(x, x.variant, figures.compute_gains(controls, x)) for x in variants]
        blocks += [
            f"## {title}",
            tables.format_comparison(study, variants, controls=controls),
            figures.save_plot(study, f"ablations_{name}", points, title, "Gain in MRR, %"),
        ]
    return tables.format_page(study, "Ablations (Figures 4 and 5, appendix G)", groups, *blocks)


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
