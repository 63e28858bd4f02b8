"""`conformae discover`."""

import dataclasses

from conformae_jax.cli.commands.predict import print_answers
from conformae_jax.cli.common import LinkOptions, RunOptions
from conformae_jax.data.options import define_option


@dataclasses.dataclass(frozen=True)
class Options:
    """The scope and size of the search."""

    relation: str | None = define_option(None, "The relation to search; by default all.")
    top_k: int = define_option(100, "The number of links.")
    max_per_entity: int | None = define_option(None, "The most links that share an entity.")
    exact: bool = define_option(False, "Never stop a long search before its result is certain.")
    explain: bool = define_option(
        False, "Add the parts of the object's score, and supporting facts."
    )


def run_command(run: RunOptions, options: Options, listing: LinkOptions) -> None:
    """Prints the most probable missing links as TSV."""
    model = run.load_model()
    links = model.discover(
        options.relation,
        top_k=options.top_k,
        max_per_entity=options.max_per_entity,
        hide=listing.hide,
        exact=options.exact,
        progress=True,
    )
    print_answers(model, links, listing.csv, options.explain)
