"""Random graphs in random layouts, and mutations of them.

`FUZZ_SECONDS=600 pytest tests/io/test_properties.py -k mutat` fuzzes for ten minutes.
"""

import bz2
import collections
import contextlib
import faulthandler
import gzip
import io
import itertools
import json
import os
import random
import time

import pyarrow as pa
import pytest
from pyarrow import parquet

from conformae_jax.data.labels import ExistingLabels
from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError
from conformae_jax.io import annotations, tables
from conformae_jax.io.indexing import read_graph

HEADERS = [
    ("head", "relation", "tail"),
    ("Subject", "Predicate", "Object"),
    ("entity1", "rel", "entity2"),
    ("Source", "Type", "Target"),
    ("from", "edge_type", "to"),
    ("srcNodeId", "relationshipType", "dstNodeId"),
    (":START_ID", ":TYPE", ":END_ID"),
    ("head_id:token", "relation_id:token", "tail_id:token"),
    ("protein1", "interaction", "protein2"),
    ("~from", "~label", "~to"),
]
EXTRA_COLUMNS = {
    "source": lambda rng, row: f"report {rng.randrange(3)}",
    "weight": lambda rng, row: f"0.{rng.randrange(1, 99)}",
    "start": lambda rng, row: str(1990 + rng.randrange(9)),
    "end": lambda rng, row: str(1995 + rng.randrange(9)),
    "edge_id": lambda rng, row: f"edge-{row}",
    "created": lambda rng, row: f"2020-01-1{rng.randrange(9)}",
    "comment": lambda rng, row: rng.choice(["", "checked, twice", 'a 5" disk', "two\nlines"]),
}
ENTITY_FORMATS = ["n{}", "Ward {}, East", "EX:{:04}", "Zoë;{}", '{} "old"', "{}"]
TRUTH_LABELS = [("1", "0"), ("1", "-1"), ("True", "False"), ("yes", "no")]
TOKENS = [
    *(
        b'"',
        b'""',
        b",",
        b";",
        b"\t",
        b"|",
        b" ",
        b"\n",
        b"\r",
        b"\n\n",
        b"#",
        b"# ",
        b"\0",
        b"\xff",
    ),
    *(
        b"head",
        b"tail",
        b"label",
        b"source_type",
        b"target_name",
        b"_id",
        b"0",
        b"1",
        b"-1",
        b"0.5",
    ),
    *(b"1e999", b"?", b"<a:b>", b"_:b", b"{}", b"[", b"null", b"```\n", b"sep=;\n", b"0,1,2\n"),
    *(
        "²".encode(),
        "٣".encode(),
        "\ufeff".encode(),
        "\u2028".encode(),
        b"\\ud800",
        b"\x1c",
        b"Total",
    ),
]


def generate_graph(rng):
    """Returns triples whose relations recur, and are fewer than the subjects and the objects."""
    while True:
        entity_format, entity_count = rng.choice(ENTITY_FORMATS), rng.choice([4, 12, 40, 300])
        relation_format = "{}" if entity_format == "{}" else "link_{}"
        relation_count, offset = rng.choice([1, 2, 5]), rng.choice([0, 0, entity_count])
        triples = dict.fromkeys(
            (
                entity_format.format(rng.randrange(entity_count)),
                relation_format.format(rng.randrange(relation_count)),
                entity_format.format(offset + rng.randrange(entity_count)),
            )
            for _ in range(rng.choice([3, 8, 30, 250]))
        )
        subjects, relations, objects = (len(set(column)) for column in zip(*triples, strict=True))
        if relations < min(subjects, objects):
            return list(triples)


def generate_layout(rng, files, facts):
    """Returns the contents of each file by name, and the path to read."""
    syntax = rng.choice(["text"] * 6 + ["parquet", "jsonl", "xlsx"])
    has_header = syntax in ("parquet", "jsonl") or rng.random() < 0.6
    header, rows = list(rng.choice(HEADERS)), [list(triple) for triple in facts]
    extras = rng.sample(sorted(EXTRA_COLUMNS), rng.choice([0, 0, 1, 3])) if has_header else []
    extras = [name for name in extras if name not in map(str.lower, header)]
    has_truth = rng.random() < 0.25
    if has_truth:
        true, false = rng.choice(TRUTH_LABELS)
        negatives = {(s, r, rng.choice(facts)[2]) for s, r, _ in facts[::2]} - set(facts)
        rows = [[*row, true] for row in rows] + [[*row, false] for row in sorted(negatives)]
        header.append(rng.choice(["is_true", "truth", "y", "flag"]))
    header += extras
    rows = [[*x, *(EXTRA_COLUMNS[name](rng, i) for name in extras)] for i, x in enumerate(rows)]
    order = rng.sample(range(len(header)), len(header))
    if not has_header:
        order = [*rng.choice([(0, 1, 2), (0, 1, 2), (0, 2, 1)]), *range(3, len(header))]
    header, *rows = ([row[index] for index in order] for row in (header, *rows))
    delimiter, end = rng.choice(",;\t|"), rng.choice(["\n", "\r\n"])
    preamble = rng.choice(["", "", "\ufeff", "# exported graph\n", "Links\n\n"])
    compress = rng.choice([bytes, bytes, gzip.compress, bz2.compress])

    def serialize(body, keep_header=True):
        lines = [header, *body] if has_header and (keep_header or syntax != "text") else body
        if syntax == "xlsx":
            return files.build_workbook({"Sheet1": lines})
        if syntax == "jsonl":
            return compress(files.format_json_lines(lines).encode())
        if syntax == "text":
            return compress((preamble + files.format_text(lines, delimiter, end)).encode())
        file = io.BytesIO()
        parquet.write_table(pa.table(list(map(list, zip(*body, strict=True))), header), file)
        return file.getvalue()

    suffix = rng.choice(["csv", "txt"]) if syntax == "text" else syntax
    if len(facts) < 20 or rng.random() < 0.6:
        return {f"graph.{suffix}": serialize(rows)}, f"graph.{suffix}"
    members = {
        f"kg/train.{suffix}": serialize(rows[4:]),
        f"kg/dev.{suffix}": serialize(rows[:1], rng.random() < 0.5),
        f"kg/test.{suffix}": serialize(rows[1:4], rng.random() < 0.5),
    }
    return (
        (members, "kg") if rng.random() < 0.5 else ({"kg.zip": files.build_zip(members)}, "kg.zip")
    )


def test_a_random_layout_gives_the_same_graph_or_an_input_error(files, write, tmp_path, read_facts):
    outcomes, case_count = collections.Counter(), int(os.environ.get("LAYOUT_COUNT", 150))
    for seed in range(case_count):
        rng = random.Random(seed)
        facts = generate_graph(rng)
        contents, path = generate_layout(rng, files, facts)
        for name, data in contents.items():
            write(data, f"{seed}/{name}")
        try:
            assert read_facts(tmp_path / str(seed) / path) == set(facts), f"seed {seed}"
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
    print(dict(outcomes))
    assert outcomes["read"] > 0.75 * case_count


def generate_seed_file(rng, files):
    facts = generate_graph(rng)[:12]
    iris = [[f"<ex:{abs(sum(map(ord, label)))}>" for label in triple] for triple in facts]
    typed_header = ("source_type", "source_id", "relation", "target_type", "target_id", "label")
    others = {
        "a.nt": "".join(" ".join(row) + " .\n" for row in [*iris, [*iris[0][:2], '"text"@en']]),
        "a.tsv": files.format_text([("?s", "?p", "?o"), *iris], "\t"),
        "typed.csv": files.format_text(
            [typed_header, *(("a", s, r, "b", o, 1) for s, r, o in facts)]
        ),
        "apoc.csv": "_id,_labels,name,_start,_end,_type\n0,:A,x,,,\n1,:A,y,,,\n,,,0,1,R\n",
        "edges.txt": "# nodes\n" + "".join(f"{i} {i * 2} 0.{i}\n" for i in range(6)),
        "a.json": json.dumps({"links": [{"source": s, "target": o} for s, _, o in facts]}),
        "features.csv": "entity;mass;year\nn0;1,5;1990\nn1;1.234,5;\nn2;NA;2001\n",
        "texts.csv": 'entity,text\nn0,"one, two\nthree"\nn1,four\n',
    }
    if rng.random() < 0.4:
        name = rng.choice(sorted(others))
        return name, others[name].encode()
    contents, _ = generate_layout(rng, files, facts)
    name, data = next(iter(contents.items()))
    for decompress in (gzip.decompress, bz2.decompress) if rng.random() < 0.9 else ():
        with contextlib.suppress(OSError):
            data = decompress(data)
    return name, data


def mutate_bytes(rng, data):
    for _ in range(rng.choice([1, 1, 2, 4, 8])):
        start = rng.randrange(min(len(data), rng.choice([40, len(data) + 1])) + 1)
        end, lines = start + rng.choice([0, 1, 1, 5, 40]), data.split(b"\n")
        token = rng.choice(TOKENS)
        data = rng.choice(
            [
                data[:start] + token + data[end:],
                data[:start] + token + data[end:],
                data[:start] + data[end:],
                data[:end] + data[start:],
                data[:end],
                data.replace(data[start:end] or token, rng.choice([token, b""])),
                b"\n".join(rng.sample(lines, len(lines))),
                b"\n".join(line + token for line in lines),
            ]
        )
    return data


def test_a_mutated_file_raises_only_a_short_input_error(files, write):
    entities = ("n0", "n1", "n2", "0", "1")
    labels = ExistingLabels(entities, ["link_0"])
    dialects = [Dialect()] * 5 + [Dialect(header=True), Dialect(header=False)]
    dialects += [
        Dialect(columns=("1", "3", "2")),
        Dialect(delimiter=" "),
        Dialect(truth_column="3"),
    ]
    readers = [
        lambda path, dialect: list(tables.iterate_triple_batches(path, dialect, labels)),
        lambda path, dialect: tables.read_queries(path, dialect, labels),
        lambda path, dialect: tables.read_labels(path, dialect, labels),
        lambda path, dialect: annotations.read_texts(path, entities, dialect),
        lambda path, dialect: annotations.read_types(path, entities, dialect),
        lambda path, dialect: annotations.read_features(path, entities, dialect),
    ]
    deadline = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0))
    failures, first_seed = {}, int(os.environ.get("FUZZ_SEED", 0))
    for seed in itertools.count(first_seed):
        if seed >= first_seed + 150 and time.monotonic() > deadline:
            break
        rng = random.Random(seed)
        name, data = generate_seed_file(rng, files)
        path = write(mutate_bytes(rng, data), name)
        faulthandler.dump_traceback_later(120, exit=True, file=2)
        for read in (read_graph, rng.choice(readers)):
            try:
                read(path, rng.choice(dialects))
            except InputError as error:
                assert len(str(error)) < 2_000, f"seed {seed}"
            except Exception as error:
                frame = pytest.ExceptionInfo.from_current().traceback[-1]
                failures.setdefault(f"{frame.path}:{frame.lineno + 1}", f"seed {seed}: {error!r}")
        faulthandler.cancel_dump_traceback_later()
    print(f"{seed - first_seed} files")
    assert not failures, "\n".join(f"{key} {value[:200]}" for key, value in failures.items())
