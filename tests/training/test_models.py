"""Every row of the table of models works through the whole trainer, and says what it cannot do."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fastfagcn as ff
from fastfagcn.cli import main
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.models import BUILT_IN, MODELS
from fastfagcn.training.ranks import check_model_suits

every_model = pytest.mark.parametrize("model", BUILT_IN)
LAYERED = [name for name in BUILT_IN if MODELS[name].is_layered]
WITHOUT_LABELS = {"residual": {"label_input": False}}


@every_model
def test_it_resumes_exactly_and_predicts_what_it_scored(small, tmp_path, device, model):
    options = {"model": model, "hidden": 16, "device": device, **WITHOUT_LABELS.get(model, {})}
    unbroken = ff.train(small, epochs=8, **options)
    ff.train(small, epochs=3, out=tmp_path, **options)
    assert ff.train(small, epochs=8, out=tmp_path, resume=True, device=device).runs == unbroken.runs
    with torch.no_grad():
        logits = unbroken.model.cpu()(torch.from_numpy(small.x), torch.from_numpy(small.edge_index))
    table = ff.predict(tmp_path, small, device=device)
    np.testing.assert_allclose(
        table.filter(like="p_"),
        ff.load_run(tmp_path).saved.calibration.calibrated(logits).softmax(1),
        atol=1e-5,
    )


@every_model
def test_the_commands_work_for_it(model, tmp_path, capsys):
    assert main(["info", "--model", model, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["training_bytes"] > 2000 * 32 * 4
    assert main(["train", "--model", model, "--epochs", "2", "--hidden", "8", "--out", str(tmp_path)]) == 0
    assert main(["predict", str(tmp_path), "--out", str(tmp_path / "classes.csv")]) == 0


def test_explaining_a_model_without_edge_weights_gives_its_history_and_says_so(small, tmp_path, capsys):
    ff.train(small, model="gcn", epochs=3, out=tmp_path)
    assert main(["explain", str(tmp_path)]) == 0
    assert "gcn model has no learned edge weights" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "explain").iterdir()} == {"training.png", "confusion.csv"}
    explanation = ff.explain(tmp_path)
    assert (explanation.edges, explanation.summary(), len(explanation.history)) == (None, {}, 3)
    with pytest.raises(SettingsError, match="no learned edge weights"):
        explanation.class_map()


def test_gats_attention_is_explained_without_its_loops(small, tmp_path):
    model = ff.train(small, model="gat", epochs=3, out=tmp_path, device="cpu").model
    explanation = ff.explain(tmp_path, small)
    graph = model.prepare(torch.from_numpy(small.edge_index), 120)
    attention = model.coefficients(torch.from_numpy(small.x), graph).detach()[:, :-120]
    assert np.array_equal(explanation.edges[["source", "target"]].T, graph.edge_index[:, :-120])
    np.testing.assert_allclose(
        explanation.edges[["layer_1", "layer_2", "attention"]].T, [*attention, attention.mean(0)], atol=1e-5
    )
    assert list(ff.plot_explanation(explanation)) == ["coefficients", "class_map", "training"]


@pytest.mark.parametrize("model", [name for name in BUILT_IN if not MODELS[name].is_layered])
def test_mini_batches_are_refused_where_the_table_says_so(small, tmp_path, model):
    ff.train(small, model=model, epochs=1, out=tmp_path)
    for call in (
        lambda: ff.train(small, model=model, batch_size=8),
        lambda: ff.predict(tmp_path, small, batch_size=8),
    ):
        with pytest.raises(SettingsError, match=f"batch_size is a setting of fagcn.* {model} model cannot"):
            call()


@pytest.mark.parametrize("model", [name for name, kind in MODELS.items() if not kind.is_divisible])
def test_several_ranks_are_refused_where_the_table_says_so(monkeypatch, model):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SettingsError, match=f"{model} model cannot run under torchrun.*fagcn"):
        check_model_suits(ff.Settings(model=model))


@pytest.mark.parametrize("model", LAYERED)
def test_one_unlimited_batch_trains_it_as_the_full_graph_does(small, tmp_path, device, model):
    options = {"model": model, "layers": 2, "hidden": 16, "epochs": 3, "dropout": 0.0, "device": device}
    whole = ff.train(small, out=tmp_path, **options)
    if not MODELS[model].has_batch_norm:  # Its statistics would be those of the batch.
        sampled = ff.train(small, batch_size=999, fanout=(-1, -1), **options)
        np.testing.assert_allclose(sampled.runs[0].history, whole.runs[0].history, rtol=1e-4)
    tables = (ff.predict(tmp_path, small, batch_size=size, device=device) for size in (None, 50))
    np.testing.assert_allclose(*(table.filter(like="p_") for table in tables), atol=1e-5)


NEW_ROW = """
import sys
from fastfagcn.training import models
from fastfagcn.training.models import setting

models.MODELS["scaled"] = models.ModelKind(
    "scaled:Scaled", lambda s: models.Footprint(4), {"epochs": 2}, {"gain": setting(1.0, "on the logits")}
)
models.BUILT_IN.append("scaled")
from fastfagcn.cli import main, parser

assert parser.parse_arguments("train --model scaled --gain 2".split())["gain"] == 2
assert "torch" not in sys.modules
assert main("train --model scaled --gain 0 --out run".split()) == 0
assert main("predict run --out classes.csv".split()) == 0
"""
NEW_FILE = """
from fastfagcn.nn.gcn import GCN

class Scaled(GCN):
    def __init__(self, *widths, gain, **options):
        super().__init__(*widths, **options)
        self.gain = gain

    def classify(self, h):
        return self.gain * h
"""


def test_a_new_model_is_a_file_and_a_row(tmp_path):
    (tmp_path / "scaled.py").write_text(NEW_FILE)
    paths = [str(tmp_path), str(Path(ff.__file__).parents[1])]
    script = f"import sys; sys.path[:0] = {paths}\n{NEW_ROW}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["gain"] == 0
    assert (np.loadtxt(tmp_path / "classes.csv", delimiter=",", skiprows=1, usecols=2) == 0.25).all()
