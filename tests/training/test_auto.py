"""The default: a choice among a few models, made on validation nodes."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastfagcn as ff
from fastfagcn.data import Split
from fastfagcn.training import candidates, memory
from fastfagcn.training.candidates import Candidate, Choice, plan_choice
from fastfagcn.training.epochs import Run
from fastfagcn.training.errors import DivergedError, RunFolderError
from fastfagcn.training.results import Progress
from fastfagcn.training.runs.manifest import checksum_of
from fastfagcn.training.settings import named_model

CPU = torch.device("cpu")


class Watcher(Progress):
    """Keeps the notes, counts the epochs, and stops after `most` of them."""

    def __init__(self, most=math.inf):
        self.notes, self.epochs, self.most = "", 0, most

    def note(self, text):
        self.notes += f"{text}\n"

    def advanced(self, index, run):
        self.epochs += 1
        if self.epochs >= self.most:
            raise InterruptedError


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(candidates, "TRIAL_STEPS", dict.fromkeys(candidates.TRIAL_STEPS, 5))


def names(choice):
    return [each.name for each in choice.candidates]


@pytest.mark.parametrize("sampling", [{}, {"batch_size": 40, "fanout": (3,)}])
def test_the_best_on_validation_goes_on_as_if_it_had_been_named(small, short_trials, device, sampling):
    result = ff.train(small, epochs=8, runs=2, device=device, progress=(seen := Watcher()), **sampling)
    scores = result.as_dict()["candidates"]
    assert list(scores) == ["fagcn", "residual", "mlp"]
    assert scores[result.choice.chosen] == max(scores["fagcn"], scores["residual"])
    assert result.runs == ff.train(small, device=device, **result.settings.as_dict()).runs
    assert device != "cpu" or seen.epochs == 3 * 5 + 3 + 8
    baseline = ff.train(
        small,
        model="mlp",
        epochs=5,
        device=device,
        layers=result.choice.candidates[2].settings.layers,
        **sampling,
    )
    assert result.comparisons()["without_graph"] == baseline.test_mean


@pytest.mark.usefixtures("every_epoch_is_saved", "short_trials")
@pytest.mark.parametrize("stop", [2, 8, 15, 17])
def test_a_training_stopped_in_or_after_the_choice_resumes_to_the_same_result(small, tmp_path, stop):
    options = {"epochs": 8, "hidden": 8, "device": "cpu"}
    with pytest.raises(InterruptedError):
        ff.train(small, out=tmp_path, progress=Watcher(stop), **options)
    resumed = ff.train(
        small, out=tmp_path, resume=True, model="auto", device="cpu", progress=(seen := Watcher())
    )
    straight = ff.train(small, **options)
    assert (resumed.runs, resumed.choice) == (straight.runs, straight.choice)
    assert seen.epochs <= 3 * 5 + 3 - stop + 1 and not (tmp_path / "trials").exists()


def test_a_choice_that_was_made_stands_when_more_epochs_would_have_changed_it(small, tmp_path):
    first = ff.train(small, epochs=1, runs=2, out=tmp_path, device="cpu")
    resumed = ff.train(small, epochs=12, out=tmp_path, resume=True, device="cpu")
    assert ff.train(small, epochs=12, device="cpu").choice.chosen != first.choice.chosen
    assert resumed.choice.chosen == first.choice.chosen
    assert resumed.runs == ff.train(small, device="cpu", **resumed.settings.as_dict()).runs


@pytest.mark.usefixtures("every_epoch_is_saved", "short_trials")
def test_during_the_choice_the_leading_trial_predicts(small, tmp_path):
    options = {"epochs": 8, "hidden": 8, "device": "cpu"}
    with pytest.raises(InterruptedError):
        ff.train(small, out=tmp_path / "cut", progress=Watcher(11), **options)
    scores = ff.train(small, **options).as_dict()["candidates"]
    leader = max(["fagcn", "residual"], key=scores.get)
    ff.train(small, model=leader, out=tmp_path / "alone", **{**options, "epochs": 5})
    with pytest.warns(UserWarning, match="has not finished training"):
        assert ff.predict(tmp_path / "cut", small).equals(ff.predict(tmp_path / "alone", small))


def test_a_run_of_a_named_model_resumes_without_a_choice(small, tmp_path):
    folder = ff.train(small, model="fagcn", epochs=1, out_under=tmp_path).folder
    result = ff.train(small, epochs=2, out_under=tmp_path, resume=True)
    assert (result.folder, result.choice, result.settings.model) == (folder, None, "fagcn")
    with pytest.raises(RunFolderError, match="model fagcn, and cannot resume with auto"):
        ff.train(small, model="auto", out=folder, resume=True)


@pytest.mark.parametrize(
    "options, preset, model",
    [
        ({}, None, None),
        ({"model": "auto", "hidden": 8, "batch_size": 4}, None, None),
        ({}, "cora", "fagcn"),
        ({"model": "auto", "eps": 0.1}, None, "fagcn"),
        ({"recompute": True}, None, "fagcn"),
        ({"gate": False}, "tolokers", "residual"),
        ({"heads": 2}, None, "gat"),
    ],
)
def test_a_preset_or_an_option_of_one_model_means_that_model(options, preset, model):
    assert named_model(options, preset) == model


def test_the_candidates_suit_the_data_and_the_launch(small, monkeypatch):
    few = plan_choice(small, {"dropout": 0.1}, CPU, 10, 10)
    assert names(few) == ["fagcn", "deep-fagcn", "residual", "mlp"]
    assert {each.settings.dropout for each in few.candidates} == {0.1}
    assert names(plan_choice(replace(small, x=None), {}, CPU, 10, 10)) == ["fagcn", "residual"]
    one_way = replace(small, edge_index=small.edge_index[:, 1:])
    assert names(plan_choice(one_way, {}, CPU, 72, 24)) == ["fagcn", "residual", "directed-residual", "mlp"]
    sampled = plan_choice(small, {"batch_size": 2}, CPU, 72, 24).candidates
    assert [(each.settings.layers, each.budget) for each in sampled] == [(2, 14), (2, 5), (2, 6)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert names(plan_choice(small, {}, CPU, 72, 24)) == ["fagcn", "mlp"]


def test_a_graph_that_only_fagcn_fits_trains_it_alone(small, monkeypatch):
    needed = ff.info(small, model="fagcn")["training_bytes"]
    assert ff.info(small)["training_bytes"] > needed
    monkeypatch.setattr(memory, "device_memory", lambda device: needed)
    result = ff.train(small, epochs=2, progress=(seen := Watcher()), device="cpu")
    assert names(result.choice) == ["fagcn"] and seen.epochs == 2 and "no other model is tried" in seen.notes


@pytest.mark.parametrize("error", [MemoryError(), DivergedError("the loss became NaN")])
def test_a_candidate_that_fails_is_left_out(small, monkeypatch, error):
    def train_epoch(run, works=Run.train_epoch):
        if isinstance(run.model, ff.ResidualFAGCN):
            raise error
        return works(run)

    monkeypatch.setattr(Run, "train_epoch", train_epoch)
    result = ff.train(small, epochs=2, progress=(seen := Watcher()))
    assert result.as_dict()["candidates"]["residual"] is None and "residual: left out" in seen.notes


def test_batches_too_large_for_fagcn_are_refused_and_not_left_to_the_perceptron(small, monkeypatch):
    monkeypatch.setattr(memory, "_batch_bytes", lambda data, settings, batch: (settings.model != "mlp") << 60)
    with pytest.raises(MemoryError, match="smaller --batch-size"):
        ff.train(small, epochs=1, batch_size=50)


@pytest.mark.parametrize("name", ["mlp", "directed-residual"])
def test_the_model_without_the_graph_and_the_directed_one_must_lead_clearly(name):
    def winner(val):
        field = [Candidate("fagcn", ff.Settings(), 1, 0.8), Candidate(name, ff.Settings(), 1, val)]
        return Choice(field, "fagcn", False, num_validation=100).leader().name

    assert (winner(0.83), winner(0.85)) == ("fagcn", name)


def test_a_winner_with_its_own_scaling_predicts_what_it_scored(small, tmp_path, monkeypatch):
    monkeypatch.setattr(Choice, "leader", lambda choice: choice.candidates[:2][-1])
    words = replace(small, x=(small.x > 1.5).astype("f"), splits=[Split(*np.split(np.arange(120), [20, 60]))])
    result = ff.train(words, epochs=3, out=tmp_path)
    assert (result.choice.chosen, ff.load_run(tmp_path).manifest.scaling.kind) == ("deep-fagcn", "rows")
    assert (ff.predict(tmp_path, words)["prediction"].astype(int) == small.y)[60:].mean() == result.test_mean


def test_a_run_folder_cannot_name_a_trial_outside_itself(small, tmp_path):
    ff.train(small, epochs=1, out=tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["choice"]["candidates"][0]["name"] = "../elsewhere"
    (tmp_path / "run.json").write_text(json.dumps({**manifest, "crc32": checksum_of(manifest)}))
    with pytest.raises(RunFolderError, match=r"run\.json: damaged"):
        ff.train(small, out=tmp_path, resume=True)
