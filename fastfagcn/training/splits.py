"""Each run's split of the labelled nodes, and the metric that suits them."""

import numpy as np

from fastfagcn.data import DataError, Dataset, Split
from fastfagcn.data.errors import shown
from fastfagcn.data.splits import stratified_split
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.settings import Settings

HELD_OUT_SHARE = 0.2
# Where one class has this share of the nodes, accuracy cannot tell a model from one that ignores the others.
_DOMINANT_SHARE = 0.9
_MOST_RANKED_CLASSES = 10


def labels_of(dataset: Dataset) -> np.ndarray:
    if dataset.y is None or not (dataset.y >= 0).any():
        raise DataError(
            f"{dataset.name}: the nodes have no labels; give a node table (--nodes) with a column named "
            "label, or name the column (--label)"
        )
    return dataset.y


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


def checked_splits(dataset: Dataset, settings: Settings, first_run: int = 0) -> list[Split]:
    """The different splits of the runs from `first_run` on, provided that each can tell models apart."""
    # Random splits all have the same class sizes, so one stands for all.
    kinds = len(dataset.splits) if uses_public_splits(dataset, settings) else 1
    splits = [split_of_run(dataset, settings, run) for run in range(first_run, settings.runs)[:kinds]]
    for labels in (labels_of(dataset)[split.val] for split in splits):
        if _count_classes(labels) < 2:
            name = shown(dataset.class_names[labels[0]])
            raise DataError(
                f"{dataset.name}: all validation nodes have the class {name}, so they cannot pick a model; "
                "add nodes of another class, mark none as val to have them drawn from train, or use "
                "--split stratified"
            )
    return splits


def choose_metric(dataset: Dataset, settings: Settings) -> str:
    """ROC AUC for two classes, or a few of which one dominates, unless the test nodes have only one."""
    y, splits = labels_of(dataset), checked_splits(dataset, settings)
    sizes = np.bincount(y[splits[0].train])
    is_dominated = (
        dataset.num_classes <= _MOST_RANKED_CLASSES and sizes.max() >= _DOMINANT_SHARE * sizes.sum()
    )
    ranked = (dataset.num_classes == 2 or is_dominated) and all(
        _count_classes(y[split.test]) != 1 for split in splits
    )
    if settings.metric == "roc_auc" and not ranked:
        raise SettingsError(
            f"metric roc_auc needs two classes, or a few where one has {_DOMINANT_SHARE:.0%} of the nodes, "
            "and two among the test nodes"
        )
    return "roc_auc" if ranked and settings.metric != "accuracy" else "accuracy"


def _count_classes(labels: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(labels)))
