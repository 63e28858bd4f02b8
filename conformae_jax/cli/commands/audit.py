"""`conformae audit`."""

import dataclasses

from conformae_jax.cli.commands.predict import TableOptions, format_fact
from conformae_jax.cli.common import RunOptions
from conformae_jax.cli.printing import print_links
from conformae_jax.data.options import define_option


@dataclasses.dataclass(frozen=True)
class Options:
    """The scope and size of the audit."""

    relation: str | None = define_option(None, "The relation to list facts of; by default all.")
    top_k: int = define_option(100, "The number of facts.")


def run_command(run: RunOptions, options: Options, table: TableOptions) -> None:
    """Prints the trained facts that are most likely to be wrong as TSV, the most suspect first."""
    from conformae_jax.inference.links import Link

    model = run.load_model()
    suspects = model.audit(options.relation, top_k=options.top_k)
    corrections = [x.correction for x in suspects]
    columns: dict[str, list] = {
        "reason": ["; ".join(x.reasons) for x in suspects],
        "corrected_subject": [x and x.subject for x in corrections],
        "corrected_object": [x and x.object for x in corrections],
        "correction": [x and format_fact(model, x[:3]) for x in corrections],
    }
    print_links(model, [Link(*x[:4]) for x in suspects], table.csv, columns)
