from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy import sparse

import fastfagcn as ff
from fastfagcn.data import DataError, Split, load_dataset
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.splits import choose_metric, split_of_run

NONE = np.empty(0, np.int64)


def ranges(*bounds):
    return Split(*(np.arange(start, stop) for start, stop in pairwise(bounds)))


def test_run_k_takes_public_split_k_unless_told_to_stratify(small):
    small.splits = [ranges(0, 40, 80, 120), ranges(0, 8, 16, 24)]
    assert [len(split_of_run(small, ff.Settings(), run).train) for run in range(3)] == [40, 8, 40]
    assert list(map(len, split_of_run(small, ff.Settings(split="stratified"), 0))) == [72, 24, 24]


def test_unlabelled_nodes_leave_the_split(small):
    small.splits = [ranges(0, 40, 80, 120)]
    small.y[::3] = -1
    assert all(
        (small.y[part] >= 0).all() and len(part)
        for part in split_of_run(load_dataset(small), ff.Settings(), 0)
    )


def test_missing_validation_nodes_come_from_the_training_nodes_only(small):
    small.splits = [ranges(0, 80, 80, 120)]
    split = split_of_run(small, ff.Settings(), 0)
    assert len(split.val) == 16
    assert sorted([*split.train, *split.val]) == list(range(80)) and list(split.test) == list(range(80, 120))


def test_a_split_without_test_nodes_has_no_test_score(small):
    small.splits = [ranges(0, 80, 120, 120)]
    result = ff.train(small, model="fagcn", epochs=2)
    assert result.runs[0].test is result.test_mean is result.test_std is None


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_matrix, sparse.coo_array])
def test_a_data_set_built_by_hand_may_have_other_types(small, store):
    other = replace(small, x=store(small.x.astype(float)), y=small.y.astype(np.int32))
    assert ff.train(other, model="fagcn", epochs=2).runs == ff.train(small, model="fagcn", epochs=2).runs


def test_roc_auc_is_chosen_for_two_classes_where_it_is_defined(small):
    assert choose_metric(small, ff.Settings()) == "accuracy"
    two = replace(small, y=small.y % 2, class_names=[])
    assert choose_metric(two, ff.Settings()) == "roc_auc"
    assert choose_metric(two, ff.Settings(metric="accuracy")) == "accuracy"
    two.splits = [Split(np.arange(10), np.array([10, 11]), np.array([12, 14]))]
    assert choose_metric(two, ff.Settings()) == "accuracy"
    with pytest.raises(SettingsError, match="roc_auc needs two classes"):
        choose_metric(two, ff.Settings(metric="roc_auc"))


@pytest.mark.parametrize(
    "changes, message",
    [
        (
            {"splits": [Split(np.arange(60), np.arange(60, 90, 4), NONE)]},
            "all validation nodes have the class '0'",
        ),
        ({"y": np.arange(120) // 119, "class_names": []}, "cannot pick a model"),
        ({"y": None}, "no labels"),
        ({"y": np.full(120, -1)}, "no labels"),
        ({"y": np.zeros(120, np.int64)}, "at least two classes"),
        ({"y": np.arange(120), "class_names": []}, "is the label column a category"),
        ({"x": np.ones((240, 3), np.float32)}, "x must have one row for each of the 120"),
        ({"y": np.arange(60) % 2}, "y must hold one class for each of the 120"),
        ({"class_names": ["a", "b"]}, r"y\[2\] is 2, outside"),
        ({"ids": np.arange(120)}, "ids must hold a text"),
        ({"splits": [Split(np.arange(60), np.arange(60, 80), np.arange(50, 55))]}, "node 50 is in two parts"),
        ({"splits": [Split(*np.eye(3, 120, dtype=bool))]}, r"splits\[0\].train must list node numbers"),
    ],
)
def test_data_that_cannot_be_learned_from_is_refused_before_anything_is_written(
    small, tmp_path, changes, message
):
    with pytest.raises(DataError, match=message):
        ff.train(replace(small, **changes), model="fagcn", out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
