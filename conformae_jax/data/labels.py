"""Maps labels and names to ids. Imports no reader, so that a prediction starts fast."""

import bisect
import collections
import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from conformae_jax.errors import InputError, suggest_near_matches

logger = logging.getLogger(__name__)

# Comparing spellings with every label of a large graph would take a minute.
_CANDIDATE_COUNT = 1_000
_MAX_FUZZY_SEARCHES = 50
# A shorter label is a substring of too many others.
_MIN_FUZZY_LENGTH = 3
# Soft hyphens, zero-width characters, direction marks and terminal colour codes.
_INVISIBLE = re.compile(r"[\xad\u200b-\u200f\u202a-\u202e\u2060]|\x1b\[[\d;]*m")


def format_label(value: object) -> str:
    """Converts a Python value to a label. The float 7.0 becomes `7`, as it was an integer id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def format_label_sample(labels: Sequence[str], limit: int = 5) -> str:
    """Lists the first few labels for a message, and counts the rest."""
    sample = ", ".join(repr(label) for label in labels[:limit])
    return sample + (f" and {len(labels) - limit:,} more" if len(labels) > limit else "")


def merge_equivalent_labels(labels: Sequence[str]) -> list[str]:
    """Composes the accents of each label whose composed (NFC) spelling is also among `labels`."""
    composed, distinct = [unicodedata.normalize("NFC", label) for label in labels], set(labels)
    return [new if new in distinct else old for old, new in zip(labels, composed, strict=True)]


def warn_on_confusable_labels(labels: Sequence[str], noun: str, *, keywords: bool = False) -> None:
    """Warns of distinct labels that render identically, such as with a no-break space.

    Args:
      labels: Distinct labels, which are not modified.
      noun: Their plural noun in the message, such as "entities".
      keywords: Whether letter case and a final period are ignored in the comparison too.
    """
    normalized = _normalize_labels(labels)
    if keywords:
        normalized = [key.casefold().rstrip(".") for key in normalized]
    if len(set(normalized)) < len(normalized):
        groups = collections.defaultdict(list)
        for key, label in zip(normalized, labels, strict=True):
            groups[key].append(label)
        collisions = [group for group in groups.values() if len(group) > 1]
        logger.warning(
            "%d %s resemble another but remain distinct, such as %s. To merge them, spell them "
            "identically.",
            sum(map(len, collisions)),
            noun,
            " and ".join(map(ascii, collisions[0][:2])),
        )


def _normalize_labels(labels: Sequence[str]) -> list[str]:
    """Returns each label in NFKC form, without invisible characters."""
    text = "\n".join(labels)
    if text.isascii() and "\x1b" not in text and ".0\n" not in f"{text}\n":
        return list(labels)
    text = re.sub(r"(?m)^(\d+)\.0$", r"\1", text)  # As pandas writes ids beside a missing value.
    return _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).split("\n")


class ExistingLabels(set[str]):
    """Every label and name of a graph, from which a reader tells data from a header."""

    def __init__(self, entities: Iterable[str] = (), relations: Iterable[str] = ()) -> None:
        self.relations = frozenset(relations)
        super().__init__([*entities, *self.relations])


class Vocabulary:
    """The labels of a graph's entities or relations, with their readable names if any.

    Example:
      >>> Vocabulary(("Q64", "Q90"), names=("Berlin", "Paris")).ids(["Paris", "Q64"])
      array([1, 0], dtype=int32)
    """

    def __init__(
        self, labels: Sequence[str], names: Sequence[str] | None = None, kind: str = "entity"
    ) -> None:
        self.labels = labels
        self.names = names or ()
        self.kind = kind

    def __len__(self) -> int:
        return len(self.labels)

    def __contains__(self, value: object) -> bool:
        is_known = value in self._id_by_label or value in self._ids_by_name
        return is_known or (isinstance(value, str) and self._find_equivalent(value) is not None)

    def ids(self, values: Iterable[str]) -> np.ndarray:
        """Returns the int32 id of each value: a label, or else a name that one entity has.

        Raises:
          InputError: For an unknown value, with near matches, or a name that several share.
        """
        values = [values] if isinstance(values, str) else map(format_label, values)
        index = self._id_by_label
        ids = (index[value] if value in index else self._resolve_name(value) for value in values)
        return np.fromiter(ids, np.int32)

    def find_ids(self, values: Iterable[str]) -> np.ndarray:
        """Returns the same as `ids`, but -1 for an unknown value."""
        return np.fromiter((self.ids(x)[0] if x in self else -1 for x in values), np.int32)

    def find_near_matches(self, values: Sequence[str]) -> dict[str, str]:
        """Returns a sentence with the near matches of each unknown value that has any.

        Every value is compared up to letter case and invisible characters. Only the first
        `_MAX_FUZZY_SEARCHES` are also searched by edit similarity, which is slow.
        """
        if not values:
            return {}
        choices = [*self.labels, *self.names]
        spellings = dict(zip(map(str.casefold, _normalize_labels(choices)), choices, strict=True))
        matches = {}
        for index, (value, key) in enumerate(zip(values, _normalize_labels(values), strict=True)):
            if key.casefold() in spellings:
                matches[value] = f"Did you mean {spellings[key.casefold()]!r}?"
            elif index < _MAX_FUZZY_SEARCHES and len(value) >= _MIN_FUZZY_LENGTH:
                matches[value] = self._format_near_matches(value).strip()
        return {value: sentence for value, sentence in matches.items() if sentence}

    @functools.cached_property
    def _id_by_label(self) -> dict[str, int]:
        return dict(zip(self.labels, range(len(self.labels)), strict=True))

    @functools.cached_property
    def _ids_by_name(self) -> dict[str, list[int]]:
        ids: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            ids.setdefault(name, []).append(index)
        return ids

    def _find_equivalent(self, value: str) -> int | None:
        """Returns the id of the label that is `value` with its accents composed or decomposed."""
        spellings = (unicodedata.normalize(form, value) for form in ("NFC", "NFD"))
        return next((self._id_by_label[x] for x in spellings if x in self._id_by_label), None)

    def _resolve_name(self, name: str) -> int:
        ids = self._ids_by_name.get(name)
        if ids is None and (index := self._find_equivalent(name)) is not None:
            return index
        if ids is None:
            raise InputError(f"Unknown {self.kind} {name!r}.{self._format_near_matches(name)}")
        if len(ids) > 1:
            labels = format_label_sample([self.labels[index] for index in ids])
            raise InputError(f"The name {name!r} is shared by {labels}. Use one of these labels.")
        return ids[0]

    def _format_near_matches(self, value: str) -> str:
        choices = list(dict.fromkeys([*self.labels, *self.names]))
        (key,), keys = _normalize_labels([value.replace("\n", " ")]), _normalize_labels(choices)
        if key in keys:
            return f" It looks like {choices[keys.index(key)]!a}, but is spelled {value!a}."
        if len(choices) > 3 * _CANDIDATE_COUNT:
            choices = _select_candidates(value.casefold(), choices)
        return suggest_near_matches(value, choices)


def _select_candidates(query: str, choices: list[str]) -> list[str]:
    """Returns the choices that contain `query` or sort near it by prefix or by suffix."""
    candidates = [choice for choice in choices if query in choice.casefold()][:_CANDIDATE_COUNT]
    for sort_key in (str.casefold, lambda text: text.casefold()[::-1]):
        ordered = sorted(choices, key=sort_key)
        index = bisect.bisect(ordered, sort_key(query), key=sort_key)
        candidates += ordered[max(0, index - _CANDIDATE_COUNT // 2) : index + _CANDIDATE_COUNT // 2]
    return list(dict.fromkeys(candidates))
