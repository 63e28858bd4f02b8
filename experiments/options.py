"""The flags of every experiment. They are shared, so one flagfile drives them all on one graph."""

import dataclasses
import re
from typing import Any

from conformae_jax.data.options import define_option
from conformae_jax.errors import InputError
from conformae_jax.io.destinations import parse_local_path
from conformae_jax.sweeps.comparison import ARMS

_DEFAULT_ARMS = ("baseline", "random", "conforma", "conformae", "default")


@dataclasses.dataclass(frozen=True)
class Output:
    """The output directory, and whether to train."""

    out: str = define_option("experiments/results", "The directory of rows, tables and figures.")
    name: str = define_option(
        "", "The subdirectory for this flagfile's tables and figures.", required=True
    )
    train: bool = define_option(True, "Train the missing runs. --notrain uses finished ones.")
    dry_run: bool = define_option(False, "Only list the runs that are still to train.")

    def __post_init__(self) -> None:
        parse_local_path(self.out)
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", self.name):
            raise InputError(f"--name={self.name} must be a plain name, such as two_cores/umls.")


@dataclasses.dataclass(frozen=True)
class Axes:
    """The experiments' parameter ranges. The defaults are the paper's, for its large graphs."""

    arms: tuple[str, ...] = define_option(
        _DEFAULT_ARMS, "The methods to compare.", choices=tuple(ARMS)
    )
    scorers: tuple[str, ...] = define_option(
        ("complex", "distmult"), "For link prediction and its bins."
    )
    ranks: tuple[int, ...] = define_option((500, 1000, 2000), "For link prediction and its bins.")
    seeds: int = define_option(30, "For link prediction and its bins; counted from --seed.")
    study_scorers: tuple[str, ...] = define_option(
        ("complex", "distmult"), "For the other experiments."
    )
    study_ranks: tuple[int, ...] = define_option((500, 1000, 2000), "For the other experiments.")
    study_seeds: int = define_option(6, "For the other experiments.")
    default_epochs: int | None = define_option(
        None, "The default arm's epochs, instead of its own."
    )

    batch_sizes: tuple[int, ...] = define_option((50, 100, 500), "The grid search's.")
    learning_rates: tuple[float, ...] = define_option((0.1, 0.01, 0.001), "The grid search's.")
    regularizations: tuple[float, ...] = define_option(
        (0.001, 0.005, 0.01, 0.05, 0.1, 0.5), "The grid search's."
    )
    grid_seeds: int = define_option(1, "Seeds at each point of the grid.")

    fractions: tuple[float, ...] = define_option(
        (0.05, 0.07, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9), "The shares of train to keep."
    )
    sparse_epochs: int | None = define_option(None, "Overrides --epochs on a sparsified graph.")

    concept_counts: tuple[int, ...] = define_option(
        (50, 100, 500, 1000), "For the ablations and the clustered embeddings."
    )
    e_step_periods: tuple[int, ...] = define_option((1, 2, 3, 5), "Epochs per E-step, to ablate.")
    path_lengths: tuple[int, ...] = define_option((3, 5, 10, 20, 30), "Longest paths, to ablate.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, tuple):
                object.__setattr__(self, field.name, _parse_values(field, value))
            elif value is not None and value < 1:
                raise InputError(f"--{field.name}={value} must be at least 1.")


@dataclasses.dataclass(frozen=True)
class Seeds:
    """The repetitions of an experiment that stores no rows."""

    seeds: int = define_option(3, "The number of seeds.")

    def __post_init__(self) -> None:
        if self.seeds < 1:
            raise InputError(f"--seeds={self.seeds} must be at least 1.")


def _parse_values(field: dataclasses.Field, texts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Converts a list flag's strings to the field's element type. `Config` checks the ranges."""
    value_type, choices = type(field.default[0]), field.metadata.get("choices")  # type: ignore[index]
    try:
        values = tuple(dict.fromkeys(map(value_type, texts)))
    except ValueError:
        values = ()
    if not values or (choices and not set(values) <= set(choices)):
        example = ",".join(map(str, field.default))  # type: ignore[arg-type]
        raise InputError(f"--{field.name}={','.join(texts)} must be a list such as {example}.")
    return values
