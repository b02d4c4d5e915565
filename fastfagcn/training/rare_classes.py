"""The decision rule that lets a model predict classes which few nodes have."""

import numpy as np
import torch
from torch import Tensor

from fastfagcn.sampling.layerwise import BLOCK_VALUES

# A class is rare if the largest has this many times its training nodes. The rule can cost accuracy, but it
# cannot change a ROC AUC.
_RARE_RATIO = {"accuracy": 5, "roc_auc": 2}
_LOW_RECALL = 0.5
# At 1, each rare class counts as much as the largest. A model that is too sure of itself may need more.
_STRENGTHS = np.linspace(0, 1.5, 31)


def rarity(class_sizes: np.ndarray, metric: str) -> np.ndarray:
    """For each rare class, the logarithm of how many times larger the largest is. 0 for the others."""
    ratios = class_sizes.max() / np.maximum(class_sizes, 1)
    return np.log(ratios) * ((class_sizes > 0) & (ratios >= _RARE_RATIO[metric]))


def choose_offsets(logits: Tensor, labels: np.ndarray, rarities: np.ndarray) -> list[float] | None:
    """What to add to each class's logit, judged on these validation nodes. None if nothing should be.

    If most nodes of some rare class are missed, the rarities are added, times the strength with the best mean
    F1 score of the classes. That is what weighting the classes in the loss aims at, with no further training.
    """
    width = len(rarities)
    sizes = np.bincount(labels, minlength=width)

    def hits_and_f1(strength: float) -> tuple[np.ndarray, float]:
        predicted = predicted_classes(logits, (strength * rarities).tolist())
        hits = np.bincount(labels[predicted == labels], minlength=width)
        return hits, (2 * hits / np.maximum(sizes + np.bincount(predicted, minlength=width), 1)).sum()

    plain_hits, _ = hits_and_f1(0)
    if not ((rarities > 0) & (plain_hits < _LOW_RECALL * sizes)).any():
        return None
    strength = max(_STRENGTHS, key=lambda strength: hits_and_f1(strength)[1])
    return (strength * rarities).tolist() if strength else None


def shifted(logits: Tensor, offsets: list[float] | None) -> Tensor:
    return logits if offsets is None else logits.float() + torch.tensor(offsets, device=logits.device)


def predicted_classes(logits: Tensor, offsets: list[float] | None) -> np.ndarray:
    blocks = logits.split(max(BLOCK_VALUES // logits.shape[1], 1))
    return torch.cat([shifted(block, offsets).argmax(1).cpu() for block in blocks]).numpy()
