"""Table 5."""

from experiments import tables
from experiments.study import Study, main


def run_experiment(study: Study) -> str:
    """Each method with and without a second vector for each relation's inverse."""
    groups = [
        group
        for model in study.iter_models()
        for variant, has_inverse in {"standard": False, "reciprocal": True}.items()
        for group in study.make_groups(*model, variant, reciprocal=has_inverse)
        if has_inverse or group.arm != "default"  # The default is always reciprocal.
    ]
    study.collect_rows(groups)
    blocks = (tables.format_protocol(groups), tables.format_comparison(study, groups, "reciprocal"))
    return tables.format_page(study, "Reciprocal relations (Table 5)", groups, *blocks)


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))
