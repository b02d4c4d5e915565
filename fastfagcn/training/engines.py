"""What the loop asks of an engine, and the choice of one: full graph, mini-batches or several ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from fastfagcn.data import Dataset, Split
from fastfagcn.training import ranks
from fastfagcn.training.custom_engine import CustomEngine
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.full_graph import FullGraphEngine
from fastfagcn.training.metrics import Outputs
from fastfagcn.training.minibatch import MiniBatchEngine
from fastfagcn.training.optimizer import Optimizer
from fastfagcn.training.partitioned import PartitionedEngine
from fastfagcn.training.settings import Settings


class Engine(Protocol):
    """Holds the data in its own form, prepared once for all runs.

    Under torchrun every rank makes the same calls, holds the same weights, and must get the same loss and
    scores back, because each decides from them when to stop.

    An engine keeps no random state. The loop seeds torch's generators before each epoch (see
    `ranks.seed_epoch`), and all randomness must come from them or from seeds drawn from them.

    A model that reads labels is shown only those of the training nodes, and in training never the label of a
    node that its loss is taken on.
    """

    capturable: bool
    """Whether `train_epoch` and `evaluate` may be captured in a CUDA graph."""

    def start(self, model: nn.Module, split: Split, metric: str) -> None:
        """Begin a run. The model is on the device already, and every node of the split has a label."""

    def train_epoch(self, optimizer: Optimizer) -> Tensor:
        """Pass once over the training nodes; return their mean loss as a detached scalar on the device."""

    def evaluate(self, part: Literal["val", "test"]) -> Tensor:
        """The exact `metrics.loss_and_score` of that part of the split, without dropout, on the device."""

    def settle_without_labels(self) -> None:
        """Bring a model that reads labels up to date for graphs that have none; see `settle_statistics`."""

    def outputs(self, part: Literal["val", "test"], show_labels: bool = True) -> Outputs:
        """The exact logits and the labels of that part of the split, on the CPU and in any order."""

    def logits(self, model: nn.Module, shown: Tensor | None = None) -> Tensor:
        """The exact outputs for all nodes, (n, classes), on any device. It needs no `start`.

        `shown` holds, on the CPU, a label or -1 for each node, for a model that reads labels.
        """


@contextmanager
def open_engine(
    dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
) -> Iterator[Engine]:
    """Under torchrun, the process group is already joined. Rows of `dataset.x` still need `scaling`."""
    engine_type: type[FullGraphEngine | MiniBatchEngine]
    if not settings.kind.is_built_in:
        engine_type = CustomEngine
    elif settings.batch_size is not None:
        engine_type = MiniBatchEngine
    else:
        engine_type = PartitionedEngine if ranks.world_size() > 1 else FullGraphEngine
    engine = engine_type(dataset, settings, scaling, device)
    del dataset  # This frame would otherwise keep the edge list alive for the whole training.
    try:
        yield engine
    finally:
        if isinstance(engine, MiniBatchEngine):
            engine.close()
