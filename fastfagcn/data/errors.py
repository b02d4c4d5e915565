"""The one error that readers raise, and the one warning."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from lzma import LZMAError
from tokenize import TokenError

from fastfagcn.host_memory import format_bytes, host_memory


class DataError(ValueError):
    """Data that cannot be used. The message names the file and the place."""


class DataWarning(UserWarning):
    """New data differs from what a model was trained on, in a way that may spoil its predictions."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


_DAMAGED_ARCHIVE = (EOFError, LZMAError, NotImplementedError, zipfile.BadZipFile, zlib.error)
_DAMAGED_CONTENT = (OverflowError, RecursionError, TokenError, ValueError)


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Put the name of `source` in front of whatever the libraries say about it."""
    try:
        yield
    except DataError:
        raise
    except MemoryError as error:
        raise DataError(f"{source}: does not fit in memory ({error})") from error
    except (OSError, *_DAMAGED_ARCHIVE, *_DAMAGED_CONTENT) as error:
        # Libraries quote the damaged bytes, line breaks and all.
        detail = "".join(c if c.isprintable() else " " for c in str(error)[:300]).strip()
        reason = getattr(error, "strerror", None) or f"truncated, damaged or in another format ({detail})"
        raise DataError(f"{source}: {reason}") from error


_demands: ContextVar[list[int]] = ContextVar("demands")


@contextmanager
def memory_demands() -> Iterator[list[int]]:
    """Collect the bytes that each step of reading in the block expects to take."""
    token = _demands.set([])
    try:
        yield _demands.get()
    finally:
        _demands.reset(token)


def check_room(where: object, needed: int) -> None:
    """A small file can expand to any size, and the system kills a process that fills the memory."""
    _demands.get([]).append(needed)
    if needed > (available := host_memory()):
        raise DataError(
            f"{where}: does not fit in memory (reading it takes about {format_bytes(needed)} "
            f"of {format_bytes(available)})"
        )


def shown(text: object) -> str:
    """A user's text for a message: quoted, on one line, and not too long."""
    text = str(text)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def some_of(names: Sequence[str]) -> str:
    rest = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(shown, names[:8])) + rest or "none"
