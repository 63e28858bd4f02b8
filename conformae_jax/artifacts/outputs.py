"""The files of a run that are for people and scripts: metrics, concepts, flags and the report."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

import jax

from conformae_jax import hosts, sharding
from conformae_jax.artifacts import storage
from conformae_jax.config.settings import format_flags
from conformae_jax.errors import InputError
from conformae_jax.inference.state import ModelState
from conformae_jax.io import files
from conformae_jax.io.writers import write_table
from conformae_jax.reports.answers import build_answers
from conformae_jax.reports.page import render_report

logger = logging.getLogger(__name__)

_FLAGS_NAME, _CONCEPTS_NAME, _REPORT_NAME = "flags.txt", "concepts.tsv", "report.html"
_TAXONOMY_NAME = "taxonomy.tsv"
_OUTPUT_NAMES = (
    storage.METRICS_NAME,
    storage.HISTORY_NAME,
    _FLAGS_NAME,
    _CONCEPTS_NAME,
    _TAXONOMY_NAME,
    _REPORT_NAME,
)
# The flag that a custom component of `fit` overrides, where the two names differ.
_OVERRIDDEN_FLAGS = {"features": "first_concepts", "cluster": "clusterer"}


def save_run(run: Path, model: ModelState) -> None:
    """Writes a whole run into a new or empty directory. Every process with rows must call this."""
    with contextlib.ExitStack() as stack:
        if sharding.spans_hosts(model.params.entities):
            name = ""
            with hosts.share_errors(InputError, f"claiming the directory {run}"):
                if jax.process_index() == 0:
                    name = stack.enter_context(files.stage_directory(run)).name
            staging = run / hosts.gather_values(name)[0]
        else:
            staging = stack.enter_context(files.stage_directory(run))
        storage.write_model(staging, model)

        def write_and_publish(embeddings: hosts.RowReader) -> None:
            _write_files(staging, model, embeddings, "", _OUTPUT_NAMES)
            stack.close()  # Moves the files into `run` before any process returns.

        hosts.run_on_first_host(model.params.entities, write_and_publish)


def write_outputs(
    run: Path, model: ModelState, source_flags: str = "", names: Sequence[str] = _OUTPUT_NAMES
) -> None:
    """Writes `names`, by default all but the model. Every process with rows must call this."""
    hosts.run_on_first_host(
        model.params.entities,
        lambda embeddings: _write_files(run, model, embeddings, source_flags, names),
    )


def repair_outputs(run: Path, model: ModelState, source_flags: str) -> None:
    """As `write_outputs`, for only the files that are missing or truncated."""

    def write_damaged_files(embeddings: hosts.RowReader) -> None:
        if names := find_damaged_outputs(run, model):
            logger.info("Rewriting %s.", ", ".join(names))
            _write_files(run, model, embeddings, source_flags, names)

    hosts.run_on_first_host(model.params.entities, write_damaged_files)


def _write_files(
    run: Path,
    model: ModelState,
    embeddings: hosts.RowReader,
    source_flags: str,
    names: Sequence[str],
) -> None:
    flags = _format_flags(model)
    if storage.METRICS_NAME in names:
        files.write_json(run / storage.METRICS_NAME, model.metrics)
    if storage.HISTORY_NAME in names:
        storage.write_history(run, model.history)
    if _FLAGS_NAME in names:
        files.write_text(run / _FLAGS_NAME, source_flags + "".join(f"{x}\n" for x in flags))
    if _CONCEPTS_NAME in names:
        with files.write_atomically(run / _CONCEPTS_NAME) as partial:
            write_table(partial, model.concept_views.build_membership_columns())
    if _TAXONOMY_NAME in names:
        with files.write_atomically(run / _TAXONOMY_NAME) as partial:
            write_table(partial, model.concept_views.build_parent_columns())
    if _REPORT_NAME in names:
        page = render_report(
            graph=model.graph,
            settings=flags,
            metrics=model.metrics,
            history=model.history,
            embeddings=embeddings,
            views=model.views,
            answers=build_answers(model, embeddings),
            taxonomy=model.taxonomy,
        )
        files.write_text(run / _REPORT_NAME, page)


def find_damaged_outputs(run: Path, model: ModelState) -> list[str]:
    """Returns the names of the files of `write_outputs` that are missing or truncated."""
    names = storage.find_damaged_records(run, model.history)
    flags, concepts, taxonomy, report = (
        (run / name).read_bytes() if (run / name).exists() else b""
        for name in (_FLAGS_NAME, _CONCEPTS_NAME, _TAXONOMY_NAME, _REPORT_NAME)
    )
    is_intact = {
        _FLAGS_NAME: bool(flags),
        _CONCEPTS_NAME: concepts.count(b"\n") > model.concept_views.count_membership_rows(),
        _TAXONOMY_NAME: model.taxonomy is None or taxonomy.count(b"\n") > len(model.taxonomy),
        _REPORT_NAME: report.rstrip().endswith(b"</html>"),
    }
    return names + [name for name in is_intact if not is_intact[name]]


def _format_flags(model: ModelState) -> list[str]:
    """Returns the settings as flags. A custom component gets a value that `train` refuses."""
    components = dict(model.custom_components)
    if model.own_scorer is not None:
        components["scorer"] = type(model.own_scorer).__qualname__
    flags = {flag.partition("=")[0]: flag for flag in format_flags(model.config).splitlines()}
    for component, value in components.items():
        name = f"--{_OVERRIDDEN_FLAGS.get(component, component)}"
        flags[name] = f"{name}=custom:{value}"
    return list(flags.values())
