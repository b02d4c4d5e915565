"""What training learns from a table is stored in the run, and applied to the next table."""

import json

import numpy as np
import pandas as pd
import pytest

import fastfagcn as ff
from fastfagcn.cli import main
from fastfagcn.data import DataError, DataWarning, load_dataset

QUICK = {"model": "fagcn", "epochs": 2, "device": "cpu"}
OPTIONS = {"id": "key", "label": "kind", "ends": ["payer", "payee"], "ignore": ["secret"]}
pytestmark = pytest.mark.filterwarnings("error::fastfagcn.data.DataWarning")


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, keys = np.random.default_rng(0), np.array([f"@n{k}" for k in range(40)])
    edges = {"month": 1, "payer": keys, "payee": np.roll(keys, 1)}
    pd.DataFrame(edges).to_csv("edges.csv", index=False)
    frame = pd.DataFrame({"key": keys, "kind": np.arange(40) % 2, "secret": 1, "rate": rng.random(40)})
    frame["age"] = np.where(np.arange(40) < 3, np.nan, rng.integers(20, 60, 40))
    frame["plan"], frame["zone_id"] = rng.choice(["a", "b", "c"], 40), rng.integers(2, size=40)
    frame.to_csv("nodes.csv", index=False)
    return frame


@pytest.fixture
def trained(nodes):
    ff.train("edges.csv", nodes="nodes.csv", out="run", **OPTIONS, **QUICK)
    return ff.load_run("run")


def predict(frame, **options):
    frame.to_csv("new.csv", index=False)
    return ff.predict("run", "edges.csv", nodes="new.csv", device="cpu", **options).filter(like="p_")


def test_the_options_and_the_encoding_are_remembered(nodes, trained):
    expected = ff.predict("run", device="cpu").filter(like="p_")
    pd.testing.assert_frame_equal(predict(nodes.iloc[:, ::-1].drop(columns=["kind", "secret"])), expected)
    with open("run/run.json") as file:
        columns = {column["name"]: column for column in json.load(file)["encoder"]["columns"]}
    assert columns["plan"]["categories"] == ["a", "b", "c"]
    assert columns["age"]["fill"] == pytest.approx(nodes["age"].mean())
    for data in ({}, {"data": "edges.csv", "nodes": "nodes.csv"}):
        assert ff.train(**data, out="run", resume=True, epochs=3, device="cpu").runs[0].epochs == 3


@pytest.mark.parametrize("route", ["table", "data set", "prepared"])
def test_new_rows_do_not_change_how_old_ones_are_encoded(nodes, trained, route):
    """Isolated nodes shift the new table's own means, and its categories."""
    extra = pd.DataFrame({"key": ["x", "y"], "rate": 0.5, "age": 65, "plan": "A new one", "zone_id": 0})
    pd.concat([nodes, extra]).to_csv("new.csv", index=False)
    data = {"data": "edges.csv", "nodes": "new.csv"}
    if route == "data set":
        data = {"data": load_dataset("edges.csv", nodes="new.csv", **OPTIONS)}
    if route == "prepared":
        words = "prepare edges.csv --nodes new.csv --id key --label kind --ends payer,payee --out prepared"
        assert main(words.split()) == 0
        data = {"data": "prepared"}
    with pytest.warns(DataWarning, match="'plan': 2 rows have a category .* not see: 'a new one'"):
        table = ff.predict("run", **data, device="cpu").filter(like="p_")
    pd.testing.assert_frame_equal(table[:40], predict(nodes), atol=1e-6)


def test_a_gap_is_filled_as_in_training(nodes, trained):
    filled = predict(nodes.assign(rate=nodes["rate"].mask(nodes.index > 30, nodes["rate"].mean())))
    with pytest.warns(DataWarning, match="'rate': had no gaps in training; .* fills 9"):
        found = predict(nodes.assign(rate=nodes["rate"].mask(nodes.index > 30)))
    pd.testing.assert_frame_equal(found, filled, atol=1e-6)
    # A table without gaps, or without some category, still has their features.
    assert len(predict(nodes.fillna(40).replace({"plan": {"c": "b"}}))) == 40


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rate": lambda frame: 100 * frame["rate"]}, "unlike the training data: 'rate' is"),
        ({"rate": lambda frame: frame["rate"] / 100}, "unlike the training data: 'rate' is"),
        ({"age": lambda frame: frame["age"] + 100}, "unlike the training data: 'age' is"),
        ({"plan_d": 1}, "does not know, and does not use, 'plan_d'"),
    ],
)
def test_a_changed_column_is_named(nodes, trained, change, message):
    with pytest.warns(DataWarning, match=message):
        predict(nodes.assign(**change))


def test_columns_that_the_model_cannot_use(nodes, trained):
    assert len(predict(nodes.assign(plan_d=1), ignore=["plan_d"])) == 40
    with pytest.raises(DataError, match="training chose the features"):
        predict(nodes, features=["rate"])
    with pytest.raises(DataError, match="has no column 'plan'"):
        predict(nodes.drop(columns="plan"))
    with pytest.raises(DataError, match="'rate': held numbers in training, but holds text"):
        predict(nodes.assign(rate="high"))


def test_weights_that_come_or_go_are_mentioned(nodes, trained):
    expected = predict(nodes)
    pd.read_csv("edges.csv").assign(weight=range(40)).to_csv("edges.csv", index=False)
    with pytest.warns(DataWarning, match="trained without edge weights"):
        pd.testing.assert_frame_equal(predict(nodes), expected)
    ff.train("edges.csv", nodes="nodes.csv", out="weighted", **OPTIONS, **QUICK)
    pd.read_csv("edges.csv").assign(weight=1).to_csv("edges.csv", index=False)
    with pytest.warns(DataWarning, match="trained with edge weights"):
        ff.predict("weighted", "edges.csv", nodes="nodes.csv", device="cpu")
    with pytest.raises(DataError, match="has changed"):
        ff.predict("weighted", device="cpu")


@pytest.mark.parametrize("copy", [lambda kind: 5 - kind, lambda kind: kind.map({0: "open", 1: "closed"})])
def test_a_copy_of_the_label_is_refused(nodes, copy):
    nodes.assign(state=copy(nodes["kind"])).to_csv("nodes.csv", index=False)
    with pytest.raises(DataError, match=r"nodes.csv, column 'state': is a copy of the label.* --ignore"):
        ff.info("edges.csv", nodes="nodes.csv", **OPTIONS)
    with pytest.raises(DataError, match="is a copy of the label"):
        ff.train("edges.csv", nodes="nodes.csv", **OPTIONS, **QUICK)
    assert ff.info("edges.csv", nodes="nodes.csv", features=["state"], **OPTIONS)["features"] > 0
    nodes.assign(state=copy(nodes["kind"].mask(nodes.index == 7, 0))).to_csv("nodes.csv", index=False)
    assert ff.info("edges.csv", nodes="nodes.csv", **OPTIONS)["features"] > 8


def test_a_table_of_labels_alone_trains_and_predicts(nodes):
    nodes[["key", "kind"]][:30].to_csv("labels.csv", index=False)
    ff.train("edges.csv", nodes="labels.csv", out="run", **OPTIONS | {"ignore": None}, **QUICK)
    expected = ff.predict("run", device="cpu")
    assert expected["id"].tolist() == nodes["key"][:30].tolist() + [f"@n{k}" for k in (39, *range(30, 39))]
    with pytest.warns(DataWarning, match="does not use, 'rate'"):
        found = predict(nodes[["key", "kind", "rate"]][:30])
    pd.testing.assert_frame_equal(found, expected.filter(like="p_"))


def test_the_commands_say_what_they_read_and_wrote(nodes, capsys):
    def output(words):

        assert main([*words.split(), "--device", "cpu"]) == 0
        return "".join(capsys.readouterr())

    data = "edges.csv --nodes nodes.csv --id key --label kind --ends payer,payee --ignore secret"
    for text in (output(f"info {data}"), output(f"train {data} --model fagcn --epochs 1 --out run")):
        assert "edges: from 'payer' to 'payee'; left out 'month'" in text
        assert "nodes: id 'key', label 'kind'" in text and "left out: 'secret'" in text
    nodes.assign(extra=1).to_csv("new.csv", index=False)
    text = output("predict run edges.csv --nodes new.csv --out out.csv")
    assert "warning: new.csv: the model does not know, and does not use, 'extra'" in text
    assert "out.csv: 40 cells got a leading apostrophe" in text and "Parquet" in text
    assert "apostrophe" not in output("predict run --out out.parquet")


def test_a_copy_of_the_label_is_refused_with_gaps_or_in_several_columns(nodes):
    nodes = nodes.assign(kind=np.arange(40) % 3)
    with_gaps, one_hot = nodes["kind"].mask(nodes.index < 5), pd.get_dummies(nodes["kind"], prefix="is")
    for copy in (with_gaps.rename("is_1"), with_gaps.map({0: "a", 1: "b", 2: "c"}).rename("is_1"), one_hot):
        nodes.join(copy).to_csv("nodes.csv", index=False)
        with pytest.raises(DataError, match=r"'is_1'.*: is a copy of the label"):
            ff.info("edges.csv", nodes="nodes.csv", **OPTIONS)
    # One class may have a mark of its own.
    nodes.join(one_hot["is_1"]).to_csv("nodes.csv", index=False)
    assert ff.info("edges.csv", nodes="nodes.csv", **OPTIONS)["features"] > 8


@pytest.mark.parametrize(
    "names", [["set"], ["train_mask", "val_mask", "test_mask"], ["is_train", "is_test"], ["Train", "Test"]]
)
def test_a_split_under_another_name_is_no_feature(nodes, names):
    part = nodes.index % 3
    columns = {name: part == place for place, name in enumerate(names)}
    if len(names) == 1:
        columns = {"set": np.array(["Train", "valid", "test"])[part]}
    nodes.assign(**columns).to_csv("nodes.csv", index=False)
    with pytest.raises(DataError, match=f"column '{names[0]}'.*: looks like a split.* 'split'"):
        ff.train("edges.csv", nodes="nodes.csv", **OPTIONS, **QUICK)
    assert ff.info("edges.csv", nodes="nodes.csv", features=names, **OPTIONS)["features"] > 0


def test_a_train_among_vehicles_is_a_feature(nodes):
    before = ff.info("edges.csv", nodes="nodes.csv", **OPTIONS)["features"]
    vehicles = np.array(["train", "bus", "test"])[nodes.index % 3]
    nodes.assign(vehicle=vehicles, train=nodes.index % 5).to_csv("nodes.csv", index=False)
    assert ff.info("edges.csv", nodes="nodes.csv", **OPTIONS)["features"] == before + 4


def test_predict_asks_for_a_forgotten_node_table(nodes):
    ff.train("edges.csv", nodes="nodes.csv", out="run", **OPTIONS, **QUICK)
    pd.read_csv("edges.csv").to_csv("new.csv", index=False)
    with pytest.raises(DataError, match=r"new: has no features.* --nodes"):
        ff.predict("run", "new.csv", device="cpu")
