"""Spreadsheet workbooks, through the optional python-calamine."""

import contextlib
import dataclasses
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from conformae_jax.errors import InputError
from conformae_jax.io import limits
from conformae_jax.io.formats.inputs import BLOCK_BYTES, InputFile, report_read_errors
from conformae_jax.io.formats.raw_tables import Grid, build_row_grid, format_field

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# A lower bound on the memory of each cell, empty or not, in the bounding rectangle of a sheet.
_MIN_CELL_BYTES = 8


def is_workbook(file: InputFile) -> bool:
    """Returns whether `file` is a workbook. Some programs name a TSV `.xls`."""
    if file.prefix.startswith(b"PK\x03\x04"):
        return file.suffix in WORKBOOK_SUFFIXES or b"[Content_Types].xml" in file.prefix[:64]
    return file.suffix in WORKBOOK_SUFFIXES and file.prefix.startswith(b"\xd0\xcf\x11\xe0")


def list_sheets(file: InputFile) -> list[InputFile]:
    """Returns the visible sheets that have cells."""
    with _open_workbook(file) as workbook:
        import python_calamine

        names = [
            sheet.name
            for sheet in workbook.sheets_metadata
            if sheet.visible == python_calamine.SheetVisibleEnum.Visible
            and sheet.typ == python_calamine.SheetTypeEnum.WorkSheet
        ]
        if len(names) > 1:
            names = [name for name in names if _load_sheet(workbook, name).height]
    return [
        dataclasses.replace(file, origin=f"{file.origin}/{name}", name=name, is_sheet=True)
        for name in names
    ]


def read_sheet(file: InputFile) -> Grid:
    """Returns the grid of a sheet. A formula has its cached value, and an error value is empty."""
    with _open_workbook(file) as workbook:
        cells = _load_sheet(workbook, file.name).to_python(skip_empty_area=False)
    rows = ((number, list(map(format_field, row))) for number, row in enumerate(cells, 1))
    grid = build_row_grid(file.origin, "workbook", [row for row in rows if "".join(row[1]).strip()])
    return dataclasses.replace(grid, is_typed_in=True)


def _load_sheet(workbook: Any, name: str) -> Any:
    return workbook.get_sheet_by_name(name, load_merged_cells=False)


@contextlib.contextmanager
def _open_workbook(file: InputFile) -> Iterator[Any]:
    try:
        import python_calamine
    except ImportError:
        raise InputError(
            f"Reading {file.origin} needs the Excel extra: pip install 'conformae-jax[excel]'."
        ) from None
    data = file.read_bytes()
    if not file.is_sheet and data.startswith(b"PK"):
        with report_read_errors(file.origin), zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_size(archive, file)
    try:
        yield python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
    except python_calamine.CalamineError as error:
        raise InputError(f"Cannot read {file.origin} as a workbook: {str(error)[:200]}") from None


def _check_size(archive: zipfile.ZipFile, file: InputFile) -> None:
    """Applies the size limit to the XML and to each sheet's rectangle, which calamine allocates."""
    size = sum(member.file_size for member in archive.infolist())
    limits.check_decompressed_size(size, file.stored_size, file.origin)
    for name in archive.namelist():
        if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
            continue
        row_count, column_count, stream = 0, 0, archive.open(name)
        while block := stream.read(BLOCK_BYTES):
            # A cell that has only a style closes its own tag, and is not allocated.
            cells = re.findall(rb'c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>', block)
            row_count = max([row_count, *(int(row) for _, row in cells)])
            column_count = max([column_count, *map(_parse_column, {x for x, _ in cells})])
        size = row_count * column_count * _MIN_CELL_BYTES
        origin = f"{file.origin}, with a sheet of {row_count:,} rows and {column_count:,} columns,"
        limits.check_decompressed_size(size, file.stored_size, origin)


def _parse_column(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))
