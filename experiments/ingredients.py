"""Not in the paper: what augmentation and each part of the prior add to our default."""

from conformae_jax.config.settings import PRIOR_PARTS
from conformae_jax.sweeps.sweep import Row
from experiments import tables
from experiments.study import Study, main

_NUM_INCREMENTAL_PARTS = 3
"""The parts before this one are added one at a time, and the rest together."""


def run_experiment(study: Study) -> str:
    """The default recipe, built up from its baseline. The partial priors have `--study_seeds`."""
    groups = []
    for model in study.iter_models():
        shared = {"preset": "default", "seeds": study.axes.seeds}
        groups += [
            study.make_group(arm, *model, **shared) for arm in ("baseline", "random", "conformae")
        ]
        for parts in (PRIOR_PARTS[:count] for count in range(1, _NUM_INCREMENTAL_PARTS + 1)):
            name = f"prior of {' + '.join(parts)}"
            prior = {"preset": "default", "concept_prior": True, "prior_parts": parts}
            prior["listwise"] = False
            groups.append(study.make_group("conformae", *model, name, **prior))
        groups.append(study.make_group("default", *model, seeds=study.axes.seeds))
    rows = [row for group in study.collect_rows(groups) for row in group.rows]
    blocks = [tables.format_protocol(groups), tables.format_comparison(study, groups)]
    if rows and "rare" in rows[0].get("bins", {}):
        blocks.append(f"## Rare relations: {rows[0]['bins']['rare'][1]:,} test triples")
        blocks.append(tables.format_comparison(study, groups, metric=_get_rare_mrr))
    return tables.format_page(study, "What each part adds", groups, *blocks)


def _get_rare_mrr(row: Row) -> float:
    return row["bins"]["rare"][0]


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
