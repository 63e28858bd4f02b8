"""Results on standard output: aligned tables, TSV, CSV and JSON."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformae_jax.concepts.descriptions import Concept
    from conformae_jax.inference.links import Link
    from conformae_jax.model import Model

_METRIC_NAMES = ("mrr", "hits@1", "hits@3", "hits@10", "mean_rank", "num_triples")
# A label could otherwise move the cursor or recolour the terminal.
_CONTROL_CHARACTERS = dict.fromkeys([*range(32), *range(127, 160)], "\N{REPLACEMENT CHARACTER}")


def print_json(value: Any) -> None:
    """Prints `value` as JSON."""
    print(json.dumps(value, indent=2, ensure_ascii=False))


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Prints a table, with text left-aligned and numbers right-aligned, and an empty line."""
    from tabulate import tabulate

    fields = [[_format_field(value) for value in row] for row in (header, *rows)]
    alignments = ["left" if isinstance(x, str) else "right" for x in rows[0]] if rows else None
    print(tabulate(fields, tablefmt="plain", colalign=alignments, disable_numparse=True) + "\n")


def print_metrics(metrics: Mapping[str, Any], by: Sequence[str] = ()) -> None:
    """Prints the metrics of each split, then a table for each of `by`."""
    splits = {name: metrics[name] for name in ("valid", "test", "trained") if name in metrics}
    if "measured" in metrics and splits:
        print(f"Measured {metrics['measured']}:")
    rows = {}
    for name, summary in splits.items():
        rows[name] = summary
        if "seen" in summary:
            rows[f"{name}, both entities in train"] = summary["seen"]
    tables = {"": rows} if rows else {}
    for group in by:
        tables |= {f"{name} by {group}": x[f"by_{group}"] for name, x in splits.items()}
    for title, table in tables.items():
        lines = [[label, *(x[name] for name in _METRIC_NAMES)] for label, x in table.items()]
        print_table([title, *_METRIC_NAMES], lines)


def print_concepts(
    model: "Model",
    concepts: "Sequence[tuple[str, Concept]]",
    member_count: int,
    type_names: Mapping[tuple[str, int], str] | None = None,
) -> None:
    """Prints a line for each `(view, concept)`, indented under its parent if that came earlier.

    `type_names` has the known types that match concepts, by view and id.
    """
    names = model.graph.readable_names
    depths: dict[tuple[str, int | None], int] = {}
    rows = []
    for view, x in concepts:
        depth = depths[view, x.id] = depths.get((view, x.parent), -1) + 1
        type_field = [type_names.get((view, x.id), "")] if type_names else []
        members = ", ".join(names[i] for i in x.members[:member_count])
        rows.append([f"{view}:{x.id}", x.size, ". " * depth + x.name, *type_field, members])
    type_header = ["known type"] if type_names else []
    print_table(["concept", "size", "name", *type_header, "typical members"], rows)


def print_links(
    model: "Model",
    links: "Sequence[Link]",
    as_csv: bool,
    extra_columns: Mapping[str, Sequence] | None = None,
) -> None:
    """Prints `subject relation object score`, then any readable names and `extra_columns`."""
    columns: dict[str, Sequence] = {
        name: [getattr(link, name) for link in links] for name in ("subject", "relation", "object")
    }
    columns["score"] = [round(link.score, 6) for link in links]
    for side in ("subject", "object") if model.graph.names else ():
        ids = model.entity_vocabulary.ids(columns[side]).tolist()
        columns[f"{side}_name"] = [model.graph.readable_names[i] for i in ids]
    print_columns({**columns, **(extra_columns or {})}, as_csv)


def print_columns(columns: Mapping[str, Any], as_csv: bool = False) -> None:
    """Prints TSV with labels exactly as typed, or CSV for a spreadsheet."""
    from conformae_jax.io.writers import write_table

    write_table(sys.stdout, columns, spreadsheet=as_csv)


def _format_field(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) < 10 else f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else str(value).translate(_CONTROL_CHARACTERS)
