"""Lists the files of a directory, the members of an archive and the sheets of a workbook."""

import functools
import io
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from conformae_jax.errors import InputError
from conformae_jax.io.formats import workbooks
from conformae_jax.io.formats.inputs import InputFile, report_read_errors
from conformae_jax.io.formats.raw_tables import format_fields
from conformae_jax.io.limits import check_decompressed_size


def list_inputs(path: Path) -> tuple[list[InputFile], bool]:
    """Returns the files at `path`, and whether it is a container and not a single file.

    A path may continue inside a container, as `graphs.zip/small` or `book.xlsx/Edges` does.
    """
    with report_read_errors(str(path)):
        if path.is_dir():
            entries = sorted(path.glob("[!.~]*"))
            return [InputFile.from_path(entry) for entry in entries if entry.is_file()], True
        outer_path = next((parent for parent in path.parents if parent.is_file()), path)
    file = InputFile.from_path(outer_path)
    members = list_members(file)
    if outer_path == path:
        return ([file], False) if members is None else (members, True)
    name = path.relative_to(outer_path).as_posix()
    matches = [member for member in members or () if f"{member.name}/".startswith(f"{name}/")]
    if not matches:
        names = format_fields([member.name for member in members or ()])
        raise InputError(f"{outer_path} has no member {name!r}; its members are {names}.")
    return matches, matches[0].name != name


def list_members(file: InputFile) -> list[InputFile] | None:
    """Returns the members of an archive or the sheets of a workbook; None for any other file."""
    if file.is_sheet:
        return None
    if workbooks.is_workbook(file):
        return workbooks.list_sheets(file)
    with report_read_errors(file.origin):
        if file.prefix.startswith((b"PK\x03\x04", b"PK\x05\x06")) or file.suffix == ".zip":
            with file.open_stored() as stream, zipfile.ZipFile(stream) as zip_archive:
                sizes = {x.filename: x.file_size for x in zip_archive.infolist() if not x.is_dir()}
            read_member = _read_zip_member
        elif file.prefix[257:263] in (b"ustar\0", b"ustar ") or file.suffix in (".tar", ".tgz"):
            with file.open_stream() as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
                sizes = {member.name: member.size for member in archive if member.isfile()}
            read_member = _read_tar_member
        else:
            return None
    check_decompressed_size(sum(sizes.values()), file.stored_size, file.origin)
    return [_build_member(file, name, read_member) for name in sorted(sizes) if _is_visible(name)]


def _is_visible(name: str) -> bool:
    """Returns False for the metadata that macOS and editors add, such as `__MACOSX/._train.tsv`."""
    return not any(part.startswith((".", "~", "__MACOSX")) for part in PurePosixPath(name).parts)


def _build_member(
    archive: InputFile, name: str, read_member: Callable[[InputFile, str], bytes]
) -> InputFile:
    read_once = functools.cache(lambda: read_member(archive, name))
    path = PurePosixPath(name.replace("\\", "/")).as_posix()
    origin = f"{archive.origin}/{path}"
    return InputFile(origin, path, lambda: io.BytesIO(read_once()), archive.stored_size)


def _read_zip_member(file: InputFile, name: str) -> bytes:
    with file.open_stored() as stream, zipfile.ZipFile(stream) as archive:
        # With a size, zipfile does not decompress past what the directory declares.
        return archive.open(name).read(archive.getinfo(name).file_size + 1)


def _read_tar_member(file: InputFile, name: str) -> bytes:
    data = b""
    with file.open_stream() as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        # Of several members with one name, the last is the current version.
        for member in archive:
            if member.name == name and member.isfile() and (reader := archive.extractfile(member)):
                data = reader.read()
    return data
