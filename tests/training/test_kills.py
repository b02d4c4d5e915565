"""Wherever a training is killed, the folder keeps a model as good as it had, and resumes to the same end."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fastfagcn as ff
from fastfagcn.training import candidates
from fastfagcn.training.errors import RunFolderError
from tests.training.test_label_input import communities

pytestmark = [pytest.mark.usefixtures("every_epoch_is_saved"), pytest.mark.filterwarnings("ignore")]
OPTIONS = {"hidden": 16, "layers": 2, "runs": 2, "device": "cpu"}


def states_during(training, folder, monkeypatch):
    """A copy of the folder from before each change to it: all that a kill could leave, drafts included."""
    states = []

    def watching(change):
        def copy_and_change(path, *arguments, **options):
            if Path(path).is_relative_to(folder) and Path(path).exists():
                states.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(states)}")))
            return change(path, *arguments, **options)

        return copy_and_change

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", watching(Path.replace))
        patch.setattr(Path, "unlink", watching(Path.unlink))
        patch.setattr(shutil, "rmtree", watching(shutil.rmtree))
        result = training()
    return result, states


def answers(folder, **how):
    """The probabilities on the training graph, and on a new one that has no labels."""
    return np.hstack([ff.predict(folder, communities(seed), **how).filter(like="p_") for seed in (0, 1)])


def check_states(states, end, best_val, **resuming):
    """A model predicts as it would have, had its run ended with that epoch."""
    data, ended = communities(0), {}
    for folder in states:
        try:
            trained = ff.load_run(folder)
        except RunFolderError:
            assert best_val is None, f"{folder} lost its model"
        else:
            assert trained.saved.val >= (best_val or 0), folder
            best_val, key = trained.saved.val, (trained.manifest.settings.model, trained.run, trained.epoch)
            if key not in ended:
                settings = {**trained.manifest.settings.as_dict(), "epochs": trained.epoch}
                unbroken = ff.train(
                    data, out=folder.with_name(f"{folder.name}-ended"), device="cpu", **settings
                )
                ended[key] = answers(unbroken.folder, run=trained.run, device="cpu")
            np.testing.assert_array_equal(answers(folder, device="cpu"), ended[key], err_msg=str(folder))
        resumed = ff.train(data, out=folder, resume=True, **resuming)
        assert (resumed.runs, resumed.choice) == (end.runs, end.choice), folder
        assert not (folder / "trials").exists() and not list(folder.rglob("*.partial"))


@pytest.mark.slow
def test_a_new_training_and_a_longer_one_survive_a_kill_at_every_write(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "TRIAL_STEPS", dict.fromkeys(candidates.TRIAL_STEPS, 1))
    monkeypatch.setattr(candidates, "_LEAST_EPOCHS", 5)
    data, folder, options = communities(0), tmp_path / "first", {**OPTIONS, "lr": 0.1}
    first, states = states_during(
        lambda: ff.train(data, out=folder, epochs=6, **options), folder, monkeypatch
    )
    assert first.settings.reads_labels
    check_states(states, first, None, epochs=6, **options)

    folder, best_val = shutil.copytree(folder, tmp_path / "longer"), max(run.val for run in first.runs)
    longer, more_states = states_during(
        lambda: ff.train(data, out=folder, resume=True, epochs=8, device="cpu"), folder, monkeypatch
    )
    check_states(more_states, longer, best_val, epochs=8, device="cpu")
    assert len(states) + len(more_states) >= 100
