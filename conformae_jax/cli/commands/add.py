"""`conformae add`."""

import dataclasses

from conformae_jax.cli.common import OutputOptions, RunOptions
from conformae_jax.data.options import Dialect, define_option


@dataclasses.dataclass(frozen=True)
class Options:
    """The input files of `add`."""

    triples: str | None = define_option(None, "A file of new facts, with any new entities.")
    names: str | None = define_option(None, "A file of (entity, readable name).")
    text: str | None = define_option(None, "A file of (new entity, text), with or without facts.")
    features: str | None = define_option(None, "A file of a new entity and its numeric columns.")


def run_command(run: RunOptions, options: Options, output: OutputOptions, dialect: Dialect) -> None:
    """Writes the extended model as a new run. The input run is not modified."""
    from conformae_jax.data.labels import format_label_sample
    from conformae_jax.inference import addition
    from conformae_jax.io.files import parse_directory_path, require_unused

    require_unused(parse_directory_path(output.out))
    old = run.load_model()
    new = addition.add_triples(
        old,
        options.triples,
        dialect,
        names=options.names,
        text=options.text,
        features=options.features,
    )
    new.save(output.out)
    print(f"New facts: {len(new.graph.train) - len(old.graph.train):,}")
    print(f"New entities: {format_label_sample(new.entities[len(old.entities) :]) or 'none'}")
    print(f"New relations: {format_label_sample(new.relations[len(old.relations) :]) or 'none'}")
    for message in addition.describe_near_matches(old, new):
        print(message)
    print(f"The run is in {output.out}.")
