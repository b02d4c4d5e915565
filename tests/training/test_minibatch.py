import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastfagcn as ff
from fastfagcn.data import Dataset, Split, load_dataset, save_dataset
from fastfagcn.data.generate import uniform_edges
from fastfagcn.training import metrics
from fastfagcn.training.engines import mini_batches

SAMPLED = {"batch_size": 20, "fanout": (4, 3)}


def history_of(data, **options):
    return np.array(ff.train(data, model="fagcn", **options).runs[0].history)


@pytest.mark.parametrize("variant", ["plain", "sparse", "columns", "rows", "two classes", "recompute"])
def test_one_unlimited_batch_is_full_graph_training(small, variant, device, monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK_VALUES", 20)
    options = {"epochs": 5, "dropout": 0.0, "device": device, "recompute": variant == "recompute"}
    if variant == "sparse":
        small = replace(small, x=sparse.csr_array(small.x * (small.x > 1.3)))
    elif variant == "two classes":
        small = replace(small, y=small.y % 2, class_names=[])
    elif variant in ("columns", "rows"):
        options["scaling"] = variant
    whole, sampled = (
        ff.train(small, model="fagcn", **options, **extra).runs[0]
        for extra in ({}, {"batch_size": 999, "fanout": (-1, -1)})
    )
    np.testing.assert_allclose(sampled.history, whole.history, rtol=1e-4)
    assert sampled.test == pytest.approx(whole.test)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_sampled_training_learns_from_the_neighbours(precision, device):
    result = ff.train(
        model="fagcn", batch_size=128, epochs=20, seed=1, dropout=0.1, precision=precision, device=device
    )
    assert result.test_mean > 0.75


def test_the_default_fanout_suits_any_depth():
    found = [mini_batches.fanout_of(ff.Settings(batch_size=1, layers=layers)) for layers in (1, 2, 4)]
    assert found == [(15,), (15, 10), (15, 10, 5, 5)]


def test_resuming_and_the_prepared_form_give_the_same_result(small, tmp_path, device):
    save_dataset(small, tmp_path / "data")
    straight = history_of(small, epochs=6, device=device, **SAMPLED)
    ff.train(tmp_path / "data", model="fagcn", out=tmp_path / "run", epochs=3, device=device, **SAMPLED)
    resumed = history_of(None, out=tmp_path / "run", resume=True, epochs=6, device=device)
    assert np.array_equal(resumed, straight)
    assert not np.array_equal(history_of(small, epochs=6, seed=1, device=device, **SAMPLED), straight)


@pytest.mark.parametrize("trained_with", [{}, SAMPLED])
def test_predictions_are_exact_however_the_model_was_trained(small, tmp_path, device, trained_with):
    model = (
        ff.train(small, model="fagcn", out=tmp_path, epochs=3, device=device, **trained_with)
        .model.cpu()
        .double()
    )
    x, edge_index = map(mini_batches.as_tensor, (small.x, small.edge_index))
    calibration = ff.load_run(tmp_path).saved.calibration
    expected = calibration.calibrated(model(x.double(), edge_index)).softmax(1).detach().numpy()
    for batch_size in (None, 7):
        table = ff.predict(tmp_path, replace(small, y=None), batch_size=batch_size, device=device)
        np.testing.assert_allclose(table.filter(like="p_"), expected, atol=1e-5)
        assert table["prediction"].astype(int).tolist() == expected.argmax(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name, runs, epochs", [("pubmed", 3, 60), ("photo", 1, 60)])
def test_sampled_training_nears_full_graph_accuracy(data_dir, name, runs, epochs):
    dataset, options = load_dataset(data_dir / f"{name}.npz"), {"runs": runs, "device": "cpu"}
    whole = ff.train(dataset, model="fagcn", epochs=200, **options)
    sampled = ff.train(dataset, model="fagcn", epochs=epochs, batch_size=1024, fanout=(15, 10), **options)
    assert sampled.test_mean > whole.test_mean - 0.01


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings towards RLIMIT_DATA")
def test_commands_run_under_a_cap_below_the_feature_file(tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(ff.__file__).parents[1])}

    def python(*arguments, cap=0):
        command = f"ulimit -d {cap >> 10}" if cap else "true"
        words = ["sh", "-c", f'{command} && exec "$@"', "sh", sys.executable, *map(str, arguments)]
        return subprocess.run(words, env=environment, cwd=tmp_path, capture_output=True, text=True)

    # What the imports take differs several times over between builds of torch. Adam imports more when made.
    probe = "import fastfagcn.cli.commands, psutil, torch; torch.optim.Adam([torch.ones(1)])"
    probe += "; print(psutil.Process().memory_info().data)"
    cap = int(python("-c", probe).stdout) + (300 << 20)
    features = 1024
    nodes = int(1.1 * cap) // (4 * features)
    y = np.arange(nodes) % 3
    x = np.ones((nodes, features), np.int8)  # saved as float32
    x[np.arange(nodes), y] = 100
    split = Split(*np.arange(3000).reshape(3, -1))
    edge_index = uniform_edges(nodes, 4 * nodes).numpy()
    save_dataset(Dataset("wide", edge_index, nodes, x, y, splits=[split]), tmp_path / "data")
    assert (tmp_path / "data" / "x.npy").stat().st_size > cap

    def command(words):
        return python("-m", "fastfagcn", *words.split(), "--device", "cpu", cap=cap)

    try:
        refused = command("train data --model fagcn --scaling none --epochs 1")
        assert refused.returncode == 1 and "--batch-size" in refused.stderr
        trained = command("train data --model fagcn --batch-size 50 --epochs 2 --dropout 0 --out run --json")
        assert trained.returncode == 0, trained.stderr
        assert json.loads(trained.stdout)["test_mean"] > 0.9
        predicted = command("predict run --out classes.csv")
        assert predicted.returncode == 0, predicted.stderr
    finally:
        (tmp_path / "data" / "x.npy").unlink()  # pytest keeps its folders
    table = pd.read_csv(tmp_path / "classes.csv")
    assert len(table) == nodes
    assert (table["prediction"][split.test] == y[split.test]).mean() == json.loads(trained.stdout)[
        "test_mean"
    ]
