import csv
import io
import json
import random
import tarfile
import zipfile
from xml.sax.saxutils import escape

import pytest

from conformae_jax.data.options import Dialect
from conformae_jax.io.indexing import read_graph

SPREADSHEET_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
RELATIONSHIP_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


class FileBuilder:
    """Generates triples, and serializes rows in each supported format."""

    @staticmethod
    def generate_triples(count=30, entity_count=10, relation_count=3, seed=0):
        rng = random.Random(seed)
        entities = [f"site {chr(97 + i % 26)}{i // 26 or ''}x" for i in range(entity_count)]
        relations = ["feeds", "drains", "borders", "supplies", "shades"][:relation_count]
        triples = {}
        while len(triples) < count:
            subject, object_ = rng.sample(entities, 2)
            triples[subject, relations[len(triples) % relation_count], object_] = None
        return list(triples)

    @staticmethod
    def format_text(rows, delimiter=",", end="\n", **options):
        file = io.StringIO()
        csv.writer(file, delimiter=delimiter, lineterminator=end, **options).writerows(rows)
        return file.getvalue()

    @staticmethod
    def format_json_lines(rows):
        header, *body = rows
        return "".join(json.dumps(dict(zip(header, row, strict=False))) + "\n" for row in body)

    @staticmethod
    def build_zip(members):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, contents in members.items():
                archive.writestr(name, contents)
        return file.getvalue()

    @staticmethod
    def build_tar(members, compression="gz"):
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode=f"w:{compression}") as archive:
            for name, text in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(text.encode())
                archive.addfile(info, io.BytesIO(text.encode()))
        return file.getvalue()

    @classmethod
    def build_workbook(cls, sheets, extra_cells=""):
        def format_cell(column, row, value):
            reference = f"{chr(65 + column)}{row}"
            if isinstance(value, str):
                return f'<c r="{reference}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
            return f'<c r="{reference}"><v>{value}</v></c>'

        members, entries, relationships = {}, "", ""
        for number, (name, rows) in enumerate(sheets.items(), 1):
            cells = "".join(
                f'<row r="{i}">{"".join(format_cell(j, i, x) for j, x in enumerate(row))}</row>'
                for i, row in enumerate(rows, 1)
            )
            members[f"xl/worksheets/sheet{number}.xml"] = (
                f'<worksheet xmlns="{SPREADSHEET_NAMESPACE}"><sheetData>{cells}{extra_cells}'
                "</sheetData></worksheet>"
            )
            entries += f'<sheet name="{name}" sheetId="{number}" r:id="rId{number}"/>'
            relationships += (
                f'<Relationship Id="rId{number}" Type="{RELATIONSHIP_NAMESPACE}/worksheet" '
                f'Target="worksheets/sheet{number}.xml"/>'
            )
        members["xl/workbook.xml"] = (
            f'<workbook xmlns="{SPREADSHEET_NAMESPACE}" xmlns:r="{RELATIONSHIP_NAMESPACE}">'
            f"<sheets>{entries}</sheets></workbook>"
        )
        members["xl/_rels/workbook.xml.rels"] = f"<Relationships>{relationships}</Relationships>"
        members["_rels/.rels"] = (
            f'<Relationships><Relationship Id="rId1" Type="{RELATIONSHIP_NAMESPACE}/'
            'officeDocument" Target="xl/workbook.xml"/></Relationships>'
        )
        return cls.build_zip(members)


@pytest.fixture(scope="session")
def files():
    return FileBuilder


@pytest.fixture
def read_facts(labelled):
    """Reads a graph without splitting it, and returns its facts as a set of labels."""

    def _read_facts(source, **dialect):
        graph = read_graph(source, Dialect(**dialect))
        return set(labelled(graph, graph.facts))

    return _read_facts
