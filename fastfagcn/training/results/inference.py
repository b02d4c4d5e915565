"""A trained model on a graph: reading the graph as in training, and which labels the model may see there."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastfagcn.data import DataError, Dataset
from fastfagcn.data.errors import shown, warn
from fastfagcn.data.options import TableOptions
from fastfagcn.nn.node_inputs import HIDDEN
from fastfagcn.training.calibration import Calibration
from fastfagcn.training.edges import with_weighting
from fastfagcn.training.engines.base import Engine
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.results.trained import TrainedModel
from fastfagcn.training.runs.known_graph import KnownNodes, node_keys
from fastfagcn.training.runs.source import data_checksum, ids_checksum, open_data


@dataclass(frozen=True)
class Inference:
    """A model and a graph.

    Attributes:
        is_unseen: For each node, whether it is sure that training did not have it.
        known: On the training graph or an update of it, the run's split and training labels, if it has them.
        shown: For each node, the label that the model is given, or -1. None if it is given none.
    """

    trained: TrainedModel
    dataset: Dataset
    is_unseen: np.ndarray
    known: KnownNodes | None
    shown: Tensor | None

    @classmethod
    def of(
        cls,
        trained: TrainedModel,
        data: object,
        tables: TableOptions,
        *,
        known_labels: bool,
        same_graph: bool | None,
        skip: Collection[str],
    ) -> "Inference":
        """The arguments are those of `predict`. Given data is read without what `skip` names."""
        manifest, folder = trained.manifest, trained.folder
        is_given = data is not None or bool(tables.given())
        dataset = _read_new(trained, data, tables, skip) if is_given else _read_training_data(trained)
        dataset = with_weighting(dataset, manifest.weighting)
        if manifest.settings.kind.has_node_table(manifest.settings) and (
            ids_checksum(dataset.ids, dataset.num_nodes) != manifest.ids_checksum
        ):
            raise DataError(
                f"{dataset.name}: this model has a trained row for each node, so "
                f"it needs the {manifest.num_nodes} nodes of {manifest.name} in their order"
            )
        places = folder.places_of(dataset, manifest) if is_given else np.arange(dataset.num_nodes)
        # An older folder has no sketch, and so takes an updated graph for another one. Nodes with training's
        # ids may then have been trained on after all.
        may_be_same = same_graph is None and not folder.sketch_path.exists()
        if same_graph is None and (same_graph := not is_given or folder.recognises(dataset, places)) is None:
            raise DataError(
                f"{dataset.name}: has ids of the training graph, but its edges and features leave it in "
                "doubt whether they are the same nodes; say so with --same-graph, or with --no-same-graph"
            )
        known = folder.read_known_nodes(trained.run, manifest) if same_graph else None
        known = None if known is None else known.at(places)
        labels = _labels_to_show(trained, dataset, same_graph, known, known_labels)
        to_show = None if labels is None else torch.from_numpy(labels)
        return cls(trained, dataset, (places < 0) | (not (same_graph or may_be_same)), known, to_show)

    @property
    def calibration(self) -> Calibration:
        saved = self.trained.saved
        return saved.without_labels if self.shown is None else saved.calibration

    def logits(self, engine: Engine) -> Tensor:
        """No node's logits depend on its own label: two further passes each hide half of those shown."""
        model = self.trained.model
        if self.shown is None:
            return engine.logits(model)
        logits = engine.logits(model, shown=self.shown.to(engine.home))
        in_first_half = torch.from_numpy(node_keys(self.dataset) >= 2**63)
        for half in (in_first_half, ~in_first_half):
            nodes = (half & (self.shown != HIDDEN)).nonzero().squeeze(1)
            others = self.shown.index_fill(0, nodes, HIDDEN).to(engine.home)
            logits[nodes] = engine.logits(model, shown=others)[nodes]
        return logits


def _read_training_data(trained: TrainedModel) -> Dataset:
    manifest, path = trained.manifest, trained.folder.path
    data, tables = manifest.source.arguments_for(path, None, TableOptions())
    dataset = open_data(data, tables, encoder=manifest.encoder, skip=("questions",))
    if data_checksum(dataset) != manifest.checksum:
        raise DataError(
            f"{data or dataset.name}: has changed since {path} was trained on it; "
            "name it as the data to use it as it is now"
        )
    return dataset


def _read_new(trained: TrainedModel, data: object, tables: TableOptions, skip: Collection[str]) -> Dataset:
    manifest, path = trained.manifest, trained.folder.path
    if tables.features not in (None, manifest.source.tables.features):
        raise DataError(f"{path}: training chose the features; leave out --features")
    dataset = open_data(
        *manifest.source.arguments_for(path, data, tables), encoder=manifest.encoder, skip=skip
    )
    if tables.label is not None and "label" not in skip and dataset.y is None:
        raise DataError(f"{tables.nodes or dataset.name}: has no labels in a column {tables.label!r}")
    manifest.profile.warn_of_drift(dataset)
    return dataset


def _labels_to_show(
    trained: TrainedModel, dataset: Dataset, is_same_graph: bool, known: KnownNodes | None, known_labels: bool
) -> np.ndarray | None:
    manifest = trained.manifest
    if not manifest.settings.reads_labels:
        if known_labels:
            warn(f"this {manifest.settings.model} model reads no labels, so the known ones change nothing")
        return None
    if known_labels:
        if dataset.y is None or not (dataset.y >= 0).any():
            raise DataError(f"{dataset.name}: has no known labels; name their column with --label")
        labels = classes_by_name(dataset, manifest.class_names)
        for unknown in dataset.y[(dataset.y >= 0) & (labels < 0)][:1]:
            name = shown(dataset.class_names[unknown])
            raise DataError(f"{dataset.name}: the model was not trained on the label {name}")
        return labels
    if is_same_graph and known is None:
        raise RunFolderError(
            f"{trained.folder.path} has lost its training labels: restore them with --resume"
        )
    if known is not None:
        return known.labels if (known.labels != HIDDEN).any() else None
    warn(
        f"{dataset.name} is not the training graph, so the model works without its neighbours' labels, and "
        "may score far lower than in training; give any that are known with --known-labels, or add "
        "--same-graph if its ids are those of the training nodes"
    )
    return None


def classes_by_name(dataset: Dataset, class_names: list[str]) -> np.ndarray:
    """The data's labels as places in `class_names`; -1 for a node with no label, or with another class."""
    if dataset.y is None:
        return np.full(dataset.num_nodes, HIDDEN)
    return np.append(pd.Index(class_names).get_indexer(pd.Index(dataset.class_names)), HIDDEN)[dataset.y]


def node_ids(dataset: Dataset) -> np.ndarray:
    return np.arange(dataset.num_nodes) if dataset.ids is None else dataset.ids
