"""Finds the train, valid and test files of a directory, an archive or a workbook."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from conformae_jax.errors import InputError
from conformae_jax.io.formats import containers, dispatch
from conformae_jax.io.formats.inputs import InputFile
from conformae_jax.io.formats.raw_tables import format_fields

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?|trn)"
    r"|(?P<valid>val(?:id(?:ation|ate)?)?|vld|dev(?:el(?:opment)?)?)|(?P<test>test(?:ing)?|tst)"
    r"|(?P<other>eval(?:uation)?|h[eo]ld[-_ ]?out))(?:[-_ ]?(?:set|data|split)|s)?"
    r"(?=triples?|[^a-z]|$)"
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(-[0-9a-f]+)?|^part-\d+.*")
_EDGE_FILE = re.compile(r"(?<![a-z])(edges?|relationships?|triples|links)(?![a-z])")
_NODE_FILE = re.compile(r"(?<![a-z])(nodes?|vertices|entities)(?![a-z])")


@dataclasses.dataclass(frozen=True)
class _NamedFile:
    """A file named after a split. `pattern` is its name without that word, such as `kg_*`."""

    file: InputFile
    split: str
    pattern: str

    @property
    def priority(self) -> int:
        """0 for the main table formats, 1 for the others, and 2 if it is unsupported."""
        suffix = self.file.suffix
        return (suffix not in dispatch.PRIMARY_SUFFIXES) + (suffix in dispatch.UNSUPPORTED_SUFFIXES)


def _list_named_files(files: Sequence[InputFile]) -> list[_NamedFile]:
    suffixes = (
        *dispatch.PRIMARY_SUFFIXES,
        *dispatch.SECONDARY_SUFFIXES,
        *dispatch.UNSUPPORTED_SUFFIXES,
    )
    named = []
    for file in files:
        name = re.sub("(?<=[a-z])(?=[A-Z])", "_", PurePosixPath(file.name).name)
        stem = _SHARD.sub("", dataclasses.replace(file, name=name).stem)
        words = sorted(_SPLIT_WORD.finditer(stem), key=lambda word: word.lastgroup != "other")
        if words and file.suffix in suffixes:
            word = words[-1]
            pattern = f"{stem[: word.start()]}*{stem[word.end() :]}"
            named.append(_NamedFile(file, str(word.lastgroup), pattern))
    return named


def find_named_splits(directory: Path) -> list[str]:
    """Returns the names of a directory's tables that are named after a split."""
    named = _list_named_files(containers.list_inputs(directory)[0])
    return [x.file.name for x in named if x.priority == 0 and x.split != "other"]


def find_split_files(
    files: list[InputFile], origin: str, is_directory: bool
) -> dict[str, list[InputFile]] | None:
    """Returns the shards of "train" and of any "valid" and "test"; None if no split is named.

    The files of one graph share a name pattern, which excludes such files as `test_negatives.txt`.
    """
    named = _list_named_files(files)
    trains = [x for x in named if x.split == "train"]
    if not trains:
        return _find_unsplit_files(files, origin, is_directory)
    # `train.tsv` takes precedence over `train.json` and over `train_sample.tsv`.
    priority = min(x.priority for x in trains)
    patterns = {x.pattern for x in trains if x.priority == priority}
    patterns = next(({x} for x in ("*", "*2id") if x in patterns), patterns)

    def select_files(split: str) -> list[InputFile]:
        candidates = [x for x in named if x.split == split]
        matches = [x for x in candidates if x.pattern in patterns]
        best = min((abs(x.priority - priority) for x in matches), default=0)
        selected = [x.file for x in matches if abs(x.priority - priority) == best]
        rivals = selected or [
            x.file for x in candidates if x.priority <= priority and split != "other"
        ]
        is_sharded = all(_SHARD.search(x.stem) for x in selected) and _share_directory(selected)
        if rivals and not (len(selected) == 1 or (selected and is_sharded)):
            raise InputError(
                f"It is ambiguous which file of {origin} is the {split} split: "
                f"{format_fields([file.name for file in rivals])}. Keep one file per split, with "
                "one name pattern, such as train.tsv, valid.tsv and test.tsv. For an archive of "
                "several graphs, append the directory of one to the path."
            )
        return selected

    splits = {split: select_files(split) for split in ("train", "valid", "test")}
    missing = [split for split, shards in splits.items() if not shards]
    if missing and (others := select_files("other")):
        if len(missing) > 1:
            raise InputError(
                f"{others[0].origin} may be the valid or the test split. Rename it after one."
            )
        splits[missing[0]] = others
    return {split: shards for split, shards in splits.items() if shards}


def _share_directory(files: list[InputFile]) -> bool:
    return len({(PurePosixPath(file.name).parent, file.suffix) for file in files}) == 1


def _find_unsplit_files(
    files: list[InputFile], origin: str, is_directory: bool
) -> dict[str, list[InputFile]] | None:
    """Finds the parts that Spark writes, or the edges beside the nodes of KGX, Neo4j or Gephi."""
    tables = dispatch.list_tables(files)
    parts = [file for file in tables if _SHARD.fullmatch(file.stem)]
    if parts and _share_directory(parts):
        return {"train": parts}
    edges = [file for file in tables if _EDGE_FILE.search(file.stem)]
    if len(edges) == 1 and any(_NODE_FILE.search(file.stem) for file in tables):
        return {"train": edges}
    if not is_directory:
        return None
    raise InputError(
        f"{origin} has no train file, such as train.tsv; it contains "
        f"{format_fields([file.name for file in files])}. To split a single file, pass the path of "
        "that file."
    )
