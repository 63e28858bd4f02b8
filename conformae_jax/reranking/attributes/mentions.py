"""Finds the entities whose names occur in another entity's name or text. It needs no encoder."""

import collections
import re
from collections.abc import Iterator, Sequence

import numpy as np

SAME_NAME, NAME_MENTION, FIRST_MENTION, LATER_MENTION = range(4)

Phrase = tuple[str, ...]

_MAX_NAME_WORDS, _MAX_TEXT_WORDS, _MAX_TEXT_CHARACTERS = 6, 64, 1024
# A name with more entities identifies none of them, and one in more texts is a function word.
_MAX_NAMESAKES, _MAX_TEXT_FRACTION, _MIN_TEXT_LIMIT = 12, 0.025, 50
_FIRST_MENTION_COUNT, _MAX_MENTIONS = 2, 8
# Scripts that have no spaces are matched character by character.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W_\u3040-\u30ff\u4e00-\u9fff]+")
_TITLE = re.compile(r"([^,:;(\n]{1,80})[,:;(\n]")


def find_mentions(names: Sequence[str], texts: Sequence[str]) -> np.ndarray:
    """Returns int32 `[n, 4]`, rows `(entity, kind, mentioned entity, occurrence)`.

    An entity is known by its name, and by the words of its text before the first comma or colon if
    they are few. The namesakes that one occurrence of a name can refer to share its number.
    """
    aliases, bodies = [], []
    owners = collections.defaultdict(list)
    for entity, (name, text) in enumerate(zip(names, texts, strict=True)):
        title = _TITLE.match(text)
        title_words = _split_words(title[1]) if title else ()
        if len(title_words) > _MAX_NAME_WORDS:
            title_words = ()
        local_name = _split_words(re.split("[/#]", name)[-1] if "://" in name else name)
        aliases.append([x for x in dict.fromkeys([title_words, local_name]) if x])
        bodies.append(_split_words(text)[len(title_words) : _MAX_TEXT_WORDS])
        for alias in aliases[-1]:
            owners[alias].append(entity)
    prefixes = {alias[:end] for alias in owners for end in range(1, len(alias) + 1)}

    def find_names(words: Phrase) -> Iterator[Phrase]:
        """Yields each name in `words`, from left to right and the longest first."""
        for start in range(len(words)):
            end = start
            while end < len(words) and words[start : end + 1] in prefixes:
                end += 1
            yield from (x for i in range(end, start, -1) if (x := words[start:i]) in owners)

    found = [list(dict.fromkeys(find_names(words))) for words in bodies]
    text_counts = collections.Counter(name for each in found for name in each)
    text_limit = max(_MAX_TEXT_FRACTION * len(texts), _MIN_TEXT_LIMIT)
    rows, occurrence = [], 0
    for entity, (own, in_text) in enumerate(zip(aliases, found, strict=True)):
        in_name = [x for x in find_names(own[0]) if x not in own] if own else []
        in_text = [x for x in in_text if text_counts[x] <= text_limit][:_MAX_MENTIONS]
        for kind, phrases in enumerate(
            [own, in_name, in_text[:_FIRST_MENTION_COUNT], in_text[_FIRST_MENTION_COUNT:]]
        ):
            for phrase in phrases:
                if len(owners[phrase]) <= _MAX_NAMESAKES:
                    occurrence += 1
                    rows += [(entity, kind, x, occurrence) for x in owners[phrase] if x != entity]
    return np.array(rows, np.int32).reshape(-1, 4)


def _split_words(text: str) -> Phrase:
    """Returns lower-case words, with the final "s" of a plural removed."""
    words = _WORD.findall(text[:_MAX_TEXT_CHARACTERS].casefold())
    return tuple(word.removesuffix("s") if len(word) > 3 else word for word in words)
