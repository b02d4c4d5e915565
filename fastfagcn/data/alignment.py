"""Matches a new data set's features to those that a model was trained on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fastfagcn.data.dataset import Dataset
from fastfagcn.data.errors import DataError, some_of


def align_features(dataset: Dataset, names: Sequence[str] | None, count: int | None = None) -> Dataset:
    """Return `dataset` with exactly the feature columns `names`, in that order; others are dropped.

    If `names` is None or the data set's columns have no names, they are taken by position,
    and only their number is checked: against `names`, or else `count`.
    """
    if names is None or dataset.feature_names is None:
        count = count if names is None else len(names)
        if count not in (None, dataset.num_features):
            raise DataError(f"{dataset.name}: has {dataset.num_features} features, but {count} are needed")
        return dataset
    if list(names) == dataset.feature_names:
        return dataset
    columns = find_columns(dataset.name, dataset.feature_names, names)
    return replace(dataset, x=None if dataset.x is None else dataset.x[:, columns], feature_names=list(names))


def find_columns(where: object, available: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The position of each wanted name; letter case counts only where it tells two names apart."""
    exact = {name: place for place, name in enumerate(available)}
    loose = defaultdict(list)
    for name in exact.keys() - set(wanted):
        loose[name.casefold()].append(name)
    for name in wanted:
        if name not in exact and len(loose[name.casefold()]) == 1:
            exact[name] = exact[loose[name.casefold()].pop()]
    if missing := [name for name in wanted if name not in exact]:
        raise DataError(f"{where}: has no column {some_of(missing)}; it has {some_of(available)}")
    return [exact[name] for name in wanted]
