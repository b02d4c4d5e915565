"""From data to trained models: the function under `fastfagcn train`."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastfagcn.data import Dataset
from fastfagcn.data.options import TableOptions
from fastfagcn.distributed.collectives import naming_lost_peers
from fastfagcn.training import ranks
from fastfagcn.training.custom import Start, start_from, take_custom
from fastfagcn.training.custom_engine import CustomEngine
from fastfagcn.training.duration import describe_remedies, forecast_epoch_seconds, format_duration
from fastfagcn.training.engines import open_engine
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.manifest import Manifest
from fastfagcn.training.memory import advising_on_memory, check_fits, memory_advice
from fastfagcn.training.minibatch import MiniBatchEngine
from fastfagcn.training.models import build_model
from fastfagcn.training.partitioned import PartitionedEngine
from fastfagcn.training.request import Request, folder_name
from fastfagcn.training.results import Progress, TrainResult
from fastfagcn.training.run_folder import RunFolder
from fastfagcn.training.task import split_of_run, uses_public_splits
from fastfagcn.training.trainer import Trainer
from fastfagcn.training.trials import Trials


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
        custom, tables = take_custom(options), TableOptions.take(options)
        request = Request(data, tables, preset, options, resume, custom, device)
        folder = None if out is None else RunFolder(out)
        if folder is None and out_under is not None and resume:
            folder, dataset, manifest = request.open_latest(Path(out_under))
        else:
            dataset, manifest = request.open(folder)
        if folder is None and out_under is not None:
            name = folder_name(dataset.name, request.model_name())
            folder = ranks.from_main(RunFolder.numbered, Path(out_under), name)
        if folder is not None:
            # Only what is seen under the lock counts: another training may have come and gone since `open`.
            ranks.from_main(folder.lock, stack)
            dataset, manifest = request.reopen(folder, dataset, manifest)
        _announce_data(dataset, progress)
        head_start = None
        if manifest.choice is not None and not manifest.choice.is_made:
            progress.note(f"trying {len(manifest.choice.candidates)} models on the validation nodes")
            if folder is not None:
                ranks.from_main(folder.start, manifest, dataset)
            manifest, head_start = Trials(dataset, manifest, device, folder, progress).choose()
        stack.enter_context(advising_on_memory(device, memory_advice(manifest.settings)))
        _announce_model(dataset, manifest, device, progress)
        engine = stack.enter_context(open_engine(dataset, manifest.settings, manifest.scaling, device))
        if isinstance(engine, PartitionedEngine):
            progress.note(engine.describe())
        if isinstance(engine, MiniBatchEngine):
            batch = engine.typical_batch(split_of_run(dataset, manifest.settings, 0))
            check_fits(dataset, manifest.settings, device, batch)
            del batch
        if custom is None:
            start = Start(partial(build_model, manifest.settings, *manifest.sizes))
        else:
            assert isinstance(engine, CustomEngine)
            ranks.seed_epoch(device, manifest.settings.seed, 0)
            start = start_from(custom, engine, folder)
            if engine.drops_weights:
                progress.note("model's forward has no argument edge_weight, so it counts all edges alike")
        if folder is not None:
            ranks.from_main(folder.start, manifest, dataset, start.weights)
        # From here on the engine alone holds the edges and features, in the form that it needs.
        dataset = replace(dataset, edge_index=np.empty((2, 0), np.int32), edge_weight=None, x=None)
        return Trainer(dataset, manifest, engine, device, folder, progress, start.new_model).train(head_start)


def _announce_data(dataset: Dataset, progress: Progress) -> None:
    progress.note(
        f"{dataset.name}: {dataset.num_nodes:,} nodes, {dataset.num_edges:,} edges, "
        f"{dataset.num_features:,} features, {dataset.num_classes} classes"
    )
    for line in dataset.notes:
        progress.note(f"  {line}")


def _announce_model(dataset: Dataset, manifest: Manifest, device: torch.device, progress: Progress) -> None:
    settings, choice = manifest.settings, manifest.choice
    if choice is not None and len(choice.candidates) == 1:
        progress.note(
            "no other model is tried, as none both suits this training and is sure to fit the memory"
        )
    if dataset.edge_weight is not None and settings.kind.ignores_weights:
        progress.note(f"the {settings.model} model cannot use the edge weights, and counts all edges alike")
    split = "the data's splits" if uses_public_splits(dataset, settings) else "60/20/20 splits"
    scaled = "" if manifest.scaling.kind == "none" else f", features scaled by {manifest.scaling.kind}"
    progress.note(f"training {settings.model} on {device} in {settings.precision}, with {split}{scaled}")
    if progress.wants_forecast and (seconds := forecast_epoch_seconds(dataset.num_nodes, settings, device)):
        progress.note(
            f"estimated time: {format_duration(seconds)} an epoch, up to "
            f"{format_duration(seconds * settings.epochs * settings.runs)} in all "
            f"(quadratic in the nodes; {describe_remedies(settings)} is linear)"
        )
