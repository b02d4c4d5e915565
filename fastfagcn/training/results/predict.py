"""Classes and probabilities for every node: the function under `fastfagcn predict`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fastfagcn.data import DataError, Split
from fastfagcn.data.options import TableOptions
from fastfagcn.progress import stage
from fastfagcn.sampling.layerwise import BLOCK_VALUES
from fastfagcn.sampling.scratch import scratch_tensor
from fastfagcn.training import ranks
from fastfagcn.training.calibration import Calibration
from fastfagcn.training.engines import open_engine
from fastfagcn.training.engines.module_copy import UserModel
from fastfagcn.training.memory import advising_on_memory
from fastfagcn.training.metrics import blocks_of
from fastfagcn.training.results.inference import Inference, node_ids
from fastfagcn.training.results.trained import load_run
from fastfagcn.training.settings import make_settings


def _classify(logits: torch.Tensor, calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """Classes and probabilities. The latter are stored by column, so that pandas need not copy them."""
    probabilities = scratch_tensor(logits.shape[::-1], torch.float32).t()
    for block, out in zip(blocks_of(logits, logits), blocks_of(probabilities, logits), strict=True):
        out.copy_(calibration.calibrated(block).softmax(1))
    return calibration.decide(logits), probabilities.numpy()


@stage("predicting")
def predict(
    folder: str | Path,
    data: Any = None,
    *,
    run: int | None = None,
    known_labels: bool = False,
    same_graph: bool | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    model: UserModel | None = None,
    **tables: Any,
) -> pd.DataFrame:
    """A row for each node, with the columns `id`, `prediction`, and `p_NAME` for each class.

    The probabilities are calibrated on the validation nodes. The prediction is the most probable class,
    unless the run favours rare ones. On the training graph or an update of it, a last column `split` says
    whether the run had the node in train, val or test.

    Args:
        folder: A run folder that `train` wrote.
        data: As for `train`; by default, the training data. Features are matched by column name where both
            sides have names, and encoded as in training. Splits are not read, nor by default labels.
        run: The run whose model to use; by default, the one with the best validation score.
        known_labels: Show the data's labels to a model that reads labels. Otherwise it sees those of its
            training nodes on the training graph, and none on another. No node's own label decides its row.
        same_graph: Whether an id means the same node as in training. By default the edges and features
            tell, and if they leave it in doubt, that is an error.
        batch_size: Compute layer by layer, this many nodes at a time, if the model can be sampled.
        device: By default a GPU, if there is one.
        model: The module again, if `train` was given one of your own. It is left unchanged.
        tables: The options of `load_dataset`, such as nodes. Those of training need not be repeated.

    A `DataWarning` names each column that the model does not know, or that is unlike training's.
    """
    device = ranks.choose_device(device)
    with ranks.working_on(device), ranks.process_group(device):
        trained = load_run(folder, run=run, device=device, model=model)
        trained.folder.warn_if_unfinished()
        manifest, settings = trained.manifest, trained.manifest.settings
        if batch_size is not None:
            settings = make_settings({**settings.as_dict(), "batch_size": batch_size})
        if not settings.kind.is_layered:
            ranks.check_model_suits(settings)
        elif ranks.world_size() > 1 and not settings.kind.is_divisible:
            # Ranks cannot train such a model, but they can share out the blocks of its layers.
            settings = replace(settings, batch_size=settings.batch_size or BLOCK_VALUES)
        skip = ("split",) if known_labels else ("label", "split")
        inference = Inference.of(
            trained, data, TableOptions(**tables), known_labels=known_labels, same_graph=same_graph, skip=skip
        )
        # The classes are the model's, whatever labels this data has.
        dataset = replace(inference.dataset, y=None, splits=[], class_names=manifest.class_names)
        advice = (
            "try --batch-size, or a smaller one" if settings.kind.is_layered else "try a part of the graph"
        )
        with advising_on_memory(device, advice):
            engine = open_engine(dataset, settings, manifest.scaling, device, model)
            classes, probabilities = _classify(inference.logits(engine), inference.calibration)
    if np.isnan(probabilities.sum()):
        raise DataError(
            f"{dataset.name}: the model's outputs overflow; are the features on the training scale?"
        )
    table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in manifest.class_names], copy=False)
    table.insert(0, "id", node_ids(dataset))
    table.insert(1, "prediction", pd.Series(manifest.class_names).array.take(classes))
    if inference.known is not None:
        table["split"] = pd.Categorical.from_codes(inference.known.parts, pd.Index(Split._fields))
    return table
