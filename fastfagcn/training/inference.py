"""A trained model's answers on a graph: which labels it may see there, and its rule for rare classes."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastfagcn.data import DataError, Dataset, DataWarning
from fastfagcn.nn.node_inputs import HIDDEN
from fastfagcn.training.engines import Engine
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.known_nodes import KnownNodes, fingerprint, node_keys
from fastfagcn.training.manifest import ids_checksum
from fastfagcn.training.metrics import METRIC_NAMES
from fastfagcn.training.trained import TrainedModel


@dataclass(frozen=True)
class Inference:
    """A model and a graph.

    Attributes:
        seen: The run's split and training labels, if this is the graph that it was trained on.
        shown: For each node, the label that the model is given, or -1. None if it is given none.
        offsets: To add to the logits; see `rare_classes`.
    """

    trained: TrainedModel
    dataset: Dataset
    seen: KnownNodes | None
    shown: Tensor | None
    offsets: list[float] | None

    @classmethod
    def of(
        cls, trained: TrainedModel, dataset: Dataset, is_training_data: bool, known_labels: bool
    ) -> "Inference":
        """`known_labels` shows the data's own labels. Otherwise those of training are, where they apply."""
        manifest = trained.manifest
        report = trained.folder.read_report(trained.run, len(manifest.class_names))
        seen, shown = _seen_in_training(trained, dataset, is_training_data), None
        if not manifest.settings.reads_labels:
            if known_labels:
                _warn(
                    f"this {manifest.settings.model} model reads no labels, so the known ones change nothing"
                )
        elif known_labels:
            shown = torch.from_numpy(_known_labels(dataset, manifest.class_names))
        elif seen is not None:
            shown = torch.from_numpy(seen.labels)
        else:
            scores = ""
            if report is not None and report.without_labels is not None:
                metric = METRIC_NAMES[manifest.metric]
                scores = (
                    f" ({metric} {report.without_labels:.2%} in training, and {report.score:.2%} with them)"
                )
            _warn(
                f"{dataset.name} is not the training graph, so the model works without its neighbours' "
                f"labels{scores}; if some are known, give them in the label column and add --known-labels"
            )
        return cls(trained, dataset, seen, shown, None if report is None else report.offsets)

    def logits(self, engine: Engine) -> Tensor:
        """No node's logits depend on its own label: two further passes each hide half of those shown."""
        model, shown = self.trained.model, self.shown
        logits = engine.logits(model, shown)
        if shown is not None:
            in_first_half = torch.from_numpy(node_keys(self.dataset) >= 2**63)
            for half in (in_first_half, ~in_first_half):
                nodes = (half & (shown != HIDDEN)).nonzero().squeeze(1)
                logits[nodes] = engine.logits(model, shown.index_fill(0, nodes, HIDDEN))[nodes]
        return logits


def classes_by_name(dataset: Dataset, class_names: list[str]) -> np.ndarray:
    """The data's labels as places in `class_names`; -1 for a node with no label, or with another class."""
    if dataset.y is None:
        return np.full(dataset.num_nodes, HIDDEN)
    return np.append(pd.Index(class_names).get_indexer(pd.Index(dataset.class_names)), HIDDEN)[dataset.y]


def _known_labels(dataset: Dataset, class_names: list[str]) -> np.ndarray:
    if dataset.y is None or not (dataset.y >= 0).any():
        raise DataError(f"{dataset.name}: has no known labels; name their column with --label")
    labels = classes_by_name(dataset, class_names)
    for unknown in dataset.y[(dataset.y >= 0) & (labels < 0)][:1]:
        raise DataError(
            f"{dataset.name}: the model was not trained on the label {dataset.class_names[unknown]!r}"
        )
    return labels


def _seen_in_training(trained: TrainedModel, dataset: Dataset, is_training_data: bool) -> KnownNodes | None:
    manifest, folder = trained.manifest, trained.folder
    if manifest.fingerprint is None or dataset.num_nodes != manifest.num_nodes:
        return None
    if not is_training_data and fingerprint(dataset) != manifest.fingerprint:
        return None
    seen = folder.load_nodes(trained.run, manifest.num_nodes)
    if seen is None and manifest.settings.reads_labels:
        raise RunFolderError(f"{folder.path} has lost its training labels: restore them with train --resume")
    if seen is None or ids_checksum(dataset) == manifest.ids_checksum:
        return seen
    before, now = (
        pd.Index(np.arange(dataset.num_nodes) if ids is None else ids).astype(str)
        for ids in (folder.read_ids(manifest.num_nodes), dataset.ids)
    )
    if not before.is_unique or ((places := before.get_indexer(now)) < 0).any():
        raise RunFolderError(f"{folder.path}: ids.json does not list the nodes of this run")
    return KnownNodes(*(values[places] for values in seen))


def _warn(text: str) -> None:
    warnings.warn(text, DataWarning, stacklevel=2)
