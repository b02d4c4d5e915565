"""From data to trained models: the function under `fastfagcn train`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fastfagcn.data import Dataset
from fastfagcn.data.options import TableOptions
from fastfagcn.distributed.collectives import naming_lost_peers
from fastfagcn.progress import stage
from fastfagcn.training import ranks
from fastfagcn.training.custom import Start, start_from, take_custom
from fastfagcn.training.custom_engine import CustomEngine
from fastfagcn.training.duration import describe_remedies, forecast_epoch_seconds, format_duration
from fastfagcn.training.engines import Engine, open_engine
from fastfagcn.training.errors import DivergedError, RunFolderError, SettingsError
from fastfagcn.training.loop import Run
from fastfagcn.training.manifest import Manifest
from fastfagcn.training.memory import advising_on_memory, check_fits, memory_advice
from fastfagcn.training.minibatch import MiniBatchEngine
from fastfagcn.training.models import build_model
from fastfagcn.training.partitioned import PartitionedEngine
from fastfagcn.training.request import Request, folder_name
from fastfagcn.training.results import Progress, RunResult, TrainResult
from fastfagcn.training.run_folder import RunFolder, SavedRun
from fastfagcn.training.task import split_of_run, uses_public_splits

# Checkpoints are this far apart, or further if they would take more than the given share of the time.
CHECKPOINT_SECONDS = 1.0
CHECKPOINT_SHARE = 0.03


def train(
    data: Any = None,
    *,
    preset: str | None = None,
    out: str | Path | None = None,
    out_under: str | Path | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> TrainResult:
    """Train a node classifier, once or several times, and score it at its best validation epoch.

    Args:
        data: What `load_dataset` takes, or a `Dataset`. By default, a generated heterophilous graph.
        preset: The name of a set of tuned settings, which `options` override.
        out: The run folder to write. It must be new or empty, unless `resume` is set.
        out_under: Instead of `out`, a folder in which to make a numbered run folder.
        resume: Continue the run in `out`, or the last one in `out_under`, or begin it if there is none.
            Its data and settings need not be given again; `epochs` and `runs` may grow.
        device: By default a GPU, if there is one.
        progress: A `Progress`, whose methods are called after each epoch and each run.
        options: Those of `load_dataset`, such as nodes and label, and fields of `Settings`, such as model,
            runs, epochs, seed and dropout. `model` may also be a module of your own that takes
            `(x, edge_index)`, of which each run trains a copy, or a function that makes one for each run.

    Example:
        >>> result = train(epochs=50)
        >>> result.metric, result.test_mean > 0.5
        ('accuracy', True)
    """
    if resume and out is None and out_under is None:
        raise SettingsError("resume needs out, the run folder to continue")
    device = ranks.choose_device(device)
    progress = progress if progress is not None and ranks.is_main() else Progress()
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # This also undoes a caller's `no_grad`.
        stack.enter_context(ranks.working_on(device))
        stack.enter_context(ranks.process_group(device))
        stack.enter_context(naming_lost_peers())
        custom, tables = take_custom(options), TableOptions.take(options)
        request = Request(data, tables, preset, options, resume, custom, device)
        folder = None if out is None else RunFolder(out)
        if folder is None and out_under is not None and resume:
            folder, dataset, manifest = request.open_latest(Path(out_under))
        else:
            dataset, manifest = request.open(folder)
        stack.enter_context(advising_on_memory(device, memory_advice(manifest.settings)))
        if folder is None and out_under is not None:
            name = folder_name(dataset.name, manifest.settings)
            folder = ranks.from_main(RunFolder.numbered, Path(out_under), name)
        if folder is not None:
            # Only what is seen under the lock counts: another training may have come and gone since `open`.
            ranks.from_main(folder.lock, stack)
            dataset, manifest = request.reopen(folder, dataset, manifest)
        _announce(dataset, manifest, device, progress)
        engine = stack.enter_context(open_engine(dataset, manifest.settings, manifest.scaling, device))
        if isinstance(engine, PartitionedEngine):
            progress.note(engine.describe())
        if isinstance(engine, MiniBatchEngine):
            batch = engine.typical_batch(split_of_run(dataset, manifest.settings, 0))
            check_fits(dataset, manifest.settings, device, batch)
            del batch
        if custom is None:
            sizes = manifest.num_nodes, manifest.num_features, dataset.num_classes
            start = Start(partial(build_model, manifest.settings, *sizes))
        else:
            assert isinstance(engine, CustomEngine)
            ranks.seed_epoch(device, manifest.settings.seed, 0)
            start = start_from(custom, engine, folder)
        if folder is not None:
            ranks.from_main(folder.start, manifest, dataset, start.weights)
        # From here on the engine alone holds the edges and features, in the form that it needs.
        dataset = replace(dataset, edge_index=np.empty((2, 0), np.int32), x=None)
        return _Trainer(dataset, manifest, engine, device, folder, progress, start.new_model).train()


def _announce(dataset: Dataset, manifest: Manifest, device: torch.device, progress: Progress) -> None:
    settings = manifest.settings
    progress.note(
        f"{dataset.name}: {dataset.num_nodes:,} nodes, {dataset.num_edges:,} edges, "
        f"{dataset.num_features:,} features, {dataset.num_classes} classes"
    )
    for line in dataset.notes:
        progress.note(f"  {line}")
    split = "the data's splits" if uses_public_splits(dataset, settings) else "60/20/20 splits"
    scaled = "" if manifest.scaling.kind == "none" else f", features scaled by {manifest.scaling.kind}"
    progress.note(f"training {settings.model} on {device} in {settings.precision}, with {split}{scaled}")
    if progress.wants_forecast and (seconds := forecast_epoch_seconds(dataset.num_nodes, settings, device)):
        progress.note(
            f"estimated time: {format_duration(seconds)} an epoch, up to "
            f"{format_duration(seconds * settings.epochs * settings.runs)} in all "
            f"(quadratic in the nodes; {describe_remedies(settings)} is linear)"
        )


@dataclass
class _Trainer:
    dataset: Dataset
    manifest: Manifest
    engine: Engine
    device: torch.device
    folder: RunFolder | None
    progress: Progress
    new_model: Callable[[], nn.Module]

    def train(self) -> TrainResult:
        settings, results = self.manifest.settings, list[RunResult]()
        for index in range(settings.runs):
            result, model = self._train_run(index)
            if all(result.val > earlier.val for earlier in results):
                best_model = model
            results.append(result)
            self.progress.finished(index, result)
        path = None if self.folder is None else self.folder.path
        outcome = TrainResult(
            self.dataset.name, settings, self.manifest.metric, results, best_model, str(self.device), path
        )
        if self.folder is not None and ranks.is_main():
            self.folder.write_results(outcome.as_dict())
        return outcome

    def _train_run(self, index: int) -> tuple[RunResult, nn.Module]:
        dataset, settings = self.dataset, self.manifest.settings
        seed, split = settings.seed + index, split_of_run(dataset, settings, index)
        ranks.seed_epoch(self.device, seed, 0)
        model = self.new_model()
        self.engine.start(model.to(self.device), split, self.manifest.metric)
        saved = None if self.folder is None else ranks.from_main(self.folder.load_best, index)
        has_ended = saved is not None and len(saved.history) >= settings.last_epoch(saved.best_epoch)
        run = saved if saved and has_ended else self._fit(index, model, saved)
        model.zero_grad()
        try:
            model.load_state_dict(run.best_weights)
            best, last = run.history[run.best_epoch - 1], run.history[-1]
        except (RuntimeError, IndexError) as error:
            assert self.folder is not None
            raise RunFolderError(f"{self.folder.model_path(index)}: is not a model of this run") from error
        with stage("testing"):
            test = self.engine.evaluate("test")[1].item() if len(split.test) else None
        result = RunResult(
            seed, len(run.history), run.best_epoch, best.val, test, last.train_loss, run.history
        )
        return result, model.eval()

    def _fit(self, index: int, model: nn.Module, saved: SavedRun | None) -> Run:
        settings = self.manifest.settings
        run = Run(self.engine, model, settings, settings.seed + index, self.device)
        if saved is not None:
            # A kill between their two writes leaves the history behind the model.
            run.saved_epochs = max(len(saved.history), saved.best_epoch)
        try:
            self._restore(index, run)
            self._run_epochs(index, run)
        except DivergedError as error:
            raise DivergedError(f"{error}; {self._keep_best_and_advise(index, run)}") from None
        finally:
            run.release()
        return run

    def _restore(self, index: int, run: Run) -> None:
        folder = self.folder
        if folder is not None and (state := ranks.from_main(folder.load_checkpoint, index)) is not None:
            try:
                run.load_state(state)
            except (KeyError, RuntimeError, ValueError) as error:
                path = folder.checkpoint_path(index)
                raise RunFolderError(f"{path}: is not a checkpoint of this run") from error
            self.progress.note(f"resuming run {index} after epoch {len(run.history)}")
        if len(run.history) < run.saved_epochs:
            self.progress.note(
                f"run {index} has no checkpoint as late as its saved model, which stays until training has "
                f"reached epoch {run.saved_epochs} again"
            )

    def _run_epochs(self, index: int, run: Run) -> None:
        folder = self.folder if ranks.is_main() else None
        due = 0.0
        with stage(f"run {index}", run.settings.epochs, "epochs", len(run.history)) as epochs:
            while run.epochs_left:
                run.advance()
                if folder is not None and run.epochs_left and (now := time.monotonic()) >= due:
                    folder.save_checkpoint(index, run)
                    due = now + max(CHECKPOINT_SECONDS, (time.monotonic() - now) / CHECKPOINT_SHARE)
                last, best = run.history[-1], run.history[run.best_epoch - 1]
                epochs.done = len(run.history)
                epochs.detail = f"loss {last.train_loss:.3f}, best val {best.val:.2%}"
                self.progress.advanced(index, run)
        if folder is not None:
            folder.save_checkpoint(index, run)

    def _keep_best_and_advise(self, index: int, run: Run) -> str:
        """Keep the best weights from before the loss diverged, and say what to do."""
        advice = "try a smaller --lr, or --scaling columns"
        if self.folder is None:
            return advice
        if not run.history and not run.saved_epochs:
            return f"run {index} had no good epoch to keep; {advice}"
        if ranks.is_main():
            self.folder.save_best(index, run)
        return f"{self.folder.path} keeps the last good checkpoint and the best weights; {advice}"
