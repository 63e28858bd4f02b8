"""`conformae score`."""

import collections
import dataclasses
import logging
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from conformae_jax.cli.commands.predict import (
    TableOptions,
    build_explanation_columns,
    format_probabilities,
)
from conformae_jax.cli.common import RunOptions
from conformae_jax.data.options import Dialect, define_option

if TYPE_CHECKING:
    from conformae_jax.inference.checking import CheckedRows
    from conformae_jax.model import Model

logger = logging.getLogger(__name__)

# The rows of a batch share their queries' passes, so it is as large as memory allows.
_BATCH_ROW_COUNT, _EXPLAINED_BATCH_ROW_COUNT = 2**20, 2**14


@dataclasses.dataclass(frozen=True)
class Options:
    """The triples to check."""

    triples: str = define_option("", "A file of the triples to score.", required=True)
    explain: bool = define_option(False, "Add the score's parts and its supporting facts.")


def run_command(run: RunOptions, options: Options, table: TableOptions, dialect: Dialect) -> None:
    """Prints each row's score and probability as TSV, in the input's order."""
    from conformae_jax.inference.checking import check_rows
    from conformae_jax.io.encoding import collect_existing_labels
    from conformae_jax.io.tables import iterate_triple_batches
    from conformae_jax.io.writers import write_table

    model = run.load_model()
    batches = iterate_triple_batches(
        options.triples,
        dialect,
        collect_existing_labels(model.graph),
        batch_size=_EXPLAINED_BATCH_ROW_COUNT if options.explain else _BATCH_ROW_COUNT,
    )
    fault_counts: collections.Counter[str] = collections.Counter()
    for index, rows in enumerate(batches):
        checked = check_rows(model, rows, progress=True)
        columns = _build_columns(model, rows, checked)
        if options.explain:
            columns |= _explain_rows(model, rows, columns["score"])
        write_table(sys.stdout, columns, header=index == 0, spreadsheet=table.csv)
        fault_counts.update(checked.statuses[~checked.is_scored].tolist())
    if fault_counts:
        causes = "; ".join(f"{count:,} {status}" for status, count in fault_counts.most_common())
        logger.warning("Rows with no score, which the status column marks: %s.", causes)


def _build_columns(
    model: "Model", rows: Sequence[tuple[str, str, str]], checked: "CheckedRows"
) -> dict[str, Any]:
    columns: dict[str, Any] = {
        name: [row[i] for row in rows] for i, name in enumerate(("subject", "relation", "object"))
    }
    columns["score"] = [None if math.isnan(x) else x for x in checked.scores.round(6).tolist()]
    if names := model.graph.names:
        for side, ids in zip(("subject", "object"), checked.triples.T[::2].tolist(), strict=True):
            columns[f"{side}_name"] = [names[i] if i >= 0 else None for i in ids]
    columns["probability"] = format_probabilities(checked.probabilities.tolist())
    return columns | {"status": checked.statuses}


def _explain_rows(
    model: "Model", rows: Sequence[tuple[str, str, str]], scores: Sequence[float | None]
) -> dict[str, list]:
    """Returns the same columns for every batch, with empty fields for the rows with no score."""
    from conformae_jax.data.edges import build_edges
    from conformae_jax.inference.filters import list_mirror_edges
    from conformae_jax.inference.links import label_edges

    # An explanation lists a lift only if some link has it, so one of each kind is added.
    samples = label_edges(model.graph, build_edges(model.trained_triples[:1])[:1])
    if model.mirrors is not None:
        samples += label_edges(model.graph, list_mirror_edges(model.mirrors)[:1])
    scored = [row for row, score in zip(rows, scores, strict=True) if score is not None]
    columns = build_explanation_columns(model, [*scored, *samples])
    return {
        name: [None if score is None else next(values) for score in scores]
        for name, values in zip(columns, map(iter, columns.values()), strict=True)
    }
