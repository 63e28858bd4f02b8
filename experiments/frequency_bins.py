"""Figure 3, with the bins of Table 26."""

import functools

from conformae_jax.data.statistics import FREQUENCY_BINS
from conformae_jax.errors import InputError
from conformae_jax.sweeps.sweep import Row
from experiments import figures, measures, tables
from experiments.study import Study, main

_PAPER_GAINS = {"umls": 15, "wn18rr": 8, "fb15k-237": 2}


def run_experiment(study: Study) -> str:
    """The link-prediction runs, on rare, medium and common relations."""
    if study.config.train_fraction < 1:
        raise InputError("The bins are of the whole graph. Omit --train_fraction.")
    groups = study.collect_rows(study.make_link_prediction_groups())
    low, high = measures.get_frequency_thresholds(study.data, study.sweep.graph)
    note = f"A relation is rare under {low:,} training triples, and common over {high:,}."
    if study.data in _PAPER_GAINS:
        note += f" The paper reports gains of up to {_PAPER_GAINS[study.data]}% on rare relations."
    bins: Row = next((row["bins"] for group in groups for row in group.rows), {})
    blocks, points = [], []
    for name in (name for name in FREQUENCY_BINS if name in bins):
        metric = functools.partial(_get_bin_mrr, name)
        blocks.append(f"## {name.capitalize()} relations: {bins[name][1]:,} test triples")
        blocks.append(tables.format_comparison(study, groups, metric=metric))
        points += [(x, name, figures.compute_gains(groups, x, metric)) for x in groups]
    return tables.format_page(
        study,
        "Rare, medium and common relations (Figure 3)",
        groups,
        f"{note} {tables.format_protocol(groups)}",
        figures.save_plot(study, "frequency_bins", points, "Relations", "Gain in MRR, %"),
        *blocks,
    )


def _get_bin_mrr(name: str, row: Row) -> float:
    return row["bins"][name][0]


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
