import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import fastfagcn as ff
from fastfagcn.cli import main
from fastfagcn.cli.parser import parse_arguments
from fastfagcn.data.generate import heterophilous_dataset

ROOT = Path(__file__).parents[2]
FILES = "edges.csv --nodes nodes.csv --label kind"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder; returns standard output, or the last line of a failure."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        if status:
            assert out == "" and err.count("fastfagcn: error: ") == 1
            return err.splitlines()[-1]
        return out

    return run


@pytest.fixture
def nodes(cli):
    """A user's two files, with text ids and classes, large values and some missing labels."""
    dataset = heterophilous_dataset(80)
    table = pd.DataFrame(500 * dataset.x[:, :4], columns=["age", "height", "income", "score"])
    ids = pd.Index(["=1+1", "007", "NA", "Zoë", *(f"user{k}" for k in range(76))])
    table.insert(0, "id", ids)
    table.insert(1, "kind", pd.Index(["ant", "bee", "cat", "=dog"])[dataset.y].where(table.index < 70))
    table.to_csv("nodes.csv", index=False)
    edges = pd.DataFrame({"source": ids[dataset.edge_index[0]], "target": ids[dataset.edge_index[1]]})
    edges.to_csv("edges.csv", index=False)
    return table


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fastfagcn", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "--preset" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "numpy", "pandas", "matplotlib"}


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_only_training_on_the_whole_graph_asks_for_huge_pages(monkeypatch, tmp_path):
    def setting_after(*options):
        assert main(["train", "--model=fagcn", "--epochs=1", *options]) == 0
        return os.environ.get("THP_MEM_ALLOC_ENABLE")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    assert setting_after() == "0"
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE")
    assert setting_after("--batch-size=256") is None and setting_after("--resume") is None
    assert setting_after() == "1"


def test_only_the_given_options_are_passed_on():
    assert parse_arguments(["train", "--fanout", "-1,10", "--no-prune", "--weight-decay", "1e-3"]) == {
        "command": "train",
        "fanout": (-1, 10),
        "prune": False,
        "weight_decay": 1e-3,
    }


@pytest.mark.parametrize("command", ["predict", "explain"])
def test_data_may_follow_the_options(command, capsys):
    usual = parse_arguments([command, "run", "edges.csv", "--out", "p.csv"])
    assert parse_arguments([command, "run", "--out", "p.csv", "edges.csv"]) == usual
    for extra in (["a.csv", "b.csv"], ["--unknown"]):
        with pytest.raises(SystemExit, match="2"):
            parse_arguments([command, "run", "--out", "p.csv", *extra])
        assert f"unrecognized arguments: {extra[-1]}" in capsys.readouterr().err


def test_under_torchrun_only_rank_0_explains_and_prepares(cli, nodes, monkeypatch):
    cli(f"train {FILES} --model fagcn --epochs 2 --out run")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        outputs = cli("explain run --device cpu"), cli(f"prepare {FILES} --out graph")
        written = Path("run/explain").exists(), Path("graph").exists()
        assert [*map(bool, outputs), *written] == [rank == 0] * 4


def test_no_other_column_stands_in_for_an_absent_label_column(cli, nodes, capsys):
    cli(f"train {FILES} --model fagcn --epochs 2 --out run")
    nodes.rename(columns={"kind": "label"}).to_csv("new.csv", index=False)
    message = cli("explain run edges.csv --nodes new.csv --label knid", 1)
    assert "new.csv: has no labels in a column 'knid'" in message
    assert main(["explain", "run", "edges.csv", "--nodes", "new.csv"]) == 0
    assert "the classes are the predicted ones" in capsys.readouterr().err


def test_the_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = capsys.readouterr().out
    assert not [name for name in vars(ff.Settings()) if f"--{name.replace('_', '-')}" not in text]


def test_train_needs_no_data_and_never_reuses_a_folder(cli):
    assert cli("train --epochs 2").startswith("test accuracy ")
    result = json.loads(cli("train --epochs 3 --runs 2 --seed 4 --json"))
    assert result["metric"] == "accuracy" and 0 < result["test_mean"] < 1 and result["test_std"] >= 0
    assert [run["seed"] for run in result["runs"]] == [4, 5]
    assert {"best_epoch", "val", "test", "final_loss"} <= result["runs"][0].keys()
    assert result["out"] == str(Path("runs/heterophilous-auto-2"))


def test_info_describes_the_graph(cli, nodes):
    facts = json.loads(cli(f"info {FILES} --json --device cpu"))
    assert [facts[key] for key in ("nodes", "features", "classes", "labelled")] == [80, 4, 4, 70]
    assert facts["backend"] == "cpu"
    assert (
        json.loads(cli(f"info {FILES} --json --hidden 512"))["training_bytes"] > facts["training_bytes"] > 0
    )
    assert "80 (70 labelled" in cli(f"info {FILES}")


def test_info_takes_a_graph_with_no_features_or_labels(cli, nodes):
    facts = json.loads(cli("info edges.csv --json"))
    assert (facts["features"], facts["classes"], facts["homophily"]) == (0, 0, None)
    assert "homophily  n/a" in cli("info edges.csv")


def test_from_a_users_files_to_predictions_under_their_ids(cli, nodes):
    cli(f"train {FILES} --model fagcn --epochs 5 --out run")
    cli("predict run --out predictions.csv")
    with open("predictions.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "prediction", "p_=dog", "p_ant", "p_bee", "p_cat", "split"]
    assert [row[0] for row in rows] == ["'=1+1", *nodes["id"][1:]]
    assert {row[1] for row in rows} <= {"ant", "bee", "cat", "'=dog"}

    # Other column orders, with and without the labels, and a column that the model does not know.
    nodes.iloc[:, ::-1].assign(remark="text").to_csv("reordered.csv", index=False)
    nodes.drop(columns="kind").to_csv("unlabelled.csv", index=False)
    for name in ("reordered.csv", "unlabelled.csv"):
        cli(f"predict run edges.csv --nodes {name} --out again.csv")
        assert Path("again.csv").read_bytes() == Path("predictions.csv").read_bytes()


def test_a_new_table_is_not_refused_for_columns_that_are_not_needed(cli, nodes):
    cli(f"train {FILES} --model fagcn --epochs 2 --out run")
    cli("predict run --out predictions.csv")
    nodes.assign(kind=["NA", "ant"] * 40, split="later").to_csv("new.csv", index=False)
    cli("predict run edges.csv --nodes new.csv --out again.csv")
    assert Path("again.csv").read_bytes() == Path("predictions.csv").read_bytes()
    assert cli("explain run edges.csv --nodes new.csv").startswith("mean within a class")
    nodes.assign(split="later").to_csv("new.csv", index=False)
    assert cli("explain run edges.csv --nodes new.csv") == cli("explain run")


@pytest.mark.parametrize(
    "model, extra",
    [("fagcn", ["coefficients.png"]), ("sata", ["added_edges.csv", "edges.png", "homophily.png"])],
)
def test_explain_writes_tables_and_plots(cli, nodes, model, extra):
    cli(f"train {FILES} --model {model} --epochs 5 --out run")
    report = json.loads(cli("explain run --json"))
    names = sorted(["edge_weights.csv", "class_map.png", "training.png", "confusion.csv", *extra])
    assert sorted(path.name for path in Path("run/explain").iterdir()) == names
    assert len(report["files"]) == len(names) and 0 <= report["homophily"] < 0.2
    assert "'=1+1" in set(pd.read_csv("run/explain/edge_weights.csv")["source"])


def test_predicting_from_an_unfinished_training_says_so(cli, capsys):
    cli("train --epochs 1 --out run")
    Path("run/results.json").unlink()
    assert main(["predict", "run", "--out", "p.csv"]) == 0
    assert "has not finished training" in capsys.readouterr().err


def test_a_prepared_folder_trains_like_its_source(cli, nodes):
    cli(f"prepare {FILES} --out prepared")
    first, second = (
        json.loads(cli(f"train {data} --epochs 3 --json"))["runs"] for data in (FILES, "prepared")
    )
    assert first == second


@pytest.mark.parametrize(
    "command, message",
    [
        ("train missing.csv", "missing.csv"),
        ("train edges.csv", "no labels"),
        ("train --nodes nodes.csv", "edge list"),
        ("train --dropout 2", "dropout must be at most"),
        ("train --preset nope", "no preset 'nope'"),
        ("train --model sata --batch-size 8", "sata model cannot use it"),
        ("train --lr 1e30 --out diverged", "NaN or infinite"),
        ("train --out nodes.csv", "nodes.csv"),
        ("train --out run", "already holds a run"),
        ("predict elsewhere --out p.csv", "not a run folder"),
        ("predict run --out p.xlsx", "must end in .csv"),
        ("predict run --out nodes.csv", "is one of the inputs"),
        ("predict run --out run/run-0/history.csv", "is one of the inputs"),
        ("explain run --added -1", "added"),
        (f"prepare {FILES} --out run", "already exists"),
    ],
)
def test_a_mistake_gets_one_line_and_harms_nothing(cli, nodes, command, message):
    cli(f"train {FILES} --model fagcn --epochs 1 --out run")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert message in cli(command, status=1)
    assert all(path.read_bytes() == data for path, data in before.items())


def test_an_input_in_the_home_folder_is_not_overwritten(cli, nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cli(f"train {FILES} --model fagcn --epochs 1 --out run")
    nodes.to_csv("new.csv", index=False)
    # A shell leaves the tilde after an equals sign as it is.
    assert "is one of the inputs" in cli("predict run edges.csv --nodes=~/new.csv --out new.csv", 1)


@pytest.mark.slow
def test_a_killed_training_resumes_to_the_same_result(cli, tmp_path):
    options = "--model fagcn --epochs 150 --hidden 8 --device cpu"
    command = [sys.executable, "-m", "fastfagcn", "train", *options.split(), "--out", tmp_path / "run"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("run/run-0/checkpoint.safetensors").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not Path("run/results.json").exists()
    resumed = json.loads(cli("train --out run --resume --device cpu --json"))
    assert resumed["runs"] == json.loads(cli(f"train {options} --json"))["runs"]
