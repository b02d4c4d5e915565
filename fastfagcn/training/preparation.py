"""What `fit` works with: one model's engine and folder, and one run's labels."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastfagcn.data import Dataset
from fastfagcn.sampling.model_input import as_tensor
from fastfagcn.training import memory, ranks
from fastfagcn.training.engines import open_engine
from fastfagcn.training.engines.base import Batch, Engine
from fastfagcn.training.engines.module_copy import UserModel
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.metrics import Outputs
from fastfagcn.training.results import Progress
from fastfagcn.training.runs.known_graph import KnownNodes
from fastfagcn.training.runs.manifest import Manifest
from fastfagcn.training.runs.saved_model import load_weights
from fastfagcn.training.runs.writer import FolderWriter
from fastfagcn.training.splits import labels_of, split_of_run


@dataclass
class Training:
    """What the runs of one model share.

    Attributes:
        labels: The data without its edges and features, which the engine alone holds.
        first_weights: Those that every run starts from, or None if its seed draws them.
    """

    manifest: Manifest
    engine: Engine
    labels: Dataset
    folder: FolderWriter
    progress: Progress
    first_weights: dict[str, Tensor] | None = None

    def new_model(self, run: int, weights: dict[str, Tensor] | None = None) -> Any:
        """The model as that run begins with it, or with the given weights."""
        ranks.seed_epoch(self.engine.device, self.manifest.settings.seed + run, 0)
        model = self.engine.new_model()
        if weights := weights or self.first_weights:
            load_weights(model, weights, self.folder.model_path(run))
        return model


@contextmanager
def open_training(
    dataset: Dataset,
    manifest: Manifest,
    device: torch.device,
    folder: FolderWriter,
    progress: Progress,
    user_model: UserModel | None = None,
    is_optional: bool = False,
) -> Iterator[Training]:
    """Put the data into its engine, unless a step would not fit. Inside, a lack of memory gets advice.

    A training that `is_optional` must fit with ease.
    """
    settings = manifest.settings
    with memory.advising_on_memory(device, memory.memory_advice(settings)):
        engine = open_engine(dataset, settings, manifest.scaling, device, user_model)
        if (batch := engine.typical_batch(split_of_run(dataset, settings, 0).train)) is not None:
            if not is_optional:
                memory.refuse_if_too_large(dataset, settings, device, batch)
            elif not ranks.from_main(memory.has_room, dataset, settings, device, batch):
                raise memory.AdvisedMemoryError("its batches may not fit the memory")
        labels = replace(dataset, edge_index=np.empty((2, 0), np.int32), edge_weight=None, x=None)
        del dataset, batch  # This frame would otherwise keep them alive for the whole training.
        training = Training(manifest, engine, labels, folder, progress)
        if user_model is not None:
            training.first_weights = _first_weights(training, isinstance(user_model, nn.Module))
        yield training


def _first_weights(training: Training, is_module: bool) -> dict[str, Tensor] | None:
    """This tries the user's model on the data and on what the folder holds, before anything is written."""
    folder, module = training.folder, training.new_model(0)
    _, saved = folder.load_progress(0) or (None, None)
    if saved is None:
        return module.state_dict() if is_module else None
    load_weights(module, saved.weights, folder.model_path(0))
    # A resumed training keeps its first weights, since the module that is passed now may be a trained one.
    if (weights := folder.load_first_weights()) is None and is_module:
        raise RunFolderError(
            f"{folder.path} was begun with a function that makes new weights for each run: "
            "pass that function as model=, not a module"
        )
    return weights


class Task:
    """What run number `index` is to learn: its split. A model is only ever shown its training labels."""

    def __init__(self, training: Training, index: int) -> None:
        y, settings, home = labels_of(training.labels), training.manifest.settings, training.engine.home
        self.index, self._engine, self._reads_labels = index, training.engine, settings.reads_labels
        self.split = split_of_run(training.labels, settings, index)
        self.known_nodes = KnownNodes.of(y, self.split)
        self.class_sizes = np.bincount(y[self.split.train], minlength=training.labels.num_classes)
        self._known = as_tensor(self.known_nodes.labels).to(home)
        self._nodes = {part: as_tensor(nodes).to(home) for part, nodes in self.split._asdict().items()}
        self._labels = {part: as_tensor(y[nodes]).to(home) for part, nodes in self.split._asdict().items()}

    def batches(self, model: nn.Module) -> Callable[[], Iterable[Batch]]:
        """A function that gives one epoch's batches."""
        return self._engine.batches(model, self._nodes["train"], self._known)

    def outputs(self, model: nn.Module, part: str, show_labels: bool = True) -> Outputs:
        """The model's exact logits for that part of the split, and the right answers."""
        shown = self._known if self._reads_labels and show_labels else None
        return Outputs(self._engine.logits(model, self._nodes[part], shown), self._labels[part])
