"""Loss and scores as tensors, with fixed shapes and no wait for the device, so that they can be captured."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastfagcn.sampling.layerwise import BLOCK_VALUES


class Outputs(NamedTuple):
    """A model's logits for some nodes, and those nodes' labels."""

    logits: Tensor
    labels: Tensor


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


METRIC_NAMES = {"accuracy": "accuracy", "roc_auc": "ROC AUC"}


def node_losses(logits: Tensor, labels: Tensor) -> Tensor:
    # `cross_entropy`'s own sum or mean is slow on a GPU, where it runs in a single thread block.
    return F.cross_entropy(logits.float(), labels, reduction="none")


def blocks_of(rows: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """Cut `rows` as the logits `like` must be cut, so that no temporary is as large as many classes are."""
    return rows.split(max(BLOCK_VALUES // like.shape[1], 1))


def loss_and_score(logits: Tensor, labels: Tensor, metric: str) -> Tensor:
    """The mean loss and the metric of these nodes, as two float64 values."""
    blocks = list(zip(blocks_of(logits, logits), blocks_of(labels, logits), strict=True))
    loss = torch.cat([node_losses(*block) for block in blocks]).double().mean()
    if metric == "roc_auc":
        return torch.stack([loss, roc_auc(logits, labels)])
    return torch.stack([loss, (logits.argmax(1) == labels).double().mean()])
