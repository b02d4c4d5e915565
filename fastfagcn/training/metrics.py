"""Loss and scores as tensors, with fixed shapes and no wait for the device, so that they can be captured."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Outputs(NamedTuple):
    """A model's logits for some nodes, and those nodes' labels."""

    logits: Tensor
    labels: Tensor


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    # `cross_entropy`'s own mean is slow on a GPU, where it runs in a single thread block.
    return F.cross_entropy(logits.float(), labels, reduction="none").mean()


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).double().mean()


def roc_auc(logits: Tensor, labels: Tensor) -> Tensor:
    """The chance that a node of a class outranks one of the rest; the mean over the classes that occur."""
    logits = logits.float()
    if logits.shape[1] == 2:
        return _area(logits[:, 1] - logits[:, 0], labels == 1)
    scores = logits.log_softmax(1).t().contiguous()
    return torch.stack([_area(own, labels == label) for label, own in enumerate(scores)]).nanmean()


def _area(margins: Tensor, positive: Tensor) -> Tensor:
    """Ties count as half. It is NaN if no node is `positive`."""
    negatives = margins.masked_fill(positive, torch.inf).sort().values
    twice_beaten = torch.searchsorted(negatives, margins) + torch.searchsorted(negatives, margins, right=True)
    positives = positive.sum()
    return (twice_beaten * positive).sum().double() / (2 * positives * (len(margins) - positives))


def average_precision(logits: Tensor, labels: Tensor, positive: int) -> Tensor:
    """Of two classes: the mean, over the `positive` one's nodes, of the precision down to their scores."""
    margins = logits[:, positive].float() - logits[:, 1 - positive].float()
    own = margins[labels == positive].sort().values
    hits, flagged = (len(among) - torch.searchsorted(among, own) for among in (own, margins.sort().values))
    return (hits.double() / flagged).mean()


METRICS = {"accuracy": accuracy, "roc_auc": roc_auc}
METRIC_NAMES = {"accuracy": "accuracy", "roc_auc": "ROC AUC"}


def loss_and_score(logits: Tensor, labels: Tensor, metric: str) -> Tensor:
    """The mean loss and the metric of these nodes, as two float64 values."""
    return torch.stack([mean_loss(logits, labels).double(), METRICS[metric](logits, labels)])


def loss_and_hits(logits: Tensor, labels: Tensor) -> Tensor:
    """The summed loss and the number of right answers. Unlike means, these add up over blocks or ranks."""
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    return torch.stack([losses.double().sum(), (logits.argmax(1) == labels).double().sum()])
