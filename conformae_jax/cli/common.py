"""The options that several subcommands share."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from conformae_jax.data.options import Dialect, SplitOptions, define_option

if TYPE_CHECKING:
    from conformae_jax.data.graph import Graph
    from conformae_jax.model import Model


@dataclasses.dataclass(frozen=True)
class GraphSource:
    """The input files of a graph."""

    data: str = define_option(
        "",
        "A file of triples, a directory of train, valid and test files, or one of demo, umls, "
        "wn18rr, fb15k-237, kinship, nations and codex-s.",
        required=True,
    )
    names: str | None = define_option(None, "A file of (entity, readable name).")
    types: str | None = define_option(
        None, "A file of (entity, known type), only to score concepts by."
    )
    text: str | None = define_option(None, "A file of (entity, text), such as descriptions.")
    text_encoder: str | None = define_option(
        None,
        "For --text: a Hugging Face repository or a directory with an ONNX encoder, by default "
        "all-MiniLM-L6-v2; or none, to use only the names that the texts mention.",
    )
    features: str | None = define_option(None, "A file of an entity and its numeric columns.")
    negatives: str | None = define_option(None, "A file of triples that are known to be false.")

    def load_graph(
        self, dialect: Dialect, split: SplitOptions, *, allow_unsplit: bool = False
    ) -> "Graph":
        """Loads the graph, without splits if `allow_unsplit` and no triple can be held out."""
        from conformae_jax.data.splits import NothingToHoldOutError
        from conformae_jax.datasets.loading import load_graph

        try:
            tables = dataclasses.asdict(self)
            return load_graph(tables.pop("data"), **tables, dialect=dialect, split=split)
        except NothingToHoldOutError:
            if not allow_unsplit:
                raise
            return self.load_graph(dialect, SplitOptions(valid_fraction=0, test_fraction=0))

    def resolve_paths(self) -> "GraphSource":
        """Returns a copy with absolute paths."""
        paths = {name: Path(x).expanduser() for name, x in dataclasses.asdict(self).items() if x}
        # A directory of runs may share its name with a data set.
        if not (paths["data"].is_file() or any(paths["data"].glob("*[tT][rR][aA][iI][nN]*"))):
            del paths["data"]
        if self.text_encoder == "none" or not paths.get("text_encoder", Path()).is_dir():
            del paths["text_encoder"]
        return dataclasses.replace(self, **{name: str(x.resolve()) for name, x in paths.items()})


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The input run directory."""

    run: str = define_option("", "The directory that train wrote.", required=True)

    def load_model(self) -> "Model":
        """Loads the run's model."""
        from conformae_jax.model import Model

        return Model.load(self.run)


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """The output directory."""

    out: str = define_option("", "The output directory; never overwritten.", required=True)


@dataclasses.dataclass(frozen=True)
class FormatOptions:
    """The output format: text or JSON."""

    json: bool = define_option(False, "Print JSON.")


@dataclasses.dataclass(frozen=True)
class LinkOptions:
    """The filter and the output format of predicted links."""

    hide: str = define_option("all", "Known facts to exclude.", choices=("all", "train", "none"))
    csv: bool = define_option(False, "Print CSV, with spreadsheet formulas escaped.")
