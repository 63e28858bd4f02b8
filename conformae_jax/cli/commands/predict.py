"""`conformae predict`."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from conformae_jax.cli.common import LinkOptions, RunOptions
from conformae_jax.cli.printing import print_links
from conformae_jax.data.options import Dialect, define_option
from conformae_jax.errors import InputError

if TYPE_CHECKING:
    from conformae_jax.inference.links import Link
    from conformae_jax.model import Model


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The output format of a command that hides no fact."""

    csv: bool = define_option(False, "Print CSV, with spreadsheet formulas escaped.")


@dataclasses.dataclass(frozen=True)
class Options:
    """The queries and their candidates."""

    subject: str | None = define_option(None, "Predict objects for this label or name.")
    object: str | None = define_option(None, "Predict subjects for this label or name.")
    relation: str | None = define_option(None, "The relation.")
    queries: str | None = define_option(None, "A file of triples with ? for the entity to predict.")
    top_k: int = define_option(10, "The maximum number of answers per query.")
    candidates: str | None = define_option(None, "A file of candidates, one per line.")
    concept: str | None = define_option(
        None, "Restrict candidates to a concept: an id such as role:3, or a name."
    )
    explain: bool = define_option(False, "Add the score's parts and its supporting facts.")

    def __post_init__(self) -> None:
        if sum(x is not None for x in (self.subject, self.object, self.queries)) != 1:
            raise InputError("Give exactly one of --subject, --object, --queries.")
        if (self.relation is None) == (self.queries is None):
            raise InputError("--subject and --object require --relation; --queries excludes it.")


def run_command(run: RunOptions, options: Options, listing: LinkOptions, dialect: Dialect) -> None:
    """Prints the highest-scoring answers as TSV."""
    model = run.load_model()
    queries: Any = [(options.subject, options.relation, options.object)]
    candidates = None
    if options.queries is not None or options.candidates is not None:
        from conformae_jax.io.encoding import collect_existing_labels
        from conformae_jax.io.tables import read_labels, read_queries

        existing_labels = collect_existing_labels(model.graph)
        if options.queries is not None:
            queries = read_queries(options.queries, dialect, existing_labels)
        if options.candidates is not None:
            candidates = read_labels(options.candidates, dialect, existing_labels)

    links = model.predict(
        queries=queries,
        top_k=options.top_k,
        candidates=candidates,
        concept=options.concept,
        hide=listing.hide,
    )
    print_answers(model, links, listing.csv, options.explain)


def print_answers(model: "Model", links: "Sequence[Link]", as_csv: bool, explain: bool) -> None:
    """Prints links with their probabilities and, with `explain`, their explanations."""
    columns = {"probability": format_probabilities(link.probability for link in links)}
    if explain:
        columns |= build_explanation_columns(model, links)
    print_links(model, links, as_csv, columns)


def format_probabilities(probabilities: Iterable[float | None]) -> list[str | None]:
    """Keeps six significant digits, so that small ones stay ordered. None and NaN become None."""
    return [None if x is None or math.isnan(x) else f"{x:.6g}" for x in probabilities]


def format_fact(model: "Model", fact: Sequence[Any]) -> str:
    """Returns `(subject, relation, object)` in readable names, for a triple of labels."""
    subject, object_ = (
        model.graph.readable_names[i] for i in model.entity_vocabulary.ids(fact[::2])
    )
    return f"({subject}, {fact[1]}, {object_})"


def build_explanation_columns(model: "Model", links: Sequence[Any]) -> dict[str, list]:
    """Returns a column for each part of the score, and the supporting paths and precedents."""

    def format_facts(facts: Iterable[Sequence[str]], separator: str) -> str:
        return separator.join(format_fact(model, fact) for fact in facts)

    explanations = model.explain(links)
    parts = explanations[0].parts if explanations else ()
    return {
        **{part: [round(x.parts[part], 4) for x in explanations] for part in parts},
        "supporting_paths": [
            "; ".join(format_facts(path, " ") for path in x.paths) for x in explanations
        ],
        "precedents": [format_facts(x.precedents, "; ") for x in explanations],
    }
