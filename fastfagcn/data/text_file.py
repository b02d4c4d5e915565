"""Reads a text file, compressed or not, into memory."""

import bz2
import codecs
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastfagcn.data.errors import DataError, check_room, reading

MAX_LINE_BYTES = 1 << 24
# Parsing holds at least the text, the parser's copy of it, and the cells.
COPIES_OF_TEXT = 3

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def line_at(content: bytes | bytearray, offset: int) -> int:
    """The line, from 1, of the byte at `offset`."""
    return 1 + (content.count(b"\n", 0, offset) or content.count(b"\r", 0, offset))


def read_text_bytes(path: Path, check_start: Callable[[bytes], object] | None = None) -> bytearray:
    """The decompressed contents of a UTF-8 file, without a byte-order mark.

    `check_start` gets the first block, and may refuse the file before the rest is read.
    """
    content = bytearray()

    def error(offset: int, problem: str) -> DataError:
        return DataError(f"{path}, line {line_at(content, offset)}: {problem}")

    with reading(path), _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        check_room(path, COPIES_OF_TEXT * path.stat().st_size)
        # Block by block, so that a small archive of endless text is refused before it fills the memory.
        while block := file.read(MAX_LINE_BYTES):
            if len(block) == MAX_LINE_BYTES and b"\n" not in block and b"\r" not in block:
                raise error(len(content), f"is longer than {MAX_LINE_BYTES >> 20} MiB")
            check_room(path, COPIES_OF_TEXT * (len(content) + len(block)))
            if not content:
                block = block.removeprefix(codecs.BOM_UTF8)
                if check_start is not None:
                    check_start(block)
            content += block
    # UTF-16 and binary files can be valid UTF-8, but they hold zero bytes.
    fault = content.find(b"\0")
    try:
        content.decode()
    except UnicodeDecodeError as undecodable:
        fault = undecodable.start
    if fault >= 0:
        raise error(fault, 'is not UTF-8 text; from a spreadsheet, save it as "CSV UTF-8"')
    return content
