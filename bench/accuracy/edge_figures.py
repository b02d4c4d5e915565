"""What a trained model has learned about the edges, reduced to a few numbers for the log."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fastfagcn as ff
from fastfagcn.data import Dataset
from fastfagcn.training.results.explain import split_by_class

BINS = 20
KINDS = ("within", "between")


def measure_edges(folder: Path, dataset: Dataset, training_nodes: np.ndarray, device: str) -> dict[str, Any]:
    """Figures for "all" edges, and for the "unseen" ones, neither of whose ends was trained on."""
    explanation = ff.explain(folder, dataset, added=dataset.num_nodes**2, device=device)
    values = explanation.learned().values
    tables = {"given": (explanation.edges, values.column), "added": (explanation.added, "added_weight")}
    figures: dict[str, Any] = {"all": {}, "unseen": {}}
    for name, (table, column) in tables.items():
        if table is not None:
            is_seen = table["source"].isin(training_nodes) | table["target"].isin(training_nodes)
            figures["all"][name] = _by_class(table, column, values.lowest)
            figures["unseen"][name] = _by_class(table[~is_seen], column, values.lowest)
    return figures


def _by_class(edges: pd.DataFrame, column: str, lowest: float) -> dict[str, Any]:
    # Each layer's value counts by itself, since their mean would hide a layer of the other sign.
    columns = [name for name in edges if name.startswith("layer_")] or [column]
    pooled = edges.melt(["source_class", "target_class"], columns)
    return {
        kind: {
            "count": len(values),
            "positive": int((values > 0).sum()),
            "sum": float(values.sum(dtype=float)),
            "histogram": np.histogram(values.astype(float).clip(lowest, 1), BINS, (lowest, 1))[0].tolist(),
        }
        for kind, values in zip(KINDS, split_by_class(pooled, "value"), strict=True)
    }
