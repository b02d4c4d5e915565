"""What `fit` and `predict` ask of an engine: batches to train on, and exact logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastfagcn.data import Dataset
from fastfagcn.sampling.sampler import MiniBatch
from fastfagcn.training.models import build_model
from fastfagcn.training.optimizer import autocast
from fastfagcn.training.settings import Settings


class Batch(NamedTuple):
    """The input of one optimisation step, on the device.

    Attributes:
        labels: For each node that the model reads, its label if it is a training node, and otherwise -1.
        rows: Which of those nodes this step trains on.
        forward: From the labels to show the model, or None, to the logits of `rows`.
        step_size: How many nodes the step trains on, over all ranks.
        is_sample: Whether `rows` are only some of the training nodes. `forward` then hides their labels.
    """

    labels: Tensor
    rows: Tensor | slice
    forward: Callable[[Tensor | None], Tensor]
    step_size: float
    is_sample: bool = False


class Engine(ABC):
    """Holds a graph and its features in the form that it needs, prepared once for all runs.

    Under torchrun every rank makes the same calls. An engine keeps no random state: all of its randomness
    comes from torch's generators, which `fit` seeds before each epoch.

    Attributes:
        home: Where the nodes and labels that it is given must lie, and where its logits come back.
        capturable: Whether an epoch may be recorded as a CUDA graph.
        notes: What the user should hear about the way that it holds the data.
    """

    def __init__(self, dataset: Dataset, settings: Settings, device: torch.device) -> None:
        self.settings, self.device, self.home = settings, device, device
        self.capturable, self.notes = False, list[str]()
        self._sizes = dataset.num_nodes, dataset.num_features, dataset.num_classes

    def new_model(self) -> nn.Module:
        """An untrained model, on the device."""
        return build_model(self.settings, *self._sizes).to(self.device)

    @abstractmethod
    def batches(self, model: Any, nodes: Tensor, labels: Tensor) -> Callable[[], Iterable[Batch]]:
        """A function that gives one epoch over the training `nodes`. `labels` is -1 for all other nodes."""

    def typical_batch(self, nodes: np.ndarray) -> MiniBatch | None:
        """A sample to estimate a step's memory from, or None if a step takes the whole graph."""
        return None

    @torch.no_grad()
    def logits(self, model: nn.Module, nodes: Tensor | None = None, shown: Tensor | None = None) -> Tensor:
        """The exact logits of `nodes`, or of all nodes, without dropout. Every rank gets them all.

        `shown` holds a label or -1 for each node of the graph, for a model that reads labels.
        """
        with autocast(self.settings, self.device):
            return self._logits(model.eval(), nodes, shown)

    @abstractmethod
    def _logits(self, model: Any, nodes: Tensor | None, shown: Tensor | None) -> Tensor: ...
