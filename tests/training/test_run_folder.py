import json
import math
import re
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fastfagcn as ff
from fastfagcn.data import save_dataset
from fastfagcn.training import memory
from fastfagcn.training.epochs import Run
from fastfagcn.training.errors import DivergedError, RunFolderError
from fastfagcn.training.results import Progress
from fastfagcn.training.runs.manifest import checksum_of
from fastfagcn.training.runs.writer import FolderWriter

OPTIONS = {"epochs": 12, "runs": 2, "hidden": 8}


class StopAt(Progress):
    def __init__(self, run, epoch):
        self.place = run, epoch

    def advanced(self, index, run):
        if (index, len(run.history)) >= self.place:
            raise KeyboardInterrupt


@pytest.fixture
def folder(small, tmp_path):
    return ff.train(small, model="fagcn", out=tmp_path / "run", epochs=3).folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_folder_holds_the_settings_the_maps_the_history_and_the_results(small, tmp_path):
    small.ids, small.class_names = (small.y.cumsum() + range(120)).astype(str), list("abcd")
    result = ff.train(small, model="fagcn", out=tmp_path, **OPTIONS)
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert (manifest["format_version"], manifest["class_names"]) == (3, list("abcd"))
    assert manifest["settings"] == result.settings.as_dict()
    assert json.loads((tmp_path / "ids.json").read_text()) == list(small.ids)
    assert json.loads((tmp_path / "results.json").read_text()) == result.as_dict()
    history = pd.read_csv(tmp_path / "run-1" / "history.csv", index_col="epoch")
    assert history.to_numpy() == pytest.approx(np.array(result.runs[1].history))
    torch.testing.assert_close(ff.load_run(tmp_path).model.state_dict(), result.model.cpu().state_dict())


@pytest.mark.usefixtures("every_epoch_is_saved")
@pytest.mark.parametrize(
    "place, extra",
    [
        ((0, 5), {}),
        ((1, 4), {"patience": 4, "lr": 0.2}),
        ((0, 5), {"precision": "float16"}),
        ((1, 5), {"model": "sata"}),
    ],
)
def test_an_interrupted_training_resumes_to_the_same_result(small, tmp_path, device, place, extra):
    options = {"model": "fagcn", **OPTIONS, **extra, "device": device}
    with pytest.raises(KeyboardInterrupt):
        ff.train(small, out=tmp_path, progress=StopAt(*place), **options)
    resumed, straight = ff.train(small, out=tmp_path, resume=True, device=device), ff.train(small, **options)
    assert resumed.runs == straight.runs
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)


def test_resuming_trains_only_the_epochs_that_are_left(small, folder):
    class Epochs(Progress, list):
        def advanced(self, index, run):
            self.append((index, len(run.history)))

    longer = ff.train(small, out=folder, resume=True, epochs=5, runs=2, progress=(seen := Epochs()))
    assert seen[0] == (0, 4) and seen[-1] == (1, 5)
    assert longer.runs == ff.train(small, model="fagcn", epochs=5, runs=2).runs


def test_resume_begins_a_run_that_was_killed_before_it_saved_anything(small, tmp_path):
    (tmp_path / ".lock").touch()
    assert ff.train(small, model="fagcn", out=tmp_path, resume=True, epochs=2).runs[0].epochs == 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "already holds a run"),
        ({"resume": True, "lr": 0.5}, "trained with lr 0.01, and cannot resume with 0.5"),
        ({"resume": True, "epochs": 2}, "trained with epochs 3"),
        ({"resume": True, "model": "sata"}, "trained with model fagcn"),
        ({"resume": True, "preset": "cora"}, "cannot resume with"),
    ],
)
def test_a_run_is_not_overwritten(small, folder, options, message):
    before = contents(folder)
    with pytest.raises(RunFolderError, match=message):
        ff.train(small, out=folder, **options)
    assert contents(folder) == before


@pytest.mark.parametrize("field", ["x", "y", "edge_index"])
def test_other_data_cannot_resume_a_run(small, folder, field):
    with pytest.raises(RunFolderError, match="is not the data"):
        ff.train(replace(small, **{field: getattr(small, field)[::-1]}), out=folder, resume=True)


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_of_other_files_is_left_alone(small, tmp_path, resume):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(RunFolderError, match="is not empty"):
        ff.train(small, out=tmp_path, resume=resume)
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_a_folder_is_free_again_after_a_training_that_saved_nothing(small, tmp_path):
    (tmp_path / "run.json").write_text('{"by": "another program"}')
    with pytest.raises(RunFolderError, match=r"run\.json"):
        ff.train(small, model="fagcn", out=tmp_path)
    (tmp_path / "run.json").unlink()
    with pytest.raises(DivergedError, match="no good epoch"):
        ff.train(small, model="fagcn", out=tmp_path, lr=1e37)
    assert ff.train(small, model="fagcn", out=tmp_path, epochs=1).runs[0].epochs == 1


def test_two_trainings_cannot_share_a_folder(small, folder):
    with ExitStack() as stack:
        FolderWriter(folder).lock(stack)
        with pytest.raises(RunFolderError, match="in use"):
            ff.train(small, out=folder, resume=True)


def test_numbered_folders_are_new_unless_resumed(small, tmp_path):
    names = [
        ff.train(small, model="fagcn", out_under=tmp_path, epochs=1, resume=on).folder.name
        for on in (True, False, True)
    ]
    assert names == ["heterophilous-fagcn-1", "heterophilous-fagcn-2", "heterophilous-fagcn-2"]


def test_the_last_run_is_resumed_within_the_memory_of_its_own_settings(small, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "device_memory", lambda device: 100_000)
    ff.train(small, model="fagcn", out_under=tmp_path, epochs=1, batch_size=5, fanout=(1, 1))
    assert ff.train(small, model="fagcn", out_under=tmp_path, epochs=2, resume=True).settings.batch_size == 5


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[:-9],
    "one bit": lambda data: data[:-9] + bytes([data[-9] ^ 0x80]) + data[-8:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["run.json", "run-0/checkpoint.safetensors", "run-0/model.safetensors"])
def test_a_damaged_file_is_named_and_nothing_more_is_lost(small, folder, name, damage):
    (folder / name).write_bytes(DAMAGE[damage]((folder / name).read_bytes()))
    before = contents(folder)
    with pytest.raises(RunFolderError, match=f"{name}: damaged"):
        ff.train(small, out=folder, resume=True)
    if "checkpoint" not in name:
        with pytest.raises(RunFolderError, match=f"{name}: damaged"):
            ff.predict(folder, small)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"format_version": 4}, "run.json: has format version 4"),
        (
            {"encoder": {"columns": [], "num_features": 10**9, "sparse": False}},
            "model.safetensors: does not fit",
        ),
        ({"settings": {"hidden": "wide"}}, "run.json: damaged"),
        ({"class_names": 4}, "run.json: damaged"),
        ({"scaling": {"kind": "columns", "factor": [1.0], "curves": []}}, "run.json: damaged"),
        ({"source": {"kind": "file", "data": 3, "tables": {}}}, "run.json: damaged"),
    ],
)
def test_a_senseless_manifest_is_refused_even_with_the_right_checksum(folder, changes, message):
    path = folder / "run.json"
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({**values, "crc32": checksum_of(values)}))
    with pytest.raises(RunFolderError, match=message):
        ff.load_run(folder)


def test_any_changed_digit_of_the_manifest_is_noticed_but_not_its_layout_or_paths(small, tmp_path):
    save_dataset(replace(small, x=10 * small.x[:, :2] + 50), tmp_path / "data")
    folder = ff.train(tmp_path / "data", model="fagcn", out=tmp_path / "run", epochs=1).folder
    path, expected = folder / "run.json", ff.predict(folder)
    values = json.loads(path.read_text())
    values["source"]["data"] = str((tmp_path / "data").rename(tmp_path / "moved"))
    path.write_text(text := json.dumps(values, sort_keys=True))
    assert ff.predict(folder).equals(expected)
    for number in re.finditer(r"(?<=[ \[])\d|(?<=[ \[]-)\d", text):
        path.write_text(f"{text[: number.start()]}{int(number[0]) % 9 + 1}{text[number.end() :]}")
        with pytest.raises(RunFolderError, match=r"run\.json: (damaged|has format version)"):
            ff.load_run(folder)


def test_a_nan_loss_stops_the_run_and_keeps_what_came_before(small, tmp_path, device, monkeypatch):
    good = ff.train(small, model="fagcn", epochs=8, device=device)
    steps, summed_loss = torch.zeros((), device=device), Run._summed_loss
    with monkeypatch.context() as patch:
        poison = lambda *args: summed_loss(*args) * torch.where(steps.add_(1) == 9, math.nan, 1.0)  # noqa: E731
        patch.setattr(Run, "_summed_loss", poison)
        with pytest.raises(
            DivergedError, match=r"NaN or infinite in epoch 9; .* keeps the last good checkpoint"
        ):
            ff.train(small, model="fagcn", out=tmp_path, epochs=20, device=device)
    torch.testing.assert_close(ff.load_run(tmp_path).model.state_dict(), good.model.cpu().state_dict())
    resumed = ff.train(small, out=tmp_path, resume=True, device=device)
    assert resumed.runs == ff.train(small, model="fagcn", epochs=20, device=device).runs
