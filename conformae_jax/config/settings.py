"""Every setting of a run, defined once. Only the standard library, as `--help` imports it."""

import csv
import dataclasses
import io
import math
import numbers
import typing
from typing import Any, Self

from conformae_jax.data.options import define_option
from conformae_jax.errors import InputError, suggest_near_matches
from conformae_jax.scorers.registry import SCORERS

PRIOR_PARTS = ("counts", "roles", "communities", "paths", "neighbours")

FREE_SETTINGS = ("epochs", "checkpoint_seconds", "progress")
"""The settings that may change when a run is resumed."""

# A flagfile drops the white space at the end of a line.
_WHITESPACE_NAMES = {"\t": "tab", " ": "space"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How to train. What is left at None follows from the preset and the graph's size.

    Example:
      >>> Config(method="baseline", rank=100).rank
      100
    """

    preset: str = define_option(
        "default",
        "The tuned settings; those with a larger graph network and far longer training; or the "
        "paper's protocol with none of our additions.",
        choices=("default", "best", "paper"),
    )
    method: str = define_option(
        "conformae",
        "No concepts and no prior; fixed concepts; or concepts that training reassigns.",
        choices=("baseline", "conforma", "conformae"),
    )
    scorer: str = define_option("complex", "The embedding model.", choices=tuple(SCORERS))
    rank: int | None = define_option(None, "The size of an embedding.", least=1)
    reciprocal: bool | None = define_option(
        None, "Give each relation a second vector for its inverse."
    )
    seed: int = define_option(
        0, "The seed of the weights, batches and concepts.", least=0, most=2**31 - 1
    )

    epochs: int | None = define_option(None, "The most passes over the training triples.", least=1)
    batch_size: int | None = define_option(None, "Triples in a step.", least=1)
    optimizer: str | None = define_option(
        None, "Adam is TuckER's default.", choices=("adagrad", "adam")
    )
    learning_rate: float | None = define_option(None, "The optimiser's step size.", above=0)
    regularizer: str | None = define_option(
        None, "The penalty on the embeddings.", choices=("n3", "l2", "dura")
    )
    regularization: float | None = define_option(None, "The penalty's weight.", least=0)
    dropout: float | None = define_option(
        None, "TuckER's dropout rate; half as much again on the query.", least=0, most=0.6
    )
    relation_loss: float | None = define_option(
        None, "The weight of predicting the relation.", least=0
    )
    num_negatives: int | None = define_option(
        None, "Random candidates that a batch adds to its own; 0 is the full softmax.", least=0
    )
    init_scale: float | None = define_option(None, "The spread of the first weights.", above=0)
    averaging: bool | None = define_option(
        None, "Validate and keep a running average of the weights."
    )
    dtype: str = define_option(
        "float32",
        "The type of training's matrix products. Tables and ranks stay float32.",
        choices=("float32", "bfloat16"),
    )

    num_concepts: int | None = define_option(None, "The number of roles.", least=1)
    first_concepts: str | None = define_option(
        None,
        "Where the roles start: an entity's relations and its subtree; clusters of the paper's "
        "random paths, or of a baseline's embeddings; or at random.",
        choices=("relations", "paths", "embeddings", "random"),
    )
    clusterer: str = define_option(
        "spectral", "For --first_concepts=paths or embeddings.", choices=("spectral", "kmeans")
    )
    path_length: int = define_option(
        5, "For --first_concepts=paths: the most steps of one.", least=1
    )
    e_step: str | None = define_option(
        None,
        "How ConFormAE reassigns the roles; soft samples them from the default's probabilities.",
        choices=("default", "soft", "paper"),
    )
    epochs_per_e_step: int | None = define_option(
        None, "Epochs from one E-step to the next.", least=1
    )
    warmup_epochs: int | None = define_option(None, "Epochs before the first E-step.", least=0)
    max_isa_share: float | None = define_option(
        None,
        "The most ISA triples in an epoch, as a share of the training triples; inf is all.",
        least=0,
        most=math.inf,
    )
    concept_prior: bool | None = define_option(
        None, "Fit the concept prior on the validation triples, and keep it if it helps."
    )
    prior_parts: tuple[str, ...] = define_option(
        PRIOR_PARTS, "The evidence that the prior may use.", choices=PRIOR_PARTS
    )
    num_associations: int | None = define_option(
        None,
        "The number of frequent (relation, answer) pairs that the prior estimates from each other, "
        "up to 8192. By default there are none if --prior_parts omits a part.",
        least=0,
        most=8192,
    )
    listwise: bool | None = define_option(
        None,
        "Fit the prior's second stage, which reorders the best candidates; keep it if it helps.",
    )
    network_queries: int | None = define_option(
        None, "The queries that the second stage's graph network trains on; 0 for none.", least=0
    )

    train_fraction: float = define_option(1.0, "The share of train to keep.", above=0, most=1)
    train_on_all: bool | None = define_option(
        None,
        "After measuring the metrics, continue training on the held-out triples too. By default "
        "on those that were held out from your data, and never on a given split.",
    )
    validate_every: int | None = define_option(None, "Epochs between validations.", least=1)
    patience: int | None = define_option(
        None, "Stop after this many validations without a gain; 0 never stops early.", least=0
    )
    search_seconds: float = define_option(
        0.0, "Time to spend first on a search for better settings; needs Optuna.", least=0
    )
    checkpoint_seconds: float = define_option(30.0, "The least time between checkpoints.", least=0)
    progress: bool = define_option(True, "Show progress on standard error.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _validate_value(field, getattr(self, field.name)))
        if self.dropout and not SCORERS[self.scorer].has_core:
            raise InputError("`dropout` is for `scorer=tucker`. Use `regularization`.")
        if self.method == "baseline" and self.concept_prior:
            raise InputError("`concept_prior` needs concepts, and `method=baseline` has none.")
        if self.listwise and (self.method == "baseline" or self.concept_prior is False):
            raise InputError("`listwise` is the second stage of `concept_prior`, which is off.")
        if self.num_associations and (self.method == "baseline" or self.concept_prior is False):
            raise InputError("`num_associations` is a setting of `concept_prior`, which is off.")
        if self.network_queries and self.listwise is False:
            raise InputError(f"`network_queries={self.network_queries}` needs `listwise`.")

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with `changes`."""
        return dataclasses.replace(self, **changes)


class ResolvedConfig(Config):
    """The static type of a `Config` from `resolve_config`, in which these fields are never None."""

    rank: int
    reciprocal: bool
    epochs: int
    batch_size: int
    optimizer: str
    learning_rate: float
    regularizer: str
    regularization: float
    dropout: float
    relation_loss: float
    num_negatives: int
    init_scale: float
    averaging: bool
    num_concepts: int
    first_concepts: str
    e_step: str
    epochs_per_e_step: int
    warmup_epochs: int
    max_isa_share: float
    concept_prior: bool
    listwise: bool
    network_queries: int
    num_associations: int
    validate_every: int
    patience: int


def get_option_type(field: dataclasses.Field) -> type:
    """Returns the type of an option's values, None aside: bool, int, float, str or tuple."""
    field_type: Any = field.type
    if type(None) in typing.get_args(field_type):
        field_type = typing.get_args(field_type)[0]
    return typing.get_origin(field_type) or field_type


def format_flags(*settings: Any) -> str:
    """Returns dataclasses of options as the text of a flagfile."""
    lines = []
    for name, value in (item for each in settings for item in dataclasses.asdict(each).items()):
        if isinstance(value, bool):
            lines.append(f"--{name}" if value else f"--no{name}")
        elif isinstance(value, tuple):
            buffer = io.StringIO()
            csv.writer(buffer, lineterminator="").writerow(value)
            lines.append(f"--{name}={buffer.getvalue()}")
        elif value is not None:
            lines.append(f"--{name}={_WHITESPACE_NAMES.get(value, value)}")
    return "".join(f"{line}\n" for line in lines)


def _validate_value(field: dataclasses.Field, value: Any) -> Any:
    """Returns `value` as the field's plain type, if it is within the field's limits."""
    if value is None and field.default is None:
        return None
    field_type, limits, setting = get_option_type(field), field.metadata, f"`{field.name}={value}`"
    if "choices" in limits:
        values = (
            tuple(value) if field_type is tuple and isinstance(value, tuple | list) else (value,)
        )
        for each in values:
            if str(each).startswith("custom:"):
                raise InputError(
                    f"`{field.name}={each}` is a Python object, which a flag cannot give. Pass it "
                    f"to fit, or choose one of {', '.join(limits['choices'])}."
                )
            if each not in limits["choices"]:
                raise InputError(
                    f"`{field.name}={each}` is not one of {', '.join(limits['choices'])}."
                    + suggest_near_matches(str(each), limits["choices"])
                )
        return values if field_type is tuple else value

    accepted, noun = {
        bool: (bool, "True or False"),
        int: (numbers.Integral, "an integer"),
        float: (numbers.Real, "a number"),
    }[field_type]
    if not isinstance(value, accepted) or (field_type is not bool and isinstance(value, bool)):
        raise InputError(f"`{field.name}={value!r}` must be {noun}.")
    if "above" in limits and not value > limits["above"]:
        raise InputError(f"{setting} must be more than {limits['above']}.")
    if "least" in limits and not value >= limits["least"]:
        raise InputError(f"{setting} must be at least {limits['least']}.")
    if value > limits.get("most", 1e38):
        raise InputError(f"{setting} must be at most {limits.get('most', 1e38)}.")
    return field_type(value)
