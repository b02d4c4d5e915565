"""A saved model, set up to run on its training graph or on a new one."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastfagcn.data import DataError, Dataset
from fastfagcn.data.alignment import align_features
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.manifest import Manifest, data_checksum, ids_checksum
from fastfagcn.training.models import build_model
from fastfagcn.training.request import open_training_data
from fastfagcn.training.run_folder import RunFolder
from fastfagcn.training.task import open_data


@dataclass(frozen=True)
class TrainedModel:
    """The model of one run, in evaluation mode. Its input must first pass through `manifest.scaling`."""

    model: Any
    run: int
    epoch: int
    manifest: Manifest
    folder: RunFolder

    def open_data(
        self, data: Any, nodes: str | Path | None, label: str | None, skip: Collection[str]
    ) -> Dataset:
        """The data with the features that the model knows, in its order; by default the training data.

        Other data is read without what `skip` names; see `load_dataset`.
        """
        manifest = self.manifest
        if data is None and nodes is None and label is None:
            dataset = open_training_data(self.folder, manifest)
            if data_checksum(dataset) != manifest.checksum:
                raise DataError(
                    f"{manifest.source.data or dataset.name}: has changed since {self.folder.path} was "
                    "trained on it; name it as the data to use it as it is now"
                )
        else:
            if nodes is not None and label is None:
                label = manifest.source.label
            dataset = open_data(data, nodes, label, features=manifest.feature_names, skip=skip)
        settings = manifest.settings
        has_table = settings.model == "sata" and settings.topology_start == "table"
        if has_table and ids_checksum(dataset) != manifest.ids_checksum:
            raise DataError(
                f"{dataset.name}: this model has a trained row for each node (topology_start is table), so "
                f"it needs the {manifest.num_nodes} nodes of {manifest.name} in their order"
            )
        return align_features(dataset, manifest.feature_names, manifest.num_features)


def load_run(
    folder: str | Path, *, run: int | None = None, device: str | torch.device = "cpu"
) -> TrainedModel:
    """Read the best weights of a run; by default, of the run with the best validation score."""
    run_folder = RunFolder(folder)
    manifest = run_folder.read_manifest()
    saved = run_folder.load_model(manifest.settings.runs, run)
    try:
        # The sizes come from a file, so nothing is allocated for them before the weights confirm them.
        with torch.device("meta"):
            sizes = manifest.num_nodes, manifest.num_features, len(manifest.class_names)
            model = build_model(manifest.settings, *sizes)
        model.load_state_dict(saved.weights, assign=True)
    except (RuntimeError, TypeError, ValueError) as error:
        raise RunFolderError(f"{saved.path}: does not fit the model that run.json describes") from error
    return TrainedModel(model.to(device).eval(), saved.run, saved.epoch, manifest, run_folder)
