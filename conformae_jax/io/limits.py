"""The limits on an input, which `docs/data.md` lists, and their error messages."""

from conformae_jax.errors import InputError

MAX_LINE_BYTES = 16 << 20
MAX_LABEL_BYTES = 100_000
MAX_COLUMN_COUNT = 16_384
# Real graphs compress by a factor of 3 to 40.
MAX_EXPANSION_FACTOR = 100
MIN_EXPANSION_BYTES = 64 << 20


def format_line_length_error(location: str) -> str:
    """Returns the message for a line, or a row of several lines, above `MAX_LINE_BYTES`."""
    return (
        f"{location} exceeds the line length limit of {MAX_LINE_BYTES >> 20} MiB. Check for "
        "missing line breaks or an unclosed quote."
    )


def check_column_count(column_count: int, location: str) -> None:
    """Raises if `column_count` exceeds `MAX_COLUMN_COUNT`."""
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"{location} has {column_count:,} columns, above the column count limit of "
            f"{MAX_COLUMN_COUNT:,}. Remove the unused columns, or check for missing line breaks."
        )


def check_decompressed_size(size: int, stored_size: int, origin: str) -> None:
    """Raises if `size` bytes are too many for a file of `stored_size` bytes."""
    limit = max(MIN_EXPANSION_BYTES, MAX_EXPANSION_FACTOR * stored_size)
    if size > limit:
        raise InputError(
            f"{origin} exceeds the decompressed size limit of {limit >> 20:,} MiB "
            f"({MAX_EXPANSION_FACTOR} times its stored size, and at least "
            f"{MIN_EXPANSION_BYTES >> 20} MiB). If its contents are valid, pass them as "
            "uncompressed text."
        )
