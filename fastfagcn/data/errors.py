"""The one error that readers raise."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from lzma import LZMAError
from tokenize import TokenError


class DataError(ValueError):
    """Data that cannot be used. The message names the file and the place."""


_DAMAGE = (
    EOFError,
    LZMAError,
    NotImplementedError,
    OverflowError,
    RecursionError,
    TokenError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Put the name of `source` in front of whatever the libraries say about it."""
    try:
        yield
    except DataError:
        raise
    except MemoryError as error:
        raise DataError(f"{source}: does not fit in memory ({error})") from error
    except (OSError, *_DAMAGE) as error:
        reason = getattr(error, "strerror", None) or f"truncated, damaged or in another format ({error})"
        raise DataError(f"{source}: {reason}") from error
