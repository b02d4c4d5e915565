"""A saved model, set up to run on its training graph or on a new one."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastfagcn.data import DataError, Dataset
from fastfagcn.data.options import TableOptions
from fastfagcn.training.custom import CustomModel, copy_of, load_weights, missing_module
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.manifest import Manifest, data_checksum, ids_checksum
from fastfagcn.training.outline import model_outline
from fastfagcn.training.request import open_training_data
from fastfagcn.training.run_folder import RunFolder, SavedModel
from fastfagcn.training.task import open_data


@dataclass(frozen=True)
class TrainedModel:
    """The model of one run, in evaluation mode. Its input must first pass through `manifest.scaling`."""

    model: Any
    run: int
    epoch: int
    manifest: Manifest
    folder: RunFolder

    def open_data(self, data: Any, tables: TableOptions, skip: Collection[str]) -> Dataset:
        """The data with the features that the model knows, in its order; by default the training data.

        Other data is read without what `skip` names; see `load_dataset`.
        """
        manifest = self.manifest
        if data is None and not tables.given():
            dataset = open_training_data(self.folder, manifest)
            if data_checksum(dataset) != manifest.checksum:
                raise DataError(
                    f"{manifest.source.data or dataset.name}: has changed since {self.folder.path} was "
                    "trained on it; name it as the data to use it as it is now"
                )
        else:
            if tables.features not in (None, manifest.source.tables.features):
                raise DataError(f"{self.folder.path}: training chose the features; leave out --features")
            options = manifest.source.options_for(data, tables)
            dataset = open_data(
                data, manifest.encoding.to_read(options, manifest.num_features > 0), skip=skip
            )
            if tables.label is not None and "label" not in skip and dataset.y is None:
                raise DataError(f"{tables.nodes or dataset.name}: has no labels in a column {tables.label!r}")
            dataset = manifest.encoding.apply(dataset, manifest.feature_names, manifest.num_features, options)
        settings = manifest.settings
        if settings.kind.has_node_table(settings) and ids_checksum(dataset) != manifest.ids_checksum:
            raise DataError(
                f"{dataset.name}: this model has a trained row for each node, so "
                f"it needs the {manifest.num_nodes} nodes of {manifest.name} in their order"
            )
        return dataset


def load_run(
    folder: str | Path,
    *,
    run: int | None = None,
    device: str | torch.device = "cpu",
    model: CustomModel | None = None,
) -> TrainedModel:
    """Read the best weights of a run; by default, of the run with the best validation score.

    A run of your own module needs that `model` again. The weights are put into a copy of it.
    """
    run_folder = RunFolder(folder)
    manifest = run_folder.read_manifest()
    settings = manifest.settings
    if model is None and not settings.kind.is_built_in:
        raise missing_module(run_folder.path)
    if model is not None and settings.kind.is_built_in:
        raise RunFolderError(f"{folder} was trained with the built-in {settings.model}: leave out model=")
    saved = run_folder.load_model(settings.runs, run)
    if model is None:
        module = _rebuild(manifest, saved)
    else:
        module = copy_of(model)
        load_weights(module, saved.weights, saved.path)
    return TrainedModel(module.to(device).eval(), saved.run, saved.epoch, manifest, run_folder)


def _rebuild(manifest: Manifest, saved: SavedModel) -> torch.nn.Module:
    try:
        # The sizes come from a file, so nothing is allocated for them before the weights confirm them.
        sizes = manifest.num_nodes, manifest.num_features, len(manifest.class_names)
        model = model_outline(manifest.settings, *sizes)
        model.load_state_dict(saved.weights, assign=True)
    except (RuntimeError, TypeError, ValueError) as error:
        raise RunFolderError(f"{saved.path}: does not fit the model that run.json describes") from error
    return model
