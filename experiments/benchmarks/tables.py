"""Results as Markdown and as JSON. A metric that was not measured is NaN, and so are its ratios."""

import dataclasses
import math
from typing import Any

from tabulate import tabulate


@dataclasses.dataclass
class Table:
    """A title, a sentence or two on how to read it, and rows that all have the same columns."""

    title: str
    caption: str
    rows: list[dict[str, Any]]

    def format_markdown(self) -> str:
        """Returns the table under its heading."""
        lines = [f"## {self.title}", "", self.caption, ""]
        if self.rows:
            fields = [[_format_field(value) for value in row.values()] for row in self.rows]
            lines.append(tabulate(fields, list(self.rows[0]), "github", disable_numparse=True))
        return "\n".join(lines) + "\n"


def serialize_results(value: Any) -> Any:
    """Returns `value` with None for each NaN, which JSON lacks."""
    if isinstance(value, Table):
        return serialize_results(dataclasses.asdict(value))
    if isinstance(value, dict):
        return {name: serialize_results(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize_results(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _format_field(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("|", "\\|")
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:.3g}"
