"""The one training loop. It runs the epochs of one run, and keeps its best model whole on disk."""

import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor, tensor

from fastfagcn.progress import stage
from fastfagcn.training import ranks
from fastfagcn.training.calibration import calibrate, rarity
from fastfagcn.training.epochs import Run
from fastfagcn.training.errors import DivergedError, RunFolderError
from fastfagcn.training.optimizer import autocast
from fastfagcn.training.preparation import Task, Training
from fastfagcn.training.runs.saved_model import SavedModel

# Checkpoints are this far apart, or further if they would take more than the given share of the time.
CHECKPOINT_SECONDS = 1.0
CHECKPOINT_SHARE = 0.03
_SETTLING_BATCHES = 20


class Fitted(NamedTuple):
    """How far a run has got: the state to go on from, and its best model."""

    state: dict[str, Tensor] | None
    best: SavedModel


def fit(training: Training, task: Task, title: str, begun: Fitted | None = None) -> Fitted:
    """Train one run to its end, from where `begun` or the run folder left off."""
    settings, folder, progress = training.manifest.settings, training.folder, training.progress
    folder.save_nodes(task.index, task.known_nodes)
    state, best = begun or folder.load_progress(task.index) or (None, None)
    if best is not None and len(best.history) >= settings.last_epoch(best.epoch):
        return Fitted(state, best)
    run = Run(training, task, least_epochs=0 if best is None else len(best.history))
    keeper = _Keeper(training, task, run, best)
    try:
        if state is not None:
            run.load_state(state)
    except (KeyError, RuntimeError, ValueError) as error:
        path = folder.checkpoint_path(task.index)
        raise RunFolderError(f"{path}: is not a checkpoint of this run") from error
    if run.history and begun is None:
        progress.note(f"resuming {title} after epoch {len(run.history)}")
    if len(run.history) < run.least_epochs:
        progress.note(
            f"{title} has no checkpoint as late as its saved model, which stays until training has "
            f"reached epoch {run.least_epochs} again"
        )
    try:
        with stage(title, settings.epochs, "epochs", len(run.history)) as epochs:
            while run.epochs_left:
                run.advance()
                if run.epochs_left:
                    keeper.save_if_due()
                last, best_val = run.history[-1], run.history[run.best_epoch - 1].val
                epochs.done = len(run.history)
                epochs.detail = f"loss {last.train_loss:.3f}, best val {best_val:.2%}"
                progress.advanced(task.index, run)
    except DivergedError as error:
        kept = ""
        if folder.is_kept:
            keeper.save_best()
            kept = f"{folder.path} keeps the last good checkpoint and the best weights; "
            kept = kept if keeper.best else f"{title} had no good epoch to keep; "
        raise DivergedError(f"{error}; {kept}try a smaller --lr, or --scaling columns") from None
    finally:
        run.release()
    keeper.save_checkpoint()
    keeper.save_best()
    assert keeper.best is not None
    return Fitted(run.state(), keeper.best)


class _Keeper:
    """Saves a run. A model is finished before it is written, and replaces only one that it has surpassed."""

    def __init__(self, training: Training, task: Task, run: Run, best: SavedModel | None) -> None:
        self._training, self._task, self._run = training, task, run
        self.best, self._finished_epoch = best, 0
        # Saving a model takes passes over the graph, to calibrate it. It has a pace of its own, so that this
        # time does not make checkpoints rarer.
        self._checkpoints, self._models = _Pace(CHECKPOINT_SECONDS), _Pace(0)

    def save_if_due(self) -> None:
        if self._training.folder.is_kept and self._checkpoints.call_if_due(self.save_checkpoint):
            self._models.call_if_due(self.save_best)

    def save_checkpoint(self) -> None:
        self._training.folder.save_checkpoint(self._task.index, self._run.state())

    def save_best(self) -> None:
        run = self._run
        if not run.history or not (self.best is None or run.has_surpassed(self.best)):
            return
        if self.best is None or run.best_epoch != self._finished_epoch:
            self.best, self._finished_epoch = self._finish(), run.best_epoch
        self.best = self.best._replace(history=run.history.copy())
        self._training.folder.save_model(self._task.index, self.best)

    def _finish(self) -> SavedModel:
        """The best weights with all else that predicting needs. It works on a copy, so training goes on."""
        training, task, run = self._training, self._task, self._run
        settings, metric, engine = training.manifest.settings, training.manifest.metric, training.engine
        model = training.new_model(task.index, run.best_weights)
        rarities = rarity(task.class_sizes, metric) * settings.balance
        calibration = without_labels = calibrate(task.outputs(model, "val"), metric, rarities)
        if settings.reads_labels:
            # Few steps hid all labels, so the norms' statistics for that case lag far behind the weights.
            batches = islice(task.batches(model)(), _SETTLING_BATCHES)
            with autocast(settings, engine.device):
                model.settle_statistics(partial(batch.forward, None) for batch in batches)
            without_labels = calibrate(task.outputs(model, "val", show_labels=False), metric, rarities)
        return SavedModel(model.state_dict(), run.best_epoch, run.history, calibration, without_labels)


class _Pace:
    """Lets work take only a small share of the time. All ranks follow rank 0's clock."""

    def __init__(self, least_seconds: float) -> None:
        self._least_seconds, self._due = least_seconds, -np.inf

    def call_if_due(self, work: Callable[[], None]) -> bool:
        started = time.monotonic()
        if is_due := bool(ranks.agreed(tensor(int(started >= self._due)))):
            work()
            self._due = started + max(self._least_seconds, (time.monotonic() - started) / CHECKPOINT_SHARE)
        return is_due
