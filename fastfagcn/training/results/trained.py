"""A saved model, ready to run: the function `load_run`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastfagcn.training.engines.module_copy import UserModel, copy_of
from fastfagcn.training.errors import RunFolderError, missing_module
from fastfagcn.training.outline import model_outline
from fastfagcn.training.runs.folder import RunFolder
from fastfagcn.training.runs.manifest import Manifest
from fastfagcn.training.runs.saved_model import SavedModel, load_weights


@dataclass(frozen=True)
class TrainedModel:
    """The model of one run, in evaluation mode. Its input must first pass through `manifest.scaling`."""

    model: Any
    run: int
    manifest: Manifest
    saved: SavedModel
    folder: RunFolder

    @property
    def epoch(self) -> int:
        return self.saved.epoch


def load_run(
    folder: str | Path,
    *,
    run: int | None = None,
    device: str | torch.device = "cpu",
    model: UserModel | None = None,
) -> TrainedModel:
    """Read the best weights of a run; by default, of the run with the best validation score.

    A run of your own module needs that `model` again. The weights are put into a copy of it.
    """
    own_folder, manifest, run, saved = RunFolder(folder).best_model(run)
    settings = manifest.settings
    if model is None and not settings.kind.is_built_in:
        raise missing_module(own_folder.path)
    if model is not None and settings.kind.is_built_in:
        raise RunFolderError(f"{folder} was trained with the built-in {settings.model}: leave out model=")
    # The sizes come from a file, so nothing is allocated for them before the weights confirm them.
    sizes = manifest.num_nodes, manifest.num_features, len(manifest.class_names)
    module = model_outline(settings, *sizes) if model is None else copy_of(model)
    load_weights(module, saved.weights, own_folder.model_path(run), assign=model is None)
    return TrainedModel(module.to(device).eval(), run, manifest, saved, own_folder)
