import errno
import resource
from contextlib import contextmanager

import pandas as pd
import pytest

from fastfagcn.data import save_dataset
from fastfagcn.data.atomic import remove_drafts, replacing
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.data.writing import write_table


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "prepared"])
def test_a_failed_write_names_the_users_file(tmp_path, name):
    dataset = heterophilous_dataset(200)
    write, what = (write_table, pd.DataFrame(dataset.x)) if "." in name else (save_dataset, dataset)
    with pytest.raises(OSError, match="cannot be written") as caught, files_of_at_most(2000):
        write(what, tmp_path / name)
    assert caught.value.filename == str(tmp_path / name) and "partial" not in str(caught.value)
    assert not any(tmp_path.iterdir())


def test_a_failed_rename_keeps_its_kind_of_error(tmp_path):
    with pytest.raises(IsADirectoryError) as caught, replacing(tmp_path) as draft:
        draft.write_text("text")
    assert (caught.value.errno, caught.value.filename) == (errno.EISDIR, str(tmp_path))


def test_only_the_drafts_of_the_named_files_are_removed(tmp_path):
    (tmp_path / f".{'0a' * 16}.partial").write_text("left by version 0.1.0")
    (tmp_path / ".notes.partial").write_text("the user's own")
    with replacing(tmp_path / "other.csv") as other:
        other.write_text("kept")
        with pytest.raises(FileNotFoundError), replacing(tmp_path / "run.json") as draft:
            draft.write_text("removed")
            remove_drafts(tmp_path, ["run.json"])
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.partial", "other.csv"]
