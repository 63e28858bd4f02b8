"""The id maps of OpenKE and LibKGE, whose splits have integer ids in place of labels."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError
from conformae_jax.io.formats import delimited, raw_tables
from conformae_jax.io.formats.inputs import InputFile


@dataclasses.dataclass(frozen=True)
class IdMap:
    """The label of each id, read from `origin`."""

    origin: str
    labels: dict[str, str]

    def decode_ids(self, ids: pa.ChunkedArray, origin: str) -> pa.ChunkedArray:
        """Returns the label of each of `ids`, which `origin` contains."""
        indices = pc.index_in(ids, raw_tables.build_string_array(self.labels))
        if indices.null_count:
            missing = ids.filter(pc.is_null(indices))[0].as_py()[:40]
            raise InputError(f"{origin} has the id {missing!r}, which {self.origin} lacks.")
        return pa.chunked_array([raw_tables.build_string_array(self.labels.values())]).take(indices)


def is_openke_split(file: InputFile) -> bool:
    """Returns whether `file` is named as OpenKE's splits, whose rows are head, tail, relation."""
    return bool(re.fullmatch("(train|valid|test|triple)2id", file.stem))


def read_id_maps(
    train: InputFile, files: Sequence[InputFile], dialect: Dialect
) -> tuple[IdMap | None, IdMap | None]:
    """Returns the maps of entities and of relations beside `train`, if its format has them."""
    is_openke = is_openke_split(train)
    if not is_openke and train.suffix != ".del":
        return None, None
    directory = PurePosixPath(train.name).parent
    siblings = {x.stem: x for x in files if PurePosixPath(x.name).parent == directory}
    stems = [f"{kind}2id" if is_openke else f"{kind}_ids" for kind in ("entity", "relation")]
    entities, relations = (
        _read_id_map(siblings[stem], is_openke, dialect) if stem in siblings else None
        for stem in stems
    )
    return entities, relations


def _read_id_map(file: InputFile, is_id_last: bool, dialect: Dialect) -> IdMap:
    """Reads lines of a label and an id. The delimiter is any whitespace, which a label may have."""
    label, id_ = r"(?P<label>[^\t]*[^\s])", r"(?P<id>\d+)"
    pattern = re.compile(rf"{label}\s+{id_}" if is_id_last else rf"{id_}\s+{label}")
    labels: dict[str, str] = {}
    text_format = delimited.TextFormat(encoding=dialect.encoding)
    for first_line, chunk in delimited.iterate_chunks(file, text_format):
        for number, line in enumerate(map(str.strip, chunk.decode().split("\n")), first_line):
            if not line or (not labels and line.isdecimal()):  # OpenKE starts with the count.
                continue
            match = pattern.fullmatch(line)
            if not match or labels.setdefault(match["id"], match["label"]) != match["label"]:
                layout = "a label and then its own id" if is_id_last else "a new id and its label"
                raise InputError(f"{file.origin}, line {number}: expected {layout}: {line[:80]!r}.")
    if len(set(labels.values())) < len(labels):
        raise InputError(f"{file.origin} gives two ids the same label, which would merge them.")
    return IdMap(file.origin, labels)
