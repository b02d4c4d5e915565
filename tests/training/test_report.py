"""Rare classes are predicted, and the summary tells how each class fares."""

import numpy as np
import pytest
import torch

import fastfagcn as ff
from fastfagcn.cli.text import describe_training
from fastfagcn.data import DataError, Dataset, Split
from fastfagcn.training.calibration import calibrate, rarity
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.metrics import Outputs, average_precision, roc_auc


def with_rare_classes(count):
    random, nodes = np.random.default_rng(0), 2000
    y = np.zeros(nodes, np.int64)
    y[: 40 * count] = 1 + np.arange(40 * count) % count
    x = random.normal(size=(nodes, 3)) + 1.5 * np.eye(3)[y] * (y > 0)[:, None]
    return Dataset("rare", np.empty((2, 0), np.int32), nodes, x.astype(np.float32), y)


@pytest.mark.parametrize("count, metric", [(1, "auto"), (2, "auto"), (2, "accuracy")])
def test_rare_classes_are_found_and_scored_as_predicted(tmp_path, count, metric):
    data, options = (
        with_rare_classes(count),
        {"model": "mlp", "hidden": 8, "epochs": 40, "lr": 0.1, "dropout": 0.0, "select": "loss"},
    )
    plain = ff.train(data, out=tmp_path / "plain", balance=False, metric=metric, **options)
    assert all(each["recall"] < 0.2 for each in plain.class_scores()[1:])

    result = ff.train(data, out=tmp_path / "run", metric=metric, **options)
    table, plain_table = ff.predict(result.folder, data), ff.predict(plain.folder, data)
    probabilities = plain_table.filter(like="p_")
    assert np.array_equal(plain_table["prediction"].astype(int), probabilities.to_numpy().argmax(1))
    assert table.filter(like="p_").equals(probabilities), "favouring rare classes moves only the decision"
    assert probabilities["p_1"].mean() == pytest.approx(0.02, abs=0.005)
    test = table[table["split"] == "test"]
    predicted, y = test["prediction"].astype(int).to_numpy(), data.y[test.index]
    for label, scores in enumerate(result.class_scores()):
        hits = ((predicted == label) & (y == label)).sum()
        assert scores["recall"] == hits / (y == label).sum() > 0
        assert scores["precision"] == hits / (predicted == label).sum()
    assert (result.comparisons()["average_precision"] or 0) > 0.05 or count == 2
    if metric == "auto":
        assert result.metric == "roc_auc" and result.test_mean == plain.test_mean > 0.75
    else:
        assert (result.test_mean, result.comparisons()["majority"]) == ((predicted == y).mean(), 0.96)
    assert all(words in describe_training(result) for words in ("majority class", "recall", "imbalanced"))

    (result.folder / "run-0" / "report.json").write_text('{"offsets": [1]}')
    assert ff.predict(result.folder, data).equals(table)
    with pytest.raises(RunFolderError, match=r"report\.json: damaged"):
        ff.explain(result.folder)


def test_a_class_that_is_never_found_is_mentioned():
    result = ff.train(with_rare_classes(2), model="mlp", epochs=30, lr=0.0, balance=False)
    assert "finds no held-out node of 2 of the 3" in describe_training(result)


def test_no_class_is_favoured_unless_it_is_both_rare_and_missed():
    assert not rarity(np.array([90, 20, 0]), "accuracy").any()
    rarities, labels = rarity(np.array([900, 90]), "accuracy"), (torch.arange(990) >= 900).long()
    for separation, is_missed in ((1.0, True), (5.0, False)):
        logits = torch.stack([torch.zeros(990), torch.randn(990) + separation * labels - 3], 1)
        assert calibrate(Outputs(logits, labels), "accuracy", rarities).favours_rare == is_missed


@pytest.mark.parametrize("positive", [0, 1])
def test_average_precision_follows_its_definition_with_ties(positive):
    logits, labels = torch.randint(4, (60, 2)).float(), torch.randint(2, (60,))
    margins, is_own = logits[:, positive] - logits[:, 1 - positive], labels == positive
    wanted = np.mean([is_own[margins >= margin].double().mean() for margin in margins[is_own]])
    assert average_precision(logits, labels, positive).item() == pytest.approx(wanted)


def test_the_roc_auc_of_several_classes_is_the_mean_over_those_that_occur():
    logits, labels = torch.randn(50, 4), torch.randint(3, (50,))
    scores = logits.double().softmax(1).t()
    wanted = [(scores[k][labels == k][:, None] > scores[k][labels != k]).double().mean() for k in range(3)]
    assert roc_auc(logits, labels).item() == pytest.approx(np.mean(wanted))


def test_test_nodes_of_one_class_have_no_average_precision_and_a_split_needs_training_nodes():
    data = with_rare_classes(1)
    data.splits = [Split(np.arange(30, 200), np.r_[20:30, 200:220], np.arange(20))]
    assert ff.train(data, model="mlp", epochs=1).comparisons()["average_precision"] is None
    data.splits = [Split(np.arange(0), np.arange(0), np.arange(20))]
    with pytest.raises(DataError, match=r"no labelled node in train.*--split stratified"):
        ff.train(data, model="mlp", epochs=1)
