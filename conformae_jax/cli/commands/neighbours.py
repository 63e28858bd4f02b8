"""`conformae neighbours`."""

import dataclasses

from conformae_jax.cli.common import RunOptions
from conformae_jax.cli.printing import print_columns
from conformae_jax.data.options import define_option


@dataclasses.dataclass(frozen=True)
class Options:
    """The query entity and the number of neighbours."""

    entity: str = define_option("", "An entity, by label or name.", required=True)
    top_k: int = define_option(10, "The number of neighbours.")


def run_command(run: RunOptions, options: Options) -> None:
    """Prints the entities with the nearest embeddings as TSV."""
    model = run.load_model()
    nearest = model.neighbours(options.entity, options.top_k)
    labels = [label for label, _ in nearest]
    columns = {"entity": labels, "cosine": [round(cosine, 6) for _, cosine in nearest]}
    if model.graph.names:
        columns["name"] = [model.graph.names[i] for i in model.entity_vocabulary.ids(labels)]
    print_columns(columns)
