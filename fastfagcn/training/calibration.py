"""From a model's logits to probabilities and to a decision, both fitted on validation nodes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from fastfagcn.training.metrics import Outputs, blocks_of

# A class is rare if the largest has this many times its training nodes. Favouring it can cost accuracy, but
# it cannot change a ROC AUC.
_RARE_RATIO = {"accuracy": 5, "roc_auc": 2}
_LOW_RECALL = 0.5
# At 1, each rare class counts as much as the largest.
_STRENGTHS = np.linspace(0, 1.5, 31)
# Biases can cost accuracy, so each must raise the validation nodes' log-likelihood by this much, which is
# about two standard errors.
_PRICE_OF_A_BIAS = 2.0
_FITTED_VALUES, _LEAST_FITTED_NODES = 1 << 19, 1000


@dataclass(frozen=True)
class Calibration:
    """The probabilities are softmax(scale · logits + biases). The decision is argmax(logits + offsets).

    That decision is the most probable class, unless it `favours_rare` ones.
    """

    scale: float = 1.0
    biases: list[float] | None = None
    offsets: list[float] | None = None
    favours_rare: bool = False

    def calibrated(self, logits: Tensor) -> Tensor:
        return _plus(logits.float() * self.scale, self.biases)

    def decide(self, logits: Tensor) -> np.ndarray:
        blocks = (_plus(block, self.offsets).argmax(1).cpu() for block in blocks_of(logits, logits))
        return torch.cat(list(blocks)).numpy()


def _plus(logits: Tensor, terms: list[float] | None) -> Tensor:
    return logits if terms is None else logits.float() + torch.tensor(terms, device=logits.device)


def calibrate(val: Outputs, metric: str, rarities: np.ndarray) -> Calibration:
    """Fit the probabilities, and then the decision. With `rarities` of 0, no class is favoured."""
    step = len(val.labels) // max(_FITTED_VALUES // val.logits.shape[1], _LEAST_FITTED_NODES) + 1
    logits, labels = val.logits[::step].cpu().double(), val.labels[::step].cpu()
    cost, scale, biases = _most_likely(logits, labels, with_biases=True)
    calibration = Calibration(scale, biases.tolist(), (biases / scale).tolist())
    if metric == "accuracy":
        plain_cost, plain_scale, no_biases = _most_likely(logits, labels, with_biases=False)
        plain = Calibration(plain_scale)
        hits, plain_hits = ((each.decide(logits) == labels.numpy()).sum() for each in (calibration, plain))
        if hits < plain_hits or plain_cost - cost < _PRICE_OF_A_BIAS * (len(biases) - 1):
            calibration, scale, biases = plain, plain_scale, no_biases
    if not rarities.any():
        return calibration
    # This is what weighting the classes in the loss aims at, with no further training.
    favouring = [
        replace(calibration, offsets=((biases + strength * rarities) / scale).tolist(), favours_rare=True)
        for strength in _STRENGTHS[1:]
    ]
    return _best_for_rare_classes([calibration, *favouring], val, rarities > 0)


def _most_likely(logits: Tensor, labels: Tensor, with_biases: bool) -> tuple[float, float, np.ndarray]:
    """The least negative log-likelihood, with its scale and biases. A prior holds them near 1 and 0."""
    nodes, classes = logits.shape
    # A module may rule a class out with a logit of -∞.
    logits = logits.log_softmax(1).nan_to_num(neginf=0).masked_fill(logits.isneginf(), -100)
    # Nodes that are all classified rightly prove no certainty, so about one node's worth of doubt is added.
    targets = torch.full_like(logits, 1 / (nodes + 2) / classes)
    targets[torch.arange(nodes), labels] += 1 - 1 / (nodes + 2)
    # A point is the scale's logarithm, which may have to go far, and then the biases.
    pull = np.array([0.1] + [1.0] * classes)

    def cost_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = logits * float(np.exp(point[0]))
        log_p = (scaled + torch.from_numpy(point[1:])).log_softmax(1)
        errors = log_p.exp() - targets
        gradient = np.append((errors * scaled).sum().item(), errors.sum(0).numpy() * with_biases)
        return point @ (pull * point) / 2 - (targets * log_p).sum().item(), gradient + pull * point

    found = minimize(cost_and_gradient, np.zeros(1 + classes), jac=True, bounds=[(-20, 20)] * (1 + classes))
    return found.fun, float(np.exp(found.x[0])), found.x[1:]


def rarity(class_sizes: np.ndarray, metric: str) -> np.ndarray:
    """For each rare class, the logarithm of how many times larger the largest is. 0 for the others."""
    ratios = class_sizes.max() / np.maximum(class_sizes, 1)
    return np.log(ratios) * ((class_sizes > 0) & (ratios >= _RARE_RATIO[metric]))


def _best_for_rare_classes(rules: list[Calibration], val: Outputs, is_rare: np.ndarray) -> Calibration:
    """The first rule, unless it misses most nodes of a rare class. Then the one with the best mean F1."""
    logits, labels, width = val.logits.cpu(), val.labels.cpu().numpy(), len(is_rare)
    sizes = np.bincount(labels, minlength=width)

    def hits_and_f1(rule: Calibration) -> tuple[np.ndarray, float]:
        predicted = rule.decide(logits)
        hits = np.bincount(labels[predicted == labels], minlength=width)
        return hits, (2 * hits / np.maximum(sizes + np.bincount(predicted, minlength=width), 1)).sum()

    is_missed = is_rare & (hits_and_f1(rules[0])[0] < _LOW_RECALL * sizes)
    return max(rules, key=lambda rule: hits_and_f1(rule)[1]) if is_missed.any() else rules[0]
