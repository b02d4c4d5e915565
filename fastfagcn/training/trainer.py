"""The runs of one model through one engine, with their checkpoints and results."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastfagcn.data import Dataset, Split
from fastfagcn.progress import stage
from fastfagcn.training import ranks
from fastfagcn.training.engines import Engine
from fastfagcn.training.errors import DivergedError, RunFolderError
from fastfagcn.training.known_nodes import KnownNodes
from fastfagcn.training.loop import Run
from fastfagcn.training.manifest import Manifest
from fastfagcn.training.report import Report, make_report
from fastfagcn.training.results import Progress, RunResult, TrainResult
from fastfagcn.training.run_folder import RunFolder, SavedRun
from fastfagcn.training.task import labels_of, split_of_run

# Checkpoints are this far apart, or further if they would take more than the given share of the time.
CHECKPOINT_SECONDS = 1.0
CHECKPOINT_SHARE = 0.03


class Trial(NamedTuple):
    """A short first run: its best validation score, perhaps its test score, and the state at its end."""

    val: float
    test: float | None
    state: dict[str, Tensor]


@dataclass
class Trainer:
    dataset: Dataset
    manifest: Manifest
    engine: Engine
    device: torch.device
    folder: RunFolder | None
    progress: Progress
    new_model: Callable[[], nn.Module]

    def train(self, head_start: dict[str, Tensor] | None = None) -> TrainResult:
        """All runs. The first goes on from `head_start`, its trial's state, unless it has a checkpoint."""
        manifest, results = self.manifest, list[RunResult]()
        for index in range(manifest.settings.runs):
            result, model = self._train_run(index, head_start if index == 0 else None)
            if all(result.val > earlier.val for earlier in results):
                best_model = model
            results.append(result)
            self.progress.finished(index, result)
        outcome = TrainResult(
            name=self.dataset.name,
            settings=manifest.settings,
            metric=manifest.metric,
            runs=results,
            model=best_model,
            device=str(self.device),
            folder=None if self.folder is None else self.folder.path,
            class_names=manifest.class_names,
            choice=manifest.choice,
        )
        if self.folder is not None and ranks.is_main():
            self.folder.write_results(outcome.as_dict())
        return outcome

    def try_out(self, title: str, is_tested: bool) -> Trial:
        """Train the first run, without a result."""
        model, split = self._begin(0)
        run = self._fit(0, title, model, None, None)
        state, test = {name: value.clone() for name, value in run.state().items()}, None
        if is_tested:
            model.load_state_dict(run.best_weights)
            test = self._report(split).score
        return Trial(run.history[run.best_epoch - 1].val, test, state)

    def _begin(self, index: int) -> tuple[nn.Module, Split]:
        settings = self.manifest.settings
        split = split_of_run(self.dataset, settings, index)
        ranks.seed_epoch(self.device, settings.seed + index, 0)
        model = self.new_model()
        self.engine.start(model.to(self.device), split, self.manifest.metric)
        return model, split

    def _train_run(self, index: int, head_start: dict[str, Tensor] | None) -> tuple[RunResult, nn.Module]:
        settings, (model, split) = self.manifest.settings, self._begin(index)
        saved = None if self.folder is None else ranks.from_main(self.folder.load_best, index)
        has_ended = saved is not None and len(saved.history) >= settings.last_epoch(saved.best_epoch)
        run = saved if saved and has_ended else self._fit(index, f"run {index}", model, saved, head_start)
        model.zero_grad()
        try:
            model.load_state_dict(run.best_weights)
            best, last = run.history[run.best_epoch - 1], run.history[-1]
        except (RuntimeError, IndexError) as error:
            assert self.folder is not None
            raise RunFolderError(f"{self.folder.model_path(index)}: is not a model of this run") from error
        if settings.reads_labels:
            ranks.seed_epoch(self.device, settings.seed + index, 0)
            self.engine.settle_without_labels()
            if self.folder is not None:
                self.folder.save_model(index, model.state_dict(), run.best_epoch, best.val)
        report = self._report(split)
        if self.folder is not None and ranks.is_main():
            self._save_split(self.folder, index)
            self.folder.write_report(index, report)
        result = RunResult(
            seed=settings.seed + index,
            epochs=len(run.history),
            best_epoch=run.best_epoch,
            val=best.val,
            test=report.score if len(split.test) else None,
            final_loss=last.train_loss,
            history=run.history,
            report=report,
        )
        return result, model.eval()

    @stage("testing")
    def _report(self, split: Split) -> Report:
        manifest, dataset = self.manifest, self.dataset
        class_sizes = np.bincount(labels_of(dataset)[split.train], minlength=dataset.num_classes)
        return make_report(self.engine, manifest.settings, manifest.metric, class_sizes, len(split.test) > 0)

    def _fit(
        self,
        index: int,
        title: str,
        model: nn.Module,
        saved: SavedRun | None,
        head_start: dict[str, Tensor] | None,
    ) -> Run:
        settings = self.manifest.settings
        run = Run(self.engine, model, settings, settings.seed + index, self.device)
        if saved is not None:
            # A kill between their two writes leaves the history behind the model.
            run.saved_epochs = max(len(saved.history), saved.best_epoch)
        try:
            self._restore(index, title, run, head_start)
            self._run_epochs(index, title, run)
        except DivergedError as error:
            raise DivergedError(f"{error}; {self._keep_best_and_advise(index, run)}") from None
        finally:
            run.release()
        return run

    def _restore(self, index: int, title: str, run: Run, head_start: dict[str, Tensor] | None) -> None:
        folder = self.folder
        if folder is not None and (state := ranks.from_main(folder.load_checkpoint, index)) is not None:
            try:
                run.load_state(state)
            except (KeyError, RuntimeError, ValueError) as error:
                path = folder.checkpoint_path(index)
                raise RunFolderError(f"{path}: is not a checkpoint of this run") from error
            self.progress.note(f"resuming {title} after epoch {len(run.history)}")
        elif head_start is not None:
            run.load_state(head_start)
        if len(run.history) < run.saved_epochs:
            self.progress.note(
                f"run {index} has no checkpoint as late as its saved model, which stays until training has "
                f"reached epoch {run.saved_epochs} again"
            )

    def _run_epochs(self, index: int, title: str, run: Run) -> None:
        folder = self.folder if ranks.is_main() else None
        due = 0.0
        with stage(title, run.settings.epochs, "epochs", len(run.history)) as epochs:
            while run.epochs_left:
                run.advance()
                if folder is not None and run.epochs_left and (now := time.monotonic()) >= due:
                    self._save_split(folder, index)
                    folder.save_checkpoint(index, run)
                    due = now + max(CHECKPOINT_SECONDS, (time.monotonic() - now) / CHECKPOINT_SHARE)
                last, best = run.history[-1], run.history[run.best_epoch - 1]
                epochs.done = len(run.history)
                epochs.detail = f"loss {last.train_loss:.3f}, best val {best.val:.2%}"
                self.progress.advanced(index, run)
        if folder is not None:
            self._save_split(folder, index)
            folder.save_checkpoint(index, run)

    def _save_split(self, folder: RunFolder, index: int) -> None:
        """Once, just before the first model: until then the folder counts as free."""
        if not folder.nodes_path(index).exists():
            split = split_of_run(self.dataset, self.manifest.settings, index)
            folder.save_nodes(index, KnownNodes.of(labels_of(self.dataset), split))

    def _keep_best_and_advise(self, index: int, run: Run) -> str:
        """Keep the best weights from before the loss diverged, and say what to do."""
        advice = "try a smaller --lr, or --scaling columns"
        if self.folder is None:
            return advice
        if not run.history and not run.saved_epochs:
            return f"run {index} had no good epoch to keep; {advice}"
        if ranks.is_main():
            self._save_split(self.folder, index)
            self.folder.save_best(index, run)
        return f"{self.folder.path} keeps the last good checkpoint and the best weights; {advice}"
