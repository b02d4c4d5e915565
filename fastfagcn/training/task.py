"""What is to be learned from a data set: each run's split, and the metric that suits the labels."""

from typing import Any

import numpy as np
from torch import Tensor

from fastfagcn.data import DataError, Dataset, Split, load_dataset
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.data.options import TableOptions
from fastfagcn.data.splits import stratified_split
from fastfagcn.nn.model_graph import undirected_with_weights
from fastfagcn.nn.node_inputs import HIDDEN
from fastfagcn.sampling.model_input import as_tensor
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.settings import Settings

HELD_OUT_SHARE = 0.2
# In this share of its steps, a model that reads labels is shown none, so that it learns to do without them.
BLIND_SHARE = 0.2
# Where one class has this share of the nodes, accuracy cannot tell a model from one that ignores the others.
_DOMINANT_SHARE = 0.9
_MOST_RANKED_CLASSES = 10


def open_data(data: Any, tables: TableOptions | None = None, **how: Any) -> Dataset:
    """Read the data, or generate a small heterophilous graph if there is none."""
    given = tables.given() if tables else {}
    if data is not None:
        return load_dataset(data, **given, **how)
    if names := [name for name in given if name != "format_1"]:
        raise SettingsError(f"{names[0]} describes the tables of an edge list: name that file too")
    return heterophilous_dataset()


def features_of(dataset: Dataset) -> Any:
    """Nodes without features get a constant one, and differ only by their edges and neighbours."""
    return dataset.x if dataset.num_features else np.ones((dataset.num_nodes, 1), np.float32)


def weights_for(dataset: Dataset, settings: Settings) -> Tensor | None:
    """The edges' weights, if they have any and the built-in model can use them."""
    if (
        dataset.edge_weight is None
        or settings.kind.ignores_weights
        or not settings.kind.model_type.reads_edges
    ):
        return None
    return as_tensor(dataset.edge_weight)


def edges_for(dataset: Dataset, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """The edges that a layered model reads. One that reads none then samples and exchanges nothing.

    If they come with weights they are undirected already, and listed in both directions.
    """
    edge_index = dataset.edge_index if settings.kind.model_type.reads_edges else dataset.edge_index[:, :0]
    if (weights := weights_for(dataset, settings)) is None:
        return as_tensor(edge_index), None
    return undirected_with_weights(as_tensor(edge_index), dataset.num_nodes, weights)


def labels_of(dataset: Dataset) -> np.ndarray:
    if dataset.y is None or not (dataset.y >= 0).any():
        raise DataError(
            f"{dataset.name}: the nodes have no labels; give a node table (--nodes) with a column named "
            "label, or name the column (--label)"
        )
    return dataset.y


def training_labels(y: np.ndarray, split: Split) -> np.ndarray:
    """The only labels that a model is ever shown in training. All other nodes have -1."""
    labels = np.full(len(y), HIDDEN, np.int32)
    labels[split.train] = y[split.train]
    return labels


def uses_public_splits(dataset: Dataset, settings: Settings) -> bool:
    if settings.split == "public" and not dataset.splits:
        raise SettingsError(f"split is public, but {dataset.name} comes with no splits")
    return bool(dataset.splits) and settings.split != "stratified"


def split_of_run(dataset: Dataset, settings: Settings, run: int) -> Split:
    """The run's split. If the data's has no validation nodes, some of its training nodes are held out."""
    y, seed = labels_of(dataset), settings.seed + run
    if not uses_public_splits(dataset, settings):
        split = stratified_split(y, seed)
    else:
        split = dataset.splits[run % len(dataset.splits)]
        if not len(split.val):
            kept, held_out, _ = stratified_split(
                y[split.train], seed, (1 - HELD_OUT_SHARE, HELD_OUT_SHARE, 0)
            )
            split = Split(split.train[kept], split.train[held_out], split.test)
    if not len(split.train):
        raise DataError(
            f"{dataset.name}: its split has no labelled node in train; mark some, or use --split stratified"
        )
    if _count_classes(y[split.train]) < 2:
        raise DataError(f"{dataset.name}: the training nodes must have labels of at least two classes")
    if not len(split.val):
        raise DataError(
            f"{dataset.name}: no class has a node to spare for validation; is the label column a category?"
        )
    return split


def choose_metric(dataset: Dataset, settings: Settings) -> str:
    """ROC AUC for two classes, or a few of which one dominates, if two occur wherever it is measured."""
    y = labels_of(dataset)
    # Random splits all have the same class sizes, so one stands for all. A bad split is refused here, early.
    kinds = len(dataset.splits) if uses_public_splits(dataset, settings) else 1
    splits = [split_of_run(dataset, settings, run) for run in range(min(kinds, settings.runs))]
    sizes = np.bincount(y[splits[0].train])
    is_dominated = (
        dataset.num_classes <= _MOST_RANKED_CLASSES and sizes.max() >= _DOMINANT_SHARE * sizes.sum()
    )
    ranked = (dataset.num_classes == 2 or is_dominated) and all(
        _count_classes(y[part]) != 1 for split in splits for part in (split.val, split.test)
    )
    if settings.metric == "roc_auc" and not ranked:
        raise SettingsError(
            f"metric roc_auc needs two classes, or a few where one has {_DOMINANT_SHARE:.0%} of the nodes, "
            "and two among the validation and test nodes"
        )
    return "roc_auc" if ranked and settings.metric != "accuracy" else "accuracy"


def _count_classes(labels: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(labels)))
