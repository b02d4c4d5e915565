"""Resuming keeps the best trained model, and judges the folder under its lock."""

import math
import os
import shutil

import numpy as np
import pytest
import torch

import fastfagcn as ff
from fastfagcn.data.atomic import replacing
from fastfagcn.training import epochs, request
from fastfagcn.training.errors import DivergedError, RunFolderError
from fastfagcn.training.results import Progress
from tests.training.test_auto import Watcher
from tests.training.test_run_folder import StopAt, contents

pytestmark = pytest.mark.usefixtures("every_epoch_is_saved")

CHECKPOINT, MODEL, HISTORY = "run-0/checkpoint.safetensors", "run-0/model.safetensors", "run-0/history.csv"


def saved(folder):
    """The model's epoch and weights, and the history's text."""
    trained = ff.load_run(folder, run=0)
    weights = {name: value.tolist() for name, value in trained.model.state_dict().items()}
    return trained.epoch, weights, (folder / HISTORY).read_text()


def interrupt(data, folder, run, epoch, **options):
    with pytest.raises(KeyboardInterrupt):
        ff.train(
            data, model="fagcn", out=folder, resume=True, progress=StopAt(run, epoch), device="cpu", **options
        )


def diverge_in(epoch, monkeypatch):
    factors, summed_loss = iter([1.0] * (epoch - 1) + [math.nan]), epochs.Run._summed_loss
    monkeypatch.setattr(epochs.Run, "_summed_loss", lambda *args: summed_loss(*args) * next(factors))


@pytest.mark.parametrize("options", [{"epochs": 10}, {"epochs": 99, "patience": 2, "lr": 0.3}])
def test_a_run_that_has_ended_needs_no_checkpoint(small, tmp_path, options):
    first = ff.train(small, model="fagcn", out=tmp_path, **options)
    (tmp_path / CHECKPOINT).unlink()
    before = contents(tmp_path)
    assert ff.train(small, out=tmp_path, resume=True, progress=StopAt(0, 0)).runs == first.runs
    assert contents(tmp_path) == before

    model = saved(tmp_path)
    interrupt(small, tmp_path, 1, 1, runs=2)
    assert saved(tmp_path) == model and not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("checkpoint", ["missing", "older"])
def test_a_model_and_its_results_stay_until_training_has_caught_up(small, tmp_path, checkpoint):
    folder = ff.train(small, model="fagcn", out=tmp_path / "run", epochs=2, device="cpu").folder
    shutil.copy(folder / CHECKPOINT, tmp_path / "older")
    ff.train(small, out=folder, resume=True, epochs=10, device="cpu")
    (folder / CHECKPOINT).unlink()
    if checkpoint == "older":
        shutil.copy(tmp_path / "older", folder / CHECKPOINT)
    before = saved(folder), (folder / "results.json").read_text()
    for epoch in (3, 9):
        interrupt(small, folder, 0, epoch, epochs=14)
        assert (saved(folder), (folder / "results.json").read_text()) == before
    straight = ff.train(small, model="fagcn", out=tmp_path / "straight", epochs=14, device="cpu")
    assert ff.train(small, out=folder, resume=True, device="cpu").runs == straight.runs
    assert saved(folder) == saved(straight.folder)


def test_a_model_needs_neither_its_checkpoint_nor_the_file_of_its_history(small, tmp_path):
    first, before = ff.train(small, model="fagcn", out=tmp_path, epochs=10), saved(tmp_path)
    for name in (CHECKPOINT, HISTORY):
        (tmp_path / name).unlink()
    assert ff.train(small, out=tmp_path, resume=True, progress=StopAt(0, 0)).runs == first.runs
    assert saved(tmp_path) == before


def test_repeated_epochs_that_go_worse_neither_stop_early_nor_replace_the_model(small, tmp_path, monkeypatch):
    ff.train(small, model="fagcn", out=tmp_path, epochs=8, patience=3, select="loss", device="cpu")
    (tmp_path / CHECKPOINT).unlink()
    before = saved(tmp_path)
    monkeypatch.setattr(epochs, "node_losses", lambda logits, _: logits.sum(1) * 0)
    monkeypatch.setattr(epochs, "loss_and_score", lambda *_: torch.full((2,), 9.0, dtype=torch.float64))
    ff.train(small, out=tmp_path, resume=True, epochs=20, device="cpu", progress=(seen := Watcher()))
    assert seen.epochs == 8 and saved(tmp_path) == before


def test_weights_kept_from_a_diverged_run_outlast_its_older_checkpoint(small, tmp_path, monkeypatch):
    interrupt(small, tmp_path, 0, 1, epochs=20)
    older = (tmp_path / CHECKPOINT).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(DivergedError):
        diverge_in(9, patch)
        ff.train(small, out=tmp_path, resume=True, device="cpu")
    (tmp_path / CHECKPOINT).write_bytes(older)
    before = saved(tmp_path)
    diverge_in(3, monkeypatch)
    with pytest.raises(DivergedError, match="keeps"):
        ff.train(small, out=tmp_path, resume=True, device="cpu")
    assert saved(tmp_path) == before


@pytest.fixture
def meanwhile(monkeypatch):
    """`meanwhile(job)` runs the job while the next training reads its data."""

    def schedule(job):
        def slow_read(*arguments, **how):
            monkeypatch.setattr(request, "open_data", open_data)
            job()
            return open_data(*arguments, **how)

        open_data = request.open_data
        monkeypatch.setattr(request, "open_data", slow_read)

    return schedule


@pytest.mark.parametrize(
    "place, resume, message",
    [
        ("out", True, "trained with lr 0.05"),
        ("out_under", True, "trained with lr 0.05"),
        ("out", False, "already holds a run"),
    ],
)
def test_a_run_that_another_job_wrote_meanwhile_is_not_taken_over(
    small, tmp_path, meanwhile, place, resume, message
):
    options, written = {place: tmp_path / "run", "epochs": 3}, {}

    def other_job():
        ff.train(small, model="fagcn", lr=0.05, **options)
        written.update(contents(tmp_path))

    meanwhile(other_job)
    with pytest.raises(RunFolderError, match=message):
        ff.train(small, model="fagcn", resume=resume, lr=1e-5, **options)
    assert contents(tmp_path) == written


def test_a_run_that_another_job_lengthened_meanwhile_is_not_cut_back(small, tmp_path, meanwhile):
    ff.train(small, model="fagcn", out=tmp_path, epochs=2)
    meanwhile(lambda: ff.train(small, out=tmp_path, resume=True, epochs=5, runs=2))
    assert [run.epochs for run in ff.train(small, out=tmp_path, resume=True).runs] == [5, 5]


def test_the_user_hears_that_epochs_are_repeated(small, tmp_path):
    class Notes(Progress, list):
        def note(self, text):
            self.append(text)

    ff.train(small, model="fagcn", out=tmp_path, epochs=3)
    (tmp_path / CHECKPOINT).unlink()
    ff.train(small, out=tmp_path, resume=True, epochs=4, progress=(notes := Notes()))
    assert "stays until training has reached epoch 3 again" in notes[-1]


def _resume_without_the_checkpoint(data, folder, epochs):
    (run,) = ff.train(data, out=folder, resume=True, epochs=epochs, device="cpu").runs
    assert run.epochs == epochs


def test_ranks_keep_an_ended_run_and_repeat_a_longer_one(small, tmp_path, on_ranks):
    ff.train(small, model="fagcn", out=tmp_path, epochs=5, device="cpu")
    (tmp_path / CHECKPOINT).unlink()
    before = saved(tmp_path)
    on_ranks(2, _resume_without_the_checkpoint, small, tmp_path, 5)
    assert saved(tmp_path) == before
    on_ranks(2, _resume_without_the_checkpoint, small, tmp_path, 7)
    assert len((tmp_path / HISTORY).read_text().splitlines()) == 1 + 7


def test_resuming_removes_the_drafts_that_a_kill_left(small, tmp_path):
    ff.train(small, model="fagcn", out=tmp_path, epochs=2)
    written = [path for path in tmp_path.rglob("[!.]*") if path.is_file()]
    # A block that is entered and never left is what a kill leaves. The last is another command's, at work.
    unfinished = [replacing(path) for path in [*written, tmp_path / "predictions.csv"]]
    drafts = [block.__enter__().parent for block in unfinished]
    ff.train(small, out=tmp_path, resume=True)
    assert [draft.exists() for draft in drafts] == [False] * len(written) + [True]


def test_resuming_mends_the_files_that_follow_from_the_data(small, tmp_path):
    small.ids = np.array([f"n{k}" for k in range(120)], dtype=object)
    ff.train(small, model="residual", out=tmp_path, epochs=2)
    before = contents(tmp_path)
    for name in ("ids.json", "graph.safetensors", "run-0/nodes.safetensors"):
        os.truncate(tmp_path / name, 100)
        with pytest.raises(RunFolderError, match=f"{name}: damaged"):
            ff.predict(tmp_path, small)
        for derived in (HISTORY, "run-0/report.json"):
            os.truncate(tmp_path / derived, 10)
        ff.train(small, out=tmp_path, resume=True)
        assert contents(tmp_path) == before
