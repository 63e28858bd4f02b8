"""`conformae types`."""

import dataclasses

from conformae_jax.cli.common import RunOptions
from conformae_jax.cli.printing import print_columns
from conformae_jax.data.options import Dialect, define_option


@dataclasses.dataclass(frozen=True)
class Options:
    """The known types, and the size and format of the output."""

    types: str = define_option(
        "", "A file of (entity, type), with all the types of some entities.", required=True
    )
    top_k: int = define_option(3, "The number of types for each entity.")
    encoding: str = define_option("utf-8", "The encoding of the file of types.")
    csv: bool = define_option(False, "Print CSV, with spreadsheet formulas escaped.")


def run_command(run: RunOptions, options: Options) -> None:
    """Prints `entity type probability`, with each entity's likeliest type first."""
    rows = run.load_model().complete_types(
        options.types, top_k=options.top_k, dialect=Dialect(encoding=options.encoding)
    )
    columns = {
        "entity": [row.entity for row in rows],
        "type": [row.type for row in rows],
        "probability": [f"{row.probability:.6g}" for row in rows],
    }
    print_columns(columns, options.csv)
