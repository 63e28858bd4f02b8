"""Training: the time to a given quality, the full-softmax step, and what concepts cost."""

import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any

from experiments.benchmarks.harness import Result, Runner, make_nan_result
from experiments.benchmarks.tables import Table

_PAPER_TRIPLES = 100
_METHODS: dict[str, dict[str, Any]] = {
    "baseline": {"method": "baseline"},
    "ConFormA": {"method": "conforma"},
    "ConFormAE": {"method": "conformae"},
    "ConFormAE, the paper's E-step": {
        "method": "conformae",
        "e_step": "paper",
        "epochs_per_e_step": 1,
    },
}


def find_first_epoch(history: list[Result], mrr: float) -> Result:
    """Returns the first record with `valid_mrr >= mrr`, or else a missing result."""
    return next((record for record in history if record["valid_mrr"] >= mrr), make_nan_result())


def measure_quality(runner: Runner) -> Iterator[Table]:
    """The time to the validation MRR that PyTorch has after a fixed number of epochs."""
    profile, rows = runner.profile, []
    for name, source in runner.prepare_sources(list(profile.quality_graphs)).items():
        regularization, batch = profile.quality_graphs[name]
        run_job = functools.partial(runner.run_job, source=source, rank=profile.quality_rank)
        options = {"regularization": regularization, "batch": batch, "device": profile.device}
        peer = run_job("pytorch.train_model", epochs=profile.quality_epochs, **options)
        ours = run_job("ours.train_model")
        history, peer_history = (ours.get("history", []), peer.get("history", [make_nan_result()]))
        target = find_first_epoch(peer_history, peer_history[-1]["valid_mrr"])
        reached = find_first_epoch(history, peer_history[-1]["valid_mrr"])
        if ours and peer and not reached:
            runner.add_note(f"On {name}, our {len(history)} epochs never reached PyTorch's MRR.")
        rows.append(
            {
                "graph": name,
                "PyTorch MRR": peer_history[-1]["valid_mrr"],
                "PyTorch s": target["train_seconds"],
                "our s": reached["train_seconds"],
                "speed-up": target["train_seconds"] / reached["train_seconds"],
                "our epochs": reached["epoch"],
                "our best MRR": max((x["valid_mrr"] for x in history), default=math.nan),
                **runner.get_memory_columns("PyTorch", peer),
                **runner.get_memory_columns("our", ours),
            }
        )
    yield Table(
        f"Time to PyTorch's validation MRR after {profile.quality_epochs} epochs",
        f"ComplEx-N3, rank {profile.quality_rank}. PyTorch takes the full softmax, and we take our "
        "default recipe without concepts. Each time runs to the first epoch with that MRR, and "
        "includes compiling but not validating.",
        rows,
    )


def measure_step(runner: Runner) -> Iterator[Table]:
    """The same full-softmax step on both sides."""
    profile, rows = runner.profile, []
    for source in runner.prepare_sources([profile.kernel_graph]).values():
        for batch in profile.step_batches:
            ours = runner.run_job(
                "ours.time_step", **_get_step_sizes(runner, source, profile.step_rank, batch)
            )
            peer = _time_peer_step(runner, source, "complex", profile.step_rank, batch)
            min_seconds = ours["flops"] / runner.peaks["default"]
            rows.append(
                {
                    "batch": batch,
                    "PyTorch ms": 1e3 * peer["seconds"],
                    "our ms": 1e3 * ours["seconds"],
                    "speed-up": peer["seconds"] / ours["seconds"],
                    "PyTorch % of peak": 100 * min_seconds / peer["seconds"],
                    "our % of peak": 100 * min_seconds / ours["seconds"],
                    **runner.get_memory_columns("PyTorch", peer),
                    **runner.get_memory_columns("our", ours),
                }
            )
    yield Table(
        "The full-softmax step",
        f"{profile.kernel_graph}, ComplEx-N3 of rank {profile.step_rank} with reciprocal relations "
        "and Adagrad, once compiled. A batch is counted in queries, of which a triple gives two.",
        rows,
    )


def measure_concepts(runner: Runner) -> Iterator[Table]:
    """An epoch with concepts, over an epoch without."""
    profile, rows = runner.profile, []
    for name, source in runner.prepare_sources(profile.concept_graphs).items():
        results = {
            method: runner.run_job(
                "ours.time_epochs",
                source=source,
                count=profile.concept_epochs,
                repeats=profile.repeats,
                settings={"rank": profile.concept_rank, **settings},
            )
            for method, settings in _METHODS.items()
        }
        rows += [
            {
                "graph": name,
                "method": method,
                "epoch s": x["seconds"],
                "over the baseline": x["seconds"] / results["baseline"]["seconds"],
                "E-step ms": 1e3 * x["e_step"],
                "E-step % of epochs": 100 * x["e_step"] / x["period"] / x["seconds"],
                **runner.get_memory_columns("peak", x),
            }
            for method, x in results.items()
        ]
    for method in _METHODS if len(rows) > len(_METHODS) else ():
        method_rows = [row for row in rows if row["method"] == method]
        ratios = ("over the baseline", "E-step % of epochs")
        means = {column: statistics.fmean(row[column] for row in method_rows) for column in ratios}
        rows.append(dict.fromkeys(rows[0], "") | {"graph": "mean", "method": method} | means)
    yield Table(
        "What concepts add to an epoch",
        f"The default recipe at rank {profile.concept_rank}, with its limit on ISA triples, once "
        "compiled. The default E-step keeps its own schedule; the paper's runs in every epoch.",
        rows,
    )


def measure_paper(runner: Runner) -> Iterator[Table]:
    """The paper's slowest kind of run, through the command."""
    profile, rows = runner.profile, []
    for source in runner.prepare_sources([profile.kernel_graph]).values():
        ours = runner.run_training(
            source,
            *("--preset=paper", "--method=baseline", "--scorer=distmult", "--num_negatives=0"),
            f"--rank={profile.paper_rank}",
            f"--epochs={profile.paper_epochs}",
            f"--batch_size={_PAPER_TRIPLES}",
        )
        peer = _time_peer_step(runner, source, "distmult", profile.paper_rank, 2 * _PAPER_TRIPLES)
        steps = runner.run_job("graphs.count_steps", source=source, batch_size=_PAPER_TRIPLES)[
            "steps"
        ]
        rows.append(
            {
                "whole command s": ours["wall"],
                "training s": ours["train_seconds"],
                "test MRR": ours["test_mrr"],
                "PyTorch ms a step": 1e3 * peer["seconds"],
                "our ms a step": 1e3 * ours["later_epoch"] / steps,
                "speed-up": peer["seconds"] * steps / ours["later_epoch"],
                "our GB": ours["memory_gb"],
            }
        )
    yield Table(
        f"DistMult of rank {profile.paper_rank}, {profile.paper_epochs} full-softmax epochs",
        f"{profile.kernel_graph}, the paper's protocol, {_PAPER_TRIPLES} triples a step. Our step "
        f"is the mean after the first epoch. PyTorch's is timed over {profile.steps} steps.",
        rows,
    )


def _get_step_sizes(runner: Runner, source: str, rank: int, batch: int) -> dict[str, Any]:
    counts = {"steps": runner.profile.steps, "repeats": runner.profile.repeats}
    return {"source": source, "rank": rank, "batch": batch, **counts}


def _time_peer_step(runner: Runner, source: str, scorer: str, rank: int, batch: int) -> Result:
    sizes = _get_step_sizes(runner, source, rank, batch)
    return runner.run_job("pytorch.time_step", **sizes, scorer=scorer, device=runner.profile.device)
