import json

import numpy as np
import pytest

import fastfagcn as ff
from bench.accuracy import depth, search, tables, two_class
from bench.accuracy.__main__ import main
from bench.accuracy.spaces import SPACES, Space
from fastfagcn.training import settings
from fastfagcn.training.settings import make_settings, presets


@pytest.fixture
def command(small, tmp_path, capsys):
    np.savez(tmp_path / "cora.npz", edge_index=small.edge_index, num_nodes=120, x=small.x, y=small.y)

    def run(words):
        main([*words.split(), "--graph", "cora", "--data", str(tmp_path), "--out", str(tmp_path)])
        log = tmp_path / "runs.jsonl"
        return capsys.readouterr().out, list(map(json.loads, log.open())) if log.exists() else []

    return run


def test_every_preset_has_a_table_row_and_is_a_candidate_of_its_search():
    for model, named in presets().items():
        assert named.keys() == tables.PUBLISHED[model].keys() == SPACES[model].keys()
        for name in named:
            field = [
                make_settings({**each, "model": model}) for each in search.candidates(SPACES[model][name])
            ]
            assert make_settings({"model": model}, name) in field


def test_the_search_chooses_by_validation_and_logs_no_test_score(command, tmp_path, monkeypatch):
    monkeypatch.setitem(
        SPACES["fagcn"], "cora", Space({"epochs": 15, "lr": 0.0}, {"lr": (1e-6, 1e-5, 0.05)}, 4)
    )
    _, records = command("search --model fagcn --rounds 1,2,5")
    assert json.loads((tmp_path / "choices.json").read_text()) == {
        "fagcn": {"cora": {"epochs": 15, "lr": 0.05}}
    }
    assert len(records) == 4 + 2 and not any("test" in record for record in records)


def test_the_table_shows_what_train_gives_and_repeats_no_run(command, small, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "presets", lambda: {"fagcn": {"cora": {"epochs": 4}}})
    out, records = command("table --model fagcn --runs 2 --seconds -1")
    assert "| cora | not run |" in out and not records
    out, records = command("table --model fagcn --runs 2")
    result = ff.train(small, preset="cora", runs=2)
    assert f"| cora | {100 * result.test_mean:.1f} ± {100 * result.test_std:.1f} | 84.1 |" in out
    assert command("table --model fagcn --runs 2") == (out, records)


@pytest.fixture
def quick_presets(monkeypatch):
    quick = {model: {"cora": {"epochs": 4}} for model in tables.PUBLISHED}
    quick["sata"]["cora"]["threshold"] = 0.1
    monkeypatch.setattr(settings, "presets", lambda: quick)


def test_the_baselines_and_the_depths_show_what_train_gives(
    command, small, tmp_path, quick_presets, monkeypatch
):
    def score(model, **options):
        return f"{100 * ff.train(small, model=model, preset='cora', **options).test_mean:.1f} ± 0.0"

    monkeypatch.setattr(depth, "DEPTHS", [2, 3])
    out, records = command("table depth --model mlp,gcn,fagcn --runs 1")
    assert f"| cora | {score('mlp')} | {score('gcn')} | not run | not run | {score('fagcn')} |" in out
    assert f"| cora, gcn | {score('gcn')} | {score('gcn', layers=3)} |" in out
    assert len(records) == 3 + 2  # The table's runs serve for two layers.
    assert "FAGCN" in (tmp_path / "depth.svg").read_text()


def test_the_tables_of_edges_show_what_explain_gives(command, small, tmp_path, quick_presets):
    out, _ = command("edges --runs 1")
    summaries = {}
    for model in ("fagcn", "sata"):
        ff.train(small, model=model, preset="cora", out=tmp_path / model)
        summaries[model] = ff.explain(tmp_path / model, small, added=120**2).summary()
    gates = "| cora | {homophily:.3f} | {same_class_mean:+.2f} | {different_class_mean:+.2f} |"
    graph = "| {homophily:.3f} | {homophily_kept:.3f} | {homophily_added:.3f} | {homophily_after:.3f} |"
    assert gates.format(**summaries["fagcn"]) in out and graph.format(**summaries["sata"]) in out
    assert "between classes" in (tmp_path / "coefficients.svg").read_text()


def test_only_fagcn_copes_with_both_ends_of_the_two_class_experiment(command, tmp_path, monkeypatch):
    monkeypatch.setattr(two_class, "BETWEEN", [0.02, 0.1])
    _, records = command("figure --runs 1")
    poor = {record["graph"] for record in records if record["test"] < 0.85}
    assert poor == {"two_class/0.02/high", "two_class/0.1/low"}
    assert "low-pass" in (tmp_path / "two-class.svg").read_text()
