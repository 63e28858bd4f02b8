"""Builds the scorer that a run's settings name, importing only its own module."""

import pkgutil
from typing import Any

from conformae_jax.scorers.base import Scorer
from conformae_jax.scorers.factorizations import Reciprocal
from conformae_jax.scorers.registry import SCORERS


def build_scorer(config: Any, custom_scorer: Scorer | None = None) -> Scorer:
    """Returns `custom_scorer` or the named one, with reciprocal relations if they are set.

    Args:
      config: Has the resolved `scorer`, `rank`, `dropout` and `reciprocal`.
      custom_scorer: Replaces the scorer that `config` names.
    """
    scorer = custom_scorer
    if scorer is None:
        entry, rate = SCORERS[config.scorer], config.dropout
        options = {"dropout": (rate, rate, 1.5 * rate)} if entry.has_core else {}
        scorer = pkgutil.resolve_name(entry.class_path)(config.rank, **options)
    needs_wrapper = config.reciprocal and not isinstance(scorer, Reciprocal)
    return Reciprocal(scorer) if needs_wrapper else scorer
