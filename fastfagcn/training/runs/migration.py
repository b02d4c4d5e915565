"""Opens run folders of formats 1 and 2. Nothing else in the package knows of them.

They are brought up to date in memory as they are read, and on disk when a training resumes them.
"""

import json
import math
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor

from fastfagcn.data import Dataset
from fastfagcn.data.drift import Profile
from fastfagcn.data.encoder import Encoder
from fastfagcn.data.folders import musae_features, musae_targets
from fastfagcn.training.calibration import Calibration
from fastfagcn.training.runs.known_graph import node_keys
from fastfagcn.training.runs.saved_model import Epoch, SavedModel
from fastfagcn.training.runs.tensor_files import load_tensors, save_tensors

_BLOCK, _FINGERPRINTED_NODES, _ODD = 1 << 16, 20_000, np.uint64(0x9E3779B97F4A7C15)


def manifest_values(values: dict[str, Any], has_model: bool) -> dict[str, Any]:
    """What run.json would hold today for the same training."""
    if values["format_version"] == 1:
        values = _from_format_1(values)
    encoding, choice, tables = values["encoding"], values.get("choice"), dict(values["source"]["tables"])
    if tables.pop("format_1", None) and values["source"]["kind"] != "generated":  # It read no weights.
        tables["weight"] = "none"
    encoder = {"columns": encoding["columns"], "num_features": values["num_features"], "sparse": False}
    return {
        **values,
        "source": {**values["source"], "tables": tables},
        "encoder": encoder,
        "scaling": {**values["scaling"], "curves": []},
        "weighting": "given" if encoding.get("weighted") else "none",
        "profile": Profile.from_ranges(Encoder.from_json(encoder), encoding.get("scales", [])).to_json(),
        # In format 2, resuming with more epochs reopened the choice. It counts as made if the run has models.
        "choice": choice and {**choice, "is_made": choice["is_made"] or has_model, "num_validation": None},
    }


def _from_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew only columns of numbers. Where it centred them, its shifts are their means."""
    source, names = dict(values["source"]), values["feature_names"]
    tables = {"nodes": source.pop("nodes", None), "label": source.pop("label", None), "format_1": True}
    # It named a MUSAE graph by its targets, which today are an ordinary node table.
    edges = Path(source["data"] or "")
    if (
        tables["nodes"]
        and (features := musae_features(edges))
        and Path(tables["nodes"]) == musae_targets(edges)
    ):
        tables["nodes"] = str(features)
    means = values["scaling"].get("shift") or repeat(None)
    columns = [{"name": name, "fill": mean} for name, mean in zip(names or (), means, strict=False)]
    return {
        **values,
        "settings": {**values["settings"], "balance": False},
        "source": {**source, "tables": tables},
        "encoding": {"columns": columns},
    }


def saved_model(weights: dict[str, Tensor], notes: dict[str, str], path: Path) -> SavedModel | None:
    """None if the file is up to date. An older one kept its history and offsets in the files beside it."""
    if "val" not in notes:
        return None
    epoch, history, offsets = int(notes["epoch"]), [], None
    if (file := path.with_name("history.csv")).exists():
        # pandas' own parser may round the last digit.
        table = pd.read_csv(file, converters=dict.fromkeys(Epoch._fields, float))[list(Epoch._fields)]
        history = [Epoch(*figures) for figures in table.to_numpy(float).tolist()]
    # A kill could leave the history behind the model. The losses of the missing epochs are not known.
    history += [Epoch(math.inf, math.inf, float(notes["val"]))] * (epoch - len(history))
    if (file := path.with_name("report.json")).exists():
        offsets = json.loads(file.read_bytes())["offsets"]
    # Its probabilities included the favour for rare classes, and it must predict what it did.
    calibration = Calibration(biases=offsets, offsets=offsets, favours_rare=offsets is not None)
    return SavedModel(weights, epoch, history, calibration, calibration)


def rewrite_models(paths: Iterable[Path]) -> None:
    """Make each model whole in its own file, before a training changes the files beside it."""
    for path in filter(Path.exists, paths):
        if (model := saved_model(*load_tensors(path), path)) is not None:
            save_tensors(path, model.weights, model.notes())


def recognises(dataset: Dataset, values: dict[str, Any]) -> bool | None:
    """For a folder without a sketch. Format 2 has only a hash, which any change to the graph alters."""
    if values["format_version"] > 2:  # The sketch has been deleted.
        return None
    return dataset.num_nodes == values["num_nodes"] and _fingerprint(dataset) == values.get("fingerprint")


def _fingerprint(dataset: Dataset) -> int:
    """A hash of the ids, the edges and the features. As a sum, it does not depend on their order."""
    keys = node_keys(dataset)
    total = int(keys.sum())
    for start in range(0, dataset.num_edges, _BLOCK):
        sources, targets = keys[dataset.edge_index[:, start : start + _BLOCK]]
        total += int((sources * (targets >> np.uint64(1))).sum())
    if dataset.x is not None:
        compared = np.flatnonzero(keys % np.uint64(dataset.num_nodes // _FINGERPRINTED_NODES + 1) == 0)
        step = len(keys) if sparse.issparse(dataset.x) else max(_BLOCK // max(dataset.num_features, 1), 1)
        for nodes in np.split(compared, range(step, len(compared), step)):
            cells = sparse.coo_array(dataset.x[nodes])
            places = keys[nodes][cells.row] + cells.col.astype(np.uint64) * _ODD
            total += int((places * cells.data.view(np.uint32)).sum())
    return total % 2**64
