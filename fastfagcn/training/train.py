"""From data to trained models: the function under `fastfagcn train`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from fastfagcn.data import Dataset
from fastfagcn.data.options import TableOptions
from fastfagcn.distributed.collectives import naming_lost_peers
from fastfagcn.training import ranks
from fastfagcn.training.choice import choose
from fastfagcn.training.edges import describe_edges
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.fit import Fitted, fit
from fastfagcn.training.forecast import forecast
from fastfagcn.training.metrics import METRIC_NAMES
from fastfagcn.training.preparation import Task, Training, open_training
from fastfagcn.training.request import Request
from fastfagcn.training.results import Progress, RunResult, TrainResult
from fastfagcn.training.results.report import make_report
from fastfagcn.training.settings import take_user_model
from fastfagcn.training.splits import uses_public_splits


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
            runs, epochs, seed and dropout. By default `model` is "auto", which tries a few models and keeps
            the best on validation. It may also be a module of your own that takes `(x, edge_index)`, of
            which each run trains a copy, or a function that makes one for each run.

    Example:
        >>> result = train(epochs=20)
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
        user_model, tables = take_user_model(options), TableOptions.take(options)
        request = Request(data, tables, preset, options, user_model is not None, device)
        folder, dataset, manifest = request.open(out, out_under, resume, stack)
        _announce_data(dataset, progress)
        trial = None
        if manifest.choice is not None and not manifest.choice.is_made:
            manifest, trial = choose(dataset, manifest, device, folder, progress)
        training = stack.enter_context(open_training(dataset, manifest, device, folder, progress, user_model))
        folder.start(manifest, dataset, training.first_weights)
        del dataset  # From here on the engine alone holds the edges and features, in the form that it needs.
        _announce_model(training)
        return _train_runs(training, trial)


def _train_runs(training: Training, trial: Fitted | None) -> TrainResult:
    manifest, folder, runs = training.manifest, training.folder, list[RunResult]()
    for index in range(manifest.settings.runs):
        task = Task(training, index)
        saved = fit(training, task, f"run {index}", trial if index == 0 else None).best
        report = make_report(training, task, saved)
        folder.save_report(index, saved, vars(report))
        if all(saved.val > earlier.val for earlier in runs):
            best = index, saved.weights
        runs.append(
            RunResult(
                seed=manifest.settings.seed + index,
                epochs=len(saved.history),
                best_epoch=saved.epoch,
                val=saved.val,
                test=report.score if len(task.split.test) else None,
                final_loss=saved.history[-1].train_loss,
                history=saved.history,
                report=report,
            )
        )
        training.progress.finished(index, runs[-1])
    result = TrainResult(
        name=training.labels.name,
        settings=manifest.settings,
        metric=manifest.metric,
        runs=runs,
        model=training.new_model(*best).eval(),
        device=str(training.engine.device),
        folder=folder.path if folder.is_kept else None,
        class_names=manifest.class_names,
        choice=manifest.choice,
    )
    folder.save_results(result.as_dict())
    return result


def _announce_data(dataset: Dataset, progress: Progress) -> None:
    progress.note(
        f"{dataset.name}: {dataset.num_nodes:,} nodes, {dataset.num_edges:,} edges, "
        f"{dataset.num_features:,} features, {dataset.num_classes} classes"
    )
    for line in dataset.notes:
        progress.note(f"  {line}")


def _announce_model(training: Training) -> None:
    manifest, settings, device = training.manifest, training.manifest.settings, training.engine.device
    notes = [describe_edges(settings, manifest.weighting), *training.engine.notes]
    if manifest.choice is not None and len(manifest.choice.candidates) == 1:
        notes.append(
            "no other model is tried, as none both suits this training and is sure to fit the memory"
        )
    split = "the data's splits" if uses_public_splits(training.labels, settings) else "60/20/20 splits"
    scaled = "" if manifest.scaling.kind == "none" else f", features scaled by {manifest.scaling.kind}"
    if manifest.scaling.curves:
        scaled += f", {len(manifest.scaling.curves):,} of them by rank"
    notes.append(
        f"training {settings.model} on {device} in {settings.precision} for {METRIC_NAMES[manifest.metric]}, "
        f"with {split}{scaled}"
    )
    if training.progress.wants_forecast:
        notes += forecast(manifest.num_nodes, settings, device)
    for note in notes:
        training.progress.note(note)
