"""The report of a run: one page that needs no network."""

import base64
import functools
import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from conformae_jax.concepts.descriptions import shorten_relation_name
from conformae_jax.concepts.taxonomy.structure import Taxonomy
from conformae_jax.concepts.views import TAXONOMY, ConceptViews
from conformae_jax.data.graph import Graph
from conformae_jax.data.statistics import compute_frequency_thresholds
from conformae_jax.hosts import RowReader
from conformae_jax.reports import catalog, charts, layout, maps
from conformae_jax.reports.answers import Answers

MAX_RELATIONS = 250
_PACKAGE = resources.files("conformae_jax.reports")


def render_report(
    *,
    graph: Graph,
    settings: Sequence[str],
    metrics: Mapping[str, Any],
    history: Sequence[Mapping[str, Any]],
    embeddings: RowReader,
    views: Mapping[str, np.ndarray],
    answers: Answers | None = None,
    taxonomy: Taxonomy | None = None,
) -> str:
    """Returns the HTML: about 2 MB at most, since the map is a sample and the lists are bounded.

    Args:
      graph: The labels and the splits.
      settings: Flags, such as "--rank=128".
      metrics: As in `metrics.json`. Missing entries are omitted from the page.
      history: As in `history.jsonl`.
      embeddings: `[num_entities, size]`. Only the rows of the map's sample are read.
      answers: From `build_answers`. Without them, their section is omitted.
      views: Each entity's concept, or -1, in each view. Those of `LISTED_VIEWS` are shown.
      taxonomy: Shown as a tree.
    """
    all_views = ConceptViews(graph, views, taxonomy)
    described = {key: catalog.describe_view(all_views, key) for key in all_views.listed_names}
    tree = described.pop(TAXONOMY, None)
    described_views = list(described.values())
    sample = maps.sample_entities(graph, described_views)
    index, num_indexed = catalog.build_index(graph, described_views, taxonomy, sample)
    splits = {name: metrics[name] for name in ("test", "valid") if name in metrics}
    return _load_template().render(
        graph=graph,
        settings=settings,
        flags=dict(flag.removeprefix("--").partition("=")[::2] for flag in settings),
        metrics=metrics,
        splits=splits,
        relations=_select_frequent_relations(next(iter(splits.values()), {})),
        # After a change to the graph, these are not the thresholds that the metrics were split by.
        thresholds=None if "measured" in metrics else compute_frequency_thresholds(graph),
        history=history,
        curves=charts.build_curves(history, metrics.get("best_epoch")),
        views=described_views,
        tree=tree if tree and tree.concepts else None,
        maps=[maps.build_concept_map(graph, embeddings, sample, view) for view in described_views]
        or [maps.build_embedding_map(graph, embeddings, sample)],
        num_drawn=len(sample),
        index=index,
        num_indexed=num_indexed,
        answers=answers,
    )


def _select_frequent_relations(metrics: Mapping[str, Any]) -> list[tuple[str, Any]]:
    rows = metrics.get("by_relation", {}).items()
    return sorted(rows, key=lambda row: -row[1]["num_triples"])[:MAX_RELATIONS]


@functools.cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("conformae_jax.reports", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        truncate_label=catalog.truncate_label,
        short_relation=shorten_relation_name,
        commas="{:,}".format,
        score="{:.3f}".format,
        tenths="{:.1f}".format,
    )
    style, *scripts = (
        _PACKAGE.joinpath(x).read_text("utf-8") for x in ("page.css", "page.js", "taxonomy.js")
    )
    script = "".join(scripts)
    # The policy allows only this style sheet and script, even if a label were not escaped.
    style_hash, script_hash = _compute_digest(style), _compute_digest(script)
    policy = (
        f"default-src 'none'; style-src '{style_hash}'; script-src '{script_hash}'; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    constants = {"style": style, "script": script, "policy": policy}
    environment.globals.update(constants, width=layout.WIDTH, height=layout.HEIGHT)
    return environment.get_template("page.jinja")


def _compute_digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
