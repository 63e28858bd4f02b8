"""`conformae evaluate`."""

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from conformae_jax.cli.common import FormatOptions, RunOptions
from conformae_jax.cli.printing import print_columns, print_json, print_metrics, print_table
from conformae_jax.data.options import Dialect, define_option
from conformae_jax.errors import InputError

if TYPE_CHECKING:
    from conformae_jax.inference.measurement import RankedTriples
    from conformae_jax.model import Model

_RANKING_METRICS = ("mrr", "hits@1", "hits@3", "hits@10", "mean_rank")


@dataclasses.dataclass(frozen=True)
class Options:
    """The triples to rank, and the breakdowns to print."""

    triples: str | None = define_option(None, "A file to test on, instead of the run's own splits.")
    by: tuple[str, ...] = define_option(
        (), "Break the metrics down.", choices=("relation", "frequency", "degree", "side")
    )
    ranks: bool = define_option(False, "Print each triple's two ranks as TSV instead.")
    candidates: str | None = define_option(None, "Rank among this file's entities, one per line.")
    within_range: bool = define_option(
        False, "Rank among the entities that are on that side of the relation in training."
    )
    negatives: str | None = define_option(
        None, "A file of false triples: adds AUROC, average precision and accuracy."
    )

    def __post_init__(self) -> None:
        if self.ranks and self.negatives is not None:
            raise InputError("--ranks prints no metrics, so it excludes --negatives.")


def run_command(
    run: RunOptions, options: Options, display: FormatOptions, dialect: Dialect
) -> None:
    """Prints exact filtered metrics."""
    from conformae_jax.evaluation.metrics import check_breakdowns
    from conformae_jax.inference import measurement
    from conformae_jax.io.encoding import collect_existing_labels, read_negatives

    check_breakdowns(options.by)
    model = run.load_model()
    triples = None if options.triples is None else model.encode(options.triples, dialect)
    candidates, negatives = None, None
    if options.candidates is not None:
        from conformae_jax.io.tables import read_labels

        candidates = read_labels(options.candidates, dialect, collect_existing_labels(model.graph))
    if options.negatives is not None:
        # The other options of `dialect` describe --triples, if there are any.
        own_dialect = dialect if triples is None else Dialect(encoding=dialect.encoding)
        negatives = read_negatives(model.graph, options.negatives, own_dialect)
    restrictions: dict[str, Any] = {"candidates": candidates, "within_range": options.within_range}
    if options.ranks:
        groups = measurement.rank_groups(model, triples, **restrictions)
        _require_results(groups, run)
        if any(group.predates_training for group in groups.values()):
            print(f"Measured {measurement.MEASURED_BEFORE}.", file=sys.stderr)
        print_columns(_build_rank_columns(model, groups))
        return
    metrics = measurement.evaluate_model(
        model, triples, options.by, negatives=negatives, **restrictions
    )
    _require_results(metrics, run)
    if display.json:
        print_json(metrics)
        return
    print_metrics(metrics, options.by)
    for split in ("valid", "test"):
        if split in metrics:
            _print_comparison(split, metrics[split], _RANKING_METRICS)
    if summary := metrics.get("classification"):
        title = f"{summary['num_positives']:,} true, {summary['num_negatives']:,} false"
        _print_comparison(title, summary, list(summary["intervals"]))


def _require_results(results: Mapping[str, Any], run: RunOptions) -> None:
    if not results:
        raise InputError(
            f"{run.run} was trained on all its triples, so give --triples. Its metrics.json has "
            "any values that were measured before that."
        )


def _print_comparison(title: str, summary: Mapping[str, Any], names: Sequence[str]) -> None:
    """Prints each metric of the model and of the degree baseline, with its interval."""

    def format_fields(method: Mapping[str, Any], name: str) -> list[str]:
        if name not in method:
            return ["", ""]
        template = "{:,.1f}" if name == "mean_rank" else "{:.4f}"
        bounds = map(template.format, method["intervals"][name])
        return [template.format(method[name]), " to ".join(bounds)]

    rows = [
        [name, *format_fields(summary, name), *format_fields(summary["degree_baseline"], name)]
        for name in names
    ]
    print_table([title, "model", "95% interval", "degree only", "95% interval"], rows)


def _build_rank_columns(model: "Model", groups: "dict[str, RankedTriples]") -> dict[str, Any]:
    entities, relations = model.entities, model.relations
    rows = [
        (
            entities[s],
            relations[r],
            entities[o],
            *(None if math.isnan(x) else x for x in ranks),
            name,
        )
        for name, group in groups.items()
        for (s, r, o), ranks in zip(group.triples.tolist(), group.ranks.tolist(), strict=True)
    ]
    names = ("subject", "relation", "object", "object_rank", "subject_rank", "split")
    return dict(zip(names, zip(*rows, strict=True), strict=True))
