"""A column that gives away the label or the split is refused, and a strong feature is not."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.data import DataError, load_dataset, save_dataset
from fastfagcn.data.leaks import refuse_leaks
from fastfagcn.data.options import TableOptions

ROWS = np.arange(600)
NOISE = np.random.default_rng(0).random(len(ROWS))


@pytest.fixture
def judge(load):
    def run(columns, **options):
        dataset = load("0,1\n", pd.DataFrame(columns).to_csv(index_label="id"), **options)
        refuse_leaks(dataset, TableOptions(**options))
        return dataset

    return run


def words(numbers):
    return pd.Series(numbers).map("w{:.0f}".format, na_action="ignore")


@pytest.mark.parametrize(
    "classes, rows, copy",
    [
        (2, 20, lambda y: 5 - y),
        (3, 21, words),
        (3, 40, lambda y: np.where(ROWS < 5, np.nan, y)),
        (3, 40, lambda y: words(np.where(ROWS < 5, np.nan, y))),
        (3, 40, lambda y: np.where(y, y, np.nan)),
        (2, 20, lambda y: np.where(y, NOISE, np.nan)),
        (2, 20, lambda y: words(np.where(y, ROWS % 3, np.nan))),
        (3, 600, lambda y: y + NOISE),
        (3, 600, lambda y: words(ROWS % 60)),
    ],
)
def test_a_column_that_gives_the_label_away(judge, classes, rows, copy):
    y = ROWS % classes
    frame = pd.DataFrame({"label": y, "f": NOISE[::-1], "leak": copy(y)})[:rows]
    with pytest.raises(DataError, match=r"column 'leak': is a copy of the label.* --ignore.* --features"):
        judge(frame)
    assert judge(frame, ignore=["leak"]).feature_names == ["f"]
    assert judge(frame, features=["leak"]).num_features


def test_columns_that_give_it_away_together(judge):
    frame = pd.get_dummies(ROWS % 3, prefix="is").assign(label=ROWS % 3)
    with pytest.raises(DataError, match="column 'is_0', 'is_1', 'is_2': is a copy"):
        judge(frame)
    assert judge(frame[["label", "is_1"]]).num_features == 1


@settings(max_examples=40)
@given(st.integers(0, 9999), st.sampled_from([20, 60, 250, 2000]), st.sampled_from([0.02, 0.2, 0.5]))
def test_strong_features_and_rare_classes_are_no_leak(judge, seed, count, share):
    rng = np.random.default_rng(seed)
    y = rng.permutation(count) < max(share * count, 1)
    columns = {f"f{k}": 3 * y + rng.normal(size=count) for k in range(20)}
    columns["gaps"] = np.where(rng.random(count) < 0.5, np.nan, columns["f0"])
    columns["nearly"] = y ^ (np.arange(count) == 7)
    columns["town"] = words(rng.integers(count // 3, size=count))
    assert judge({"label": y, **columns}).num_features > 22


@pytest.mark.parametrize(
    "columns",
    [
        {"is_train": ROWS % 4 > 0},
        {"inTest": 1 * (ROWS % 4 == 0)},
        {"train_mask": np.where(ROWS % 4, "yes", "no")},
        {"Train": ROWS % 3 == 0, "Val": ROWS % 3 == 1},
        {"set": np.array(["Train", "valid", "test", ""])[ROWS % 4]},
    ],
)
def test_a_split_under_another_name(judge, columns):
    with pytest.raises(DataError, match=f"column '{next(iter(columns))}'.*: looks like a split.* 'split'"):
        judge({"label": NOISE < 0.5, **columns})
    assert judge({"label": NOISE < 0.5, **columns}, features=list(columns)).num_features


@pytest.mark.parametrize(
    "columns",
    [{"train": ROWS % 5}, {"is_valid": ROWS % 2}, {"by": np.array(["train", "bus", "test"])[ROWS % 3]}],
)
def test_other_trains_and_tests(judge, columns):
    assert judge({"label": NOISE < 0.5, **columns}).num_features


def test_a_table_without_labels_has_nothing_to_give_away(judge):
    assert judge({"f": NOISE}).num_features == 1


def test_a_column_with_the_labels_of_the_training_rows_alone(judge):
    y, is_training = ROWS % 3, NOISE < 0.6
    columns = {
        "label": y,
        "split": np.where(is_training, "train", "test"),
        "known": np.where(is_training, y, -1),
    }
    with pytest.raises(DataError, match="'known': is a copy of the label"):
        judge(columns)


def test_a_prepared_table_can_insist_on_a_column_of_categories(judge, tmp_path):
    names = ["noise", "kind"]
    save_dataset(
        judge({"label": ROWS % 3, "noise": NOISE, "kind": words(ROWS % 3)}, features=names), tmp_path / "p"
    )
    with pytest.raises(
        DataError, match="read its table again with --ignore, or insist on it with --features"
    ):
        refuse_leaks(load_dataset(tmp_path / "p"), TableOptions())
    assert load_dataset(tmp_path / "p", features=names).num_features == 4
