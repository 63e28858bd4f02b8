"""Input files as streams of bytes or text, decompressed within the size limit."""

import bz2
import codecs
import contextlib
import dataclasses
import functools
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import pyarrow as pa

from conformae_jax.errors import InputError, suggest_near_matches
from conformae_jax.io.limits import check_decompressed_size

BLOCK_BYTES = 1 << 22
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)$")
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
# zipfile raises RuntimeError for an encrypted member and for an unsupported compression method,
# and ValueError for an invalid offset.
_READ_ERRORS = (
    *(OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError),
    *(zipfile.BadZipFile, tarfile.TarError),
)


def get_source_path(source: object) -> Path | None:
    """Returns `source` as a path, or None for data in memory."""
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def count_lines(data: bytes) -> int:
    """Counts the line feeds, several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


@contextlib.contextmanager
def report_read_errors(origin: str) -> Iterator[None]:
    """Converts an error of the file system or of a decompressor to an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {origin}: {str(cause)[:200]}.") from None


@dataclasses.dataclass(frozen=True)
class InputFile:
    """A file, a member of an archive or a sheet of a workbook, which can be read repeatedly.

    Attributes:
      origin: Its name in messages.
      name: Its path relative to its container.
      open_stored: Opens its stored, possibly compressed, bytes as a seekable stream.
      stored_size: The size of the outermost file, on which the decompressed size limit depends.
      is_sheet: Whether `name` is a sheet of the workbook that `open_stored` opens.
    """

    origin: str
    name: str
    open_stored: Callable[[], IO[bytes]]
    stored_size: int
    is_sheet: bool = False

    @classmethod
    def from_path(cls, path: Path) -> "InputFile":
        """Returns the file at `path`. A pipe is read into memory, as it cannot be reopened."""
        with report_read_errors(str(path)):
            if not path.exists():
                hint = suggest_near_matches(str(path), map(str, path.parent.glob("*")))
                raise InputError(f"There is no file {path}.{hint}")
            if path.is_file():
                return cls(str(path), path.name, lambda: path.open("rb"), path.stat().st_size)
            return cls.from_bytes(path.read_bytes(), str(path))

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> "InputFile":
        """Returns a file with the contents `data`."""
        return cls(origin, Path(origin).name, lambda: io.BytesIO(data), len(data))

    @property
    def suffix(self) -> str:
        """The extension in lower case, ignoring that of a compression format."""
        name = _COMPRESSION_SUFFIX.sub("", self.name.lower())
        return "" if self.is_sheet else PurePosixPath(name).suffix

    @property
    def stem(self) -> str:
        """The base name in lower case, without `suffix`."""
        name = _COMPRESSION_SUFFIX.sub("", PurePosixPath(self.name).name.lower())
        return name.removesuffix(self.suffix)

    @functools.cached_property
    def prefix(self) -> bytes:
        """The first 64 KiB of the contents, from which the format is detected."""
        with self.open_stream() as stream:
            return stream.read(1 << 16)

    @contextlib.contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        """Opens the decompressed contents for sequential reading."""
        with report_read_errors(self.origin), self.open_stored() as stream:
            yield self._decompressor(stream) if self._decompressor else stream

    def read_bytes(self) -> bytes:
        """Returns the decompressed contents."""
        with self.open_stream() as stream:
            return stream.read()

    def iterate_text(self, encoding: str) -> Iterator[bytes]:
        """Yields the text as UTF-8 blocks, with LF line endings and no byte order mark."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
        line_count, is_final = 0, False
        with self.open_stream() as stream:
            while not is_final:
                is_final = not (block := stream.read(BLOCK_BYTES))
                try:
                    text = decoder.decode(block, is_final).replace("\ufeff", "").encode()
                except UnicodeError as error:
                    line = line_count + block.count(b"\n", 0, getattr(error, "start", 0)) + 1
                    raise InputError(
                        f"{self.origin}, line {line}: the text is not {encoding}. Save it as "
                        "UTF-8, or set `encoding` (Windows programs often write cp1252 or utf-16)."
                    ) from None
                if (offset := text.find(b"\0")) >= 0:
                    line = line_count + text.count(b"\n", 0, offset) + 1
                    raise InputError(
                        f"{self.origin}, line {line}: a NUL character is invalid in {encoding} "
                        "text. Remove it or, if the file is UTF-16, set `encoding`."
                    )
                line_count += count_lines(text)
                yield text

    @functools.cached_property
    def _decompressor(self) -> Callable[[IO[bytes]], Any] | None:
        """The decompressor, if any. The size is checked first, in a pass that retains nothing."""
        with self.open_stored() as stored:
            magic = stored.read(10)
            stored.seek(0)
            for pattern, decompress in _DECOMPRESSORS.items():
                if re.match(pattern, magic):
                    stream, size = decompress(stored), 0
                    while block := stream.read(BLOCK_BYTES):
                        size += len(block)
                        check_decompressed_size(size, self.stored_size, self.origin)
                    return decompress
        return None
