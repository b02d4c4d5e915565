"""What the training loop asks of a way to compute: the full graph, mini-batches, or several ranks."""

from typing import Literal, Protocol

from torch import Tensor, nn

from fastfagcn.data import Split
from fastfagcn.training.optimizer import Optimizer


class Engine(Protocol):
    """Holds the data in its own form, prepared once for all runs.

    Under torchrun every rank makes the same calls, holds the same weights, and must get the same loss and
    scores back, because each decides from them when to stop.

    An engine keeps no random state. The loop seeds torch's generators before each epoch (see
    `ranks.seed_epoch`), and all randomness must come from them or from seeds drawn from them.
    """

    capturable: bool
    """Whether `train_epoch` and `evaluate` may be captured in a CUDA graph."""

    def start(self, model: nn.Module, split: Split, metric: str) -> None:
        """Begin a run. The model is on the device already, and every node of the split has a label."""

    def train_epoch(self, optimizer: Optimizer) -> Tensor:
        """Pass once over the training nodes; return their mean loss as a detached scalar on the device."""

    def evaluate(self, part: Literal["val", "test"]) -> Tensor:
        """The exact `metrics.loss_and_score` of that part of the split, without dropout, on the device."""

    def logits(self, model: nn.Module) -> Tensor:
        """The exact outputs for all nodes, (n, classes), on any device. It needs no `start` and no labels."""
