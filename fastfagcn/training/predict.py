"""Classes and probabilities for every node: the function under `fastfagcn predict`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fastfagcn.data import DataError, Dataset
from fastfagcn.data.options import TableOptions
from fastfagcn.progress import stage
from fastfagcn.sampling.layerwise import BLOCK_VALUES
from fastfagcn.sampling.scratch import scratch_tensor
from fastfagcn.training import ranks
from fastfagcn.training.custom import CustomModel
from fastfagcn.training.engines import open_engine
from fastfagcn.training.memory import advising_on_memory
from fastfagcn.training.request import check_ranks
from fastfagcn.training.settings import make_settings
from fastfagcn.training.trained import load_run


def node_ids(dataset: Dataset) -> np.ndarray:
    return np.arange(dataset.num_nodes) if dataset.ids is None else dataset.ids


def _classify(logits: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Classes and probabilities. The latter are stored by column, so that pandas need not copy them."""
    nodes, width = logits.shape
    probabilities, step = scratch_tensor((width, nodes), torch.float32).t(), max(BLOCK_VALUES // width, 1)
    for block, out in zip(logits.split(step), probabilities.split(step), strict=True):
        out.copy_(block.float().softmax(1))
    return logits.argmax(1).cpu().numpy(), probabilities.numpy()


@stage("predicting")
def predict(
    folder: str | Path,
    data: Any = None,
    *,
    run: int | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    model: CustomModel | None = None,
    **tables: Any,
) -> pd.DataFrame:
    """A row for each node, with the columns `id`, `prediction`, and `p_NAME` for each class.

    Args:
        folder: A run folder that `train` wrote.
        data: As for `train`; by default, the training data. Features are matched by column name where both
            sides have names, and encoded as in training. Labels and splits are not read.
        run: The run whose model to use; by default, the one with the best validation score.
        batch_size: Compute layer by layer, this many nodes at a time, if the model can be sampled.
        device: By default a GPU, if there is one.
        model: The module again, if `train` was given one of your own. It is left unchanged.
        tables: The options of `load_dataset`, such as nodes. Those of training need not be repeated.

    A `DataWarning` names each column that the model does not know, or that is far off its training scale.
    """
    device = ranks.choose_device(device)
    with ranks.working_on(device), ranks.process_group(device):
        trained = load_run(folder, run=run, device=device, model=model)
        manifest, settings = trained.manifest, trained.manifest.settings
        if batch_size is not None:
            settings = make_settings({**settings.as_dict(), "batch_size": batch_size})
        check_ranks(settings)
        dataset = trained.open_data(data, TableOptions(**tables), skip=("label", "split"))
        # The classes are the model's, whatever labels this data has.
        dataset = replace(dataset, y=None, splits=[], class_names=manifest.class_names)
        advice = (
            "try --batch-size, or a smaller one" if settings.kind.is_layered else "try a part of the graph"
        )
        with (
            advising_on_memory(device, advice),
            open_engine(dataset, settings, manifest.scaling, device) as engine,
        ):
            classes, probabilities = _classify(engine.logits(trained.model))
    if np.isnan(probabilities.sum()):
        raise DataError(
            f"{dataset.name}: the model's outputs overflow; are the features on the training scale?"
        )
    table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in manifest.class_names], copy=False)
    table.insert(0, "id", node_ids(dataset))
    table.insert(1, "prediction", pd.Series(manifest.class_names).array.take(classes))
    return table
