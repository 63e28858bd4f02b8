"""Not in the paper: type completion from a share of the entities, beside logistic regression."""

import dataclasses

import numpy as np
from scipy import sparse, special

from conformae_jax.cli.common import RunOptions
from conformae_jax.clustering.matrices import build_cover_matrix, normalize_rows
from conformae_jax.concepts.signatures import build_direction_matrix
from conformae_jax.data.options import define_option
from conformae_jax.inference.types.completion import estimate_type_probabilities
from experiments import tables
from experiments.options import Seeds
from experiments.study import run_program

_FRACTIONS = (0.02, 0.1)
_MAX_TESTED_ENTITIES = 4000
_NUM_LARGEST_TYPES, _NUM_CALIBRATED_TYPES, _NUM_BINS = 100, 3, 10
_INVERSE_PENALTY, _NUM_STEPS = 30.0, 100


@dataclasses.dataclass(frozen=True)
class Options:
    """The ground truth."""

    types: str | None = define_option(None, "A file of (entity, type); by default the run's own.")


def run_command(run: RunOptions, options: Options, seeds: Seeds) -> None:
    """Gives both methods the types of a random sample, and tests them on other typed entities."""
    model = run.load_model()
    types, count = model.read_types(options.types), model.graph.num_entities
    truth = build_cover_matrix(list(types.values()), count).T.tocsr()
    typed, sizes = np.flatnonzero(np.diff(truth.indptr)), truth.sum(axis=0)
    signatures = normalize_rows(build_direction_matrix(model.trained_triples, count).sign())
    results: dict[str, list[dict[str, float]]] = {}
    for fraction in _FRACTIONS:
        for seed in range(seeds.seeds):
            order, size = (
                np.random.default_rng(seed).permutation(typed),
                round(fraction * len(typed)),
            )
            known, tested = order[:size], order[size:][:_MAX_TESTED_ENTITIES]
            seen = np.unique(truth[known].indices)
            targets = truth[known][:, seen].toarray()
            examples = {str(i): known[column > 0] for i, column in enumerate(targets.T)}
            chunks = [x.astype(np.float32) for x in estimate_type_probabilities(model, examples)]
            estimates = {
                "ours": np.concatenate(chunks)[tested],
                "control": fit_control(signatures[known], targets, signatures[tested]),
            }
            for name, probabilities in estimates.items():
                scores = score_estimates(probabilities, truth[tested], seen, sizes)
                results.setdefault(f"{fraction:.0%}, {name}", []).append(scores)
    print(tables.format_ranges("Known", results))


def fit_control(
    rows: sparse.csr_array, targets: np.ndarray, tested_rows: sparse.csr_array
) -> np.ndarray:
    """Returns the probabilities of an L2-penalised logistic regression for each type.

    All are fitted at once, by accelerated descent with a bound on the Hessian that they share.
    """
    rows, tested_rows = (
        sparse.hstack([x, np.ones((x.shape[0], 1), np.float32)], "csr") for x in (rows, tested_rows)
    )
    penalties = np.append(np.full(rows.shape[1] - 1, 1 / _INVERSE_PENALTY), 0).astype(np.float32)
    preconditioner = np.linalg.inv((rows.T @ rows).toarray() / 4 + np.diag(penalties))
    weights = np.zeros((rows.shape[1], targets.shape[1]), np.float32)
    weights[-1] = special.logit(targets.mean(axis=0).clip(max=0.999))
    lookahead = weights
    for step in range(_NUM_STEPS):
        gradient = rows.T @ (special.expit(rows @ lookahead) - targets)
        updated = lookahead - preconditioner @ (gradient + penalties[:, None] * lookahead)
        weights, lookahead = updated, updated + step / (step + 3) * (updated - weights)
    return special.expit(tested_rows @ weights)


def score_estimates(
    probabilities: np.ndarray, truth: sparse.csr_array, seen: np.ndarray, sizes: np.ndarray
) -> dict[str, float]:
    """Scores `probabilities [num_tested, len(seen)]` against `truth [num_tested, num_types]`.

    Args:
      seen: The types that have a known example.
      sizes: The size of each type in the whole graph.
    """
    labels, is_other = truth[:, seen].toarray() > 0, seen != sizes.argmax()
    precisions = _compute_average_precisions(probabilities.T, labels.T)
    is_large = np.isin(seen, np.argsort(-sizes, kind="stable")[:_NUM_LARGEST_TYPES])
    # Types that have the same examples tie, and share the credit.
    others = probabilities[:, is_other]
    is_best = others >= others.max(axis=1, keepdims=True) * (1 - 1e-5)
    hits = (is_best & labels[:, is_other]).sum(axis=1) / is_best.sum(axis=1)
    has_other_type = truth @ (np.arange(len(sizes)) != sizes.argmax()) > 0
    best = np.argsort(-probabilities, axis=1)[:, :_NUM_CALIBRATED_TYPES]
    claimed, actual = (np.take_along_axis(x, best, 1).ravel() for x in (probabilities, labels))
    errors = np.bincount((claimed * _NUM_BINS).astype(int), claimed - actual)
    return {
        "MAP": np.nanmean(precisions),
        "MAP, largest types": np.nanmean(precisions[is_large]),
        "MAP by entity": np.nanmean(_compute_average_precisions(probabilities, labels)),
        "Top-1": hits[has_other_type].mean(),
        "Top-1 ceiling": labels[has_other_type][:, is_other].any(axis=1).mean(),
        "Calibration error": np.abs(errors).sum() / len(claimed),
    }


def _compute_average_precisions(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each row's average precision; NaN for a row without a positive label."""
    hits = np.take_along_axis(labels, np.argsort(-scores, axis=1), axis=1)
    precisions = np.cumsum(hits, axis=1) / np.arange(1, hits.shape[1] + 1)
    return (precisions * hits).sum(axis=1) / np.where(hits.any(axis=1), hits.sum(axis=1), np.nan)


if __name__ == "__main__":
    raise SystemExit(run_program("type_completion", run_command, __doc__, None))
