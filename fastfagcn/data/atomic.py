"""Files and folders that appear whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

# A draft's name begins with this much of its file's, which leaves room for the rest in any file system.
_NAME_CHARACTERS = 50


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a name at which to make a file or a folder of files, and then move it to `path`.

    If the block fails or the process is killed, `path` stays as it was. An `OSError` names `path`.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(".partial", f".{target.name[:_NAME_CHARACTERS]}.", target.parent) as folder:
            draft = Path(folder, "draft")
            yield draft
            for file in draft.iterdir() if draft.is_dir() else [draft]:
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        # A library's own message names the draft, which the user has never heard of, or no file at all.
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise OSError(error.errno, f"cannot be written ({reason})", str(path)) from error


def remove_drafts(folder: Path, names: Iterable[str]) -> None:
    """Delete what killed processes left while `replacing` these files. Nobody may be writing one now."""
    stems = "|".join(re.escape(name[:_NAME_CHARACTERS]) for name in names)
    for draft in folder.glob(".*.partial"):
        if re.fullmatch(rf"\.({stems})\.\w+\.partial", draft.name):
            shutil.rmtree(draft, ignore_errors=True)
        elif re.fullmatch(r"\.[0-9a-f]{32}\.partial", draft.name) and draft.is_file():  # of version 0.1.0
            draft.unlink()
