"""The named data sets, with the entity names and known types that their publishers' files give."""

import collections
import dataclasses
import io
import json
import logging
import re
import tarfile
from collections.abc import Callable, Sequence

import pyarrow as pa

from conformae_jax.data.graph import Graph
from conformae_jax.datasets.downloads import fetch_file, find_local_copy
from conformae_jax.datasets.remotes import REMOTES
from conformae_jax.errors import InputError
from conformae_jax.io.annotations import Pairs, align_names, align_types
from conformae_jax.io.formats.delimited import TextFormat, read_delimited
from conformae_jax.io.formats.inputs import InputFile
from conformae_jax.io.indexing import index_graph

logger = logging.getLogger(__name__)

_SPLITS = ("train", "valid", "test")
# Model-labelled: the pinned edition of the groups lacks these, and the graph says that each
# `isa organism`.
_OTHER_LIVING_BEINGS = ("alga", "invertebrate", "rickettsia_or_chlamydia")


def _extract_splits(files: Sequence[bytes]) -> Sequence[bytes]:
    """Returns the text of train, valid and test, from one archive or from three files."""
    if len(files) > 1:
        return files
    with tarfile.open(fileobj=io.BytesIO(files[0]), mode="r|gz") as archive:
        members = {m.name: file.read() for m in archive if (file := archive.extractfile(m))}
    return [members[f"{split}.txt"] for split in _SPLITS]


def _split_lines(text: bytes, delimiter: str = "\t") -> list[list[str]]:
    return [line.split(delimiter) for line in text.decode().splitlines() if line]


def _parse_umls_groups(table: bytes) -> Pairs:
    rows = _split_lines(table, "|")
    pairs = [(re.sub(r"\W+", "_", name.lower()), group) for _, group, _, name in rows]
    return pairs + [(entity, "Living Beings") for entity in _OTHER_LIVING_BEINGS]


def _parse_synset_names(archive: bytes, *texts: bytes) -> Pairs:
    """Names each offset from the files that repeat the triples, line for line, with synsets."""
    offsets = b"".join(_extract_splits([archive])).decode().split()
    synsets = b"".join(texts).decode().split()
    del offsets[1::3], synsets[1::3]
    counts = collections.Counter(zip(offsets, synsets, strict=True))

    # An offset is unique only within a part of speech: the most frequent wins, then the noun.
    def get_precedence(pair: tuple[str, str]) -> tuple[int, int]:
        return counts[pair], -"nvasr".index(pair[1][-4])

    return dict(sorted(counts, key=get_precedence)).items()


def _parse_freebase_names(wikidata: bytes, fallback: bytes) -> Pairs:
    names = {entity: name.replace("_", " ") for entity, name in _split_lines(fallback)}
    records = json.loads(wikidata).items()
    # A record with no English label has its own id as the label.
    labels = {key: data["label"] for key, data in records if data["label"] != data["wikidata_id"]}
    return (names | labels).items()


def _parse_freebase_types(table: bytes) -> Pairs:
    return ((entity, f"/{key}") for entity, *keys in _split_lines(table) for key in keys if key)


def _parse_wikidata_types(memberships: bytes, descriptions: bytes) -> Pairs:
    labels = {type_id: data["label"] for type_id, data in json.loads(descriptions).items()}
    label_counts = collections.Counter(labels.values())
    unique = {
        type_id: label if label and label_counts[label] == 1 else f"{label} ({type_id})".strip()
        for type_id, label in labels.items()
    }
    members = json.loads(memberships).items()
    return ((entity, unique.get(key, key)) for entity, keys in members for key in keys)


# A function that parses (entity, value) pairs, and the files whose contents are its arguments.
_Annotation = tuple[Callable[..., Pairs], tuple[str, ...]]
_WN18RR_TEXT_FILES = tuple(f"wn18rr-text/{split}.txt" for split in _SPLITS)


@dataclasses.dataclass(frozen=True)
class _Dataset:
    files: tuple[str, ...]
    names: _Annotation | None = None
    types: _Annotation | None = None


DATASETS = {
    "umls": _Dataset(("umls.tar.gz",), types=(_parse_umls_groups, ("SemGroups.txt",))),
    "wn18rr": _Dataset(
        ("WN18RR.tar.gz",), names=(_parse_synset_names, ("WN18RR.tar.gz", *_WN18RR_TEXT_FILES))
    ),
    "fb15k-237": _Dataset(
        ("FB15k-237.tar.gz",),
        names=(_parse_freebase_names, ("entity2wikidata.json", "FB15k_mid2name.txt")),
        types=(_parse_freebase_types, ("entity2type.txt",)),
    ),
    "kinship": _Dataset(("kinship.tar.gz",)),
    "nations": _Dataset(("nations.tar.gz",)),
    "codex-s": _Dataset(
        tuple(f"codex-s/{split}.txt" for split in _SPLITS),
        types=(_parse_wikidata_types, ("codex-s/entity2types.json", "codex-s/types.json")),
    ),
}


def load_dataset(name: str) -> Graph:
    """Loads one of `DATASETS` with its published splits, downloading it the first time.

    Names and types are downloaded only together with the graph. So a cached graph needs no network
    access, and is loaded without them if their files are not cached too.
    """
    dataset = DATASETS[name]
    remotes = [REMOTES[file] for file in dataset.files]
    download = not all(map(find_local_copy, remotes))
    texts = _extract_splits([fetch_file(remote) for remote in remotes])
    graph = index_graph(dict(zip(_SPLITS, map(_parse_split, texts), strict=True)))
    names = _load_annotation(dataset.names, f"Entity names of {name}", download=download)
    types = _load_annotation(dataset.types, f"Known types of {name}", download=download)
    return dataclasses.replace(
        graph,
        names=None if names is None else align_names(names, graph.entities),
        types=None if types is None else align_types(types, graph.entities),
    )


def _parse_split(text: bytes) -> pa.Table:
    """Parses a split without dialect detection, as its checksum guarantees its format."""
    grid = read_delimited(InputFile.from_bytes(text, "the split"), TextFormat())
    names = ["subject", "relation", "object"]
    return pa.concat_tables(pa.Table.from_arrays(x.columns, names) for x in grid.read_batches(0, 3))


def _load_annotation(annotation: _Annotation | None, title: str, *, download: bool) -> Pairs | None:
    if annotation is None:
        return None
    parse, file_names = annotation
    try:
        files = [fetch_file(REMOTES[file], download=download) for file in file_names]
    except InputError as error:
        logger.log(logging.WARNING if download else logging.INFO, "%s omitted: %s", title, error)
        return None
    return parse(*files)
