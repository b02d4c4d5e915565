"""How a finished run does on its held-out nodes, class by class and beside simple baselines."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastfagcn.training.engines import Engine
from fastfagcn.training.metrics import Outputs, average_precision, roc_auc
from fastfagcn.training.rare_classes import choose_offsets, predicted_classes, rarity
from fastfagcn.training.settings import Settings


class Cell(NamedTuple):
    """So many nodes of one class were predicted as another, or as the same."""

    actual: int
    predicted: int
    nodes: int


@dataclass(frozen=True)
class Report:
    """Figures of the test nodes, or of the validation nodes if there are none. Scores use the run's metric.

    Attributes:
        offsets: Added to the logits in favour of rare classes, for these figures and all predictions.
        majority: The score of always predicting the largest class of the training nodes.
        without_labels: The score with no label shown, if the model reads labels.
        average_precision: For two classes, that of the one with fewer training nodes.
        confusion: The cells of the confusion matrix that are not 0.
    """

    offsets: list[float] | None
    score: float
    majority: float
    without_labels: float | None
    average_precision: float | None
    confusion: list[Cell]

    @classmethod
    def from_json(cls, values: dict[str, Any], num_classes: int) -> "Report":
        report = cls(**{**values, "confusion": [Cell(*map(int, cell)) for cell in values["confusion"]]})
        offsets = [0.0] * num_classes if report.offsets is None else report.offsets
        classes = [each for cell in report.confusion for each in (cell.actual, cell.predicted)]
        if len(offsets) != num_classes or not all(0 <= each < num_classes for each in classes):
            raise ValueError(f"the run has {num_classes} classes")
        if not all(map(math.isfinite, [*offsets, report.score, report.without_labels or 0])):
            raise ValueError("offsets and scores must be finite")
        return report


def make_report(
    engine: Engine, settings: Settings, metric: str, class_sizes: np.ndarray, has_test: bool
) -> Report:
    """`class_sizes` counts the training nodes. Test labels are only scored, and decide nothing."""
    offsets, rarities = None, rarity(class_sizes, metric)
    if settings.balance and rarities.any():
        val = engine.outputs("val")
        offsets = choose_offsets(val.logits, val.labels.numpy(), rarities)
        del val

    def score(outputs: Outputs) -> float:
        if metric == "roc_auc":
            return roc_auc(*outputs).item()
        return float(np.mean(predicted_classes(outputs.logits, offsets) == outputs.labels.numpy()))

    part: Any = "test" if has_test else "val"
    without_labels = score(engine.outputs(part, show_labels=False)) if settings.reads_labels else None
    outputs = engine.outputs(part)
    labels, smaller = outputs.labels.numpy(), int(class_sizes[-1] <= class_sizes[0])
    is_ranked = len(class_sizes) == 2 and 0 < np.count_nonzero(labels == smaller) < len(labels)
    return Report(
        offsets=offsets,
        score=score(outputs),
        majority=0.5 if metric == "roc_auc" else float(np.mean(labels == class_sizes.argmax())),
        without_labels=without_labels,
        average_precision=average_precision(*outputs, smaller).item() if is_ranked else None,
        confusion=count_cells(labels, predicted_classes(outputs.logits, offsets)),
    )


def count_cells(labels: np.ndarray, predicted: np.ndarray) -> list[Cell]:
    counts = pd.DataFrame({"actual": labels, "predicted": predicted}).value_counts().sort_index()
    return [Cell(*row) for row in counts.reset_index().to_numpy().tolist()]
