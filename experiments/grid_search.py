"""Appendix G.1."""

import itertools

import numpy as np

from experiments import tables
from experiments.study import RunGroup, Study, main


def run_experiment(study: Study) -> str:
    """The baseline's batch size, learning rate and regularisation, by validation MRR alone."""
    axes = study.axes
    groups = [
        study.make_group(
            "baseline",
            *model,
            seeds=axes.grid_seeds,
            learning_rate=rate,
            batch_size=size,
            regularization=weight,
        )
        for model in study.iter_models()
        for rate, size, weight in itertools.product(
            axes.learning_rates, axes.batch_sizes, axes.regularizations
        )
    ]
    study.collect_rows(groups)
    blocks = [f"MRR on {len(study.sweep.graph.valid):,} validation triples, the best point first."]
    for name, model_groups in itertools.groupby(groups, tables.format_model):
        lines = []
        for group in sorted(model_groups, key=lambda group: -np.mean(_get_valid_mrrs(group) or 0)):
            config = group.runs[0].config
            point = [config.learning_rate, config.batch_size, config.regularization]
            best_epoch = tables.format_mean([row["best_epoch"] for row in group.rows], ".0f")
            metrics = [tables.format_interval(_get_valid_mrrs(group)), best_epoch]
            lines.append([*tables.format_group(group)[1:], *point, *metrics])
        header = ["Learning rate", "Batch size", "Regularisation", "Validation MRR", "Best epoch"]
        blocks += [f"## {name}", tables.format_table([*tables.GROUP_HEADER[1:], *header], lines)]
    return tables.format_page(study, "Grid search (appendix G.1)", groups, *blocks)


def _get_valid_mrrs(group: RunGroup) -> list[float]:
    return [row["valid_mrr"] for row in group.rows if "valid_mrr" in row]


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
