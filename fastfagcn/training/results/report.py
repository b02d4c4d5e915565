"""How a finished run does on its held-out nodes, class by class and beside simple baselines."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastfagcn.progress import stage
from fastfagcn.training.calibration import Calibration
from fastfagcn.training.metrics import Outputs, average_precision, roc_auc
from fastfagcn.training.preparation import Task, Training
from fastfagcn.training.runs.saved_model import SavedModel


class Cell(NamedTuple):
    """So many nodes of one class were predicted as another, or as the same."""

    actual: int
    predicted: int
    nodes: int


@dataclass(frozen=True)
class Report:
    """Figures of the test nodes, or of the validation nodes if there are none. Scores use the run's metric.

    Attributes:
        offsets, favours_rare: Those of the model's `Calibration`, which decides for these figures too.
        majority: The score of always predicting the largest class of the training nodes.
        without_labels: If the model reads labels, its score on this same graph when it is shown none. It
            may know the training nodes by their features, so this says nothing of a new graph.
        average_precision: For two classes, that of the one with fewer training nodes.
        confusion: The cells of the confusion matrix that are not 0.
    """

    offsets: list[float] | None
    favours_rare: bool
    score: float
    majority: float
    without_labels: float | None
    average_precision: float | None
    confusion: list[Cell]


@stage("testing")
def make_report(training: Training, task: Task, saved: SavedModel) -> Report:
    """This is the only use of the test labels."""
    model, metric = training.new_model(task.index, saved.weights), training.manifest.metric
    part, sizes = "test" if len(task.split.test) else "val", task.class_sizes

    def score(outputs: Outputs, calibration: Calibration) -> float:
        if metric == "roc_auc":
            return roc_auc(calibration.calibrated(outputs.logits), outputs.labels).item()
        return float(np.mean(calibration.decide(outputs.logits) == outputs.labels.numpy(force=True)))

    without_labels = None
    if training.manifest.settings.reads_labels:
        without_labels = score(task.outputs(model, part, show_labels=False), saved.without_labels)
    outputs = task.outputs(model, part)
    labels, smaller = outputs.labels.numpy(force=True), int(sizes[-1] <= sizes[0])
    is_ranked = len(sizes) == 2 and 0 < np.count_nonzero(labels == smaller) < len(labels)
    return Report(
        offsets=saved.calibration.offsets,
        favours_rare=saved.calibration.favours_rare,
        score=score(outputs, saved.calibration),
        majority=0.5 if metric == "roc_auc" else float(np.mean(labels == sizes.argmax())),
        without_labels=without_labels,
        average_precision=average_precision(*outputs, smaller).item() if is_ranked else None,
        confusion=count_cells(labels, saved.calibration.decide(outputs.logits)),
    )


def count_cells(labels: np.ndarray, predicted: np.ndarray) -> list[Cell]:
    counts = pd.DataFrame({"actual": labels, "predicted": predicted}).value_counts().sort_index()
    return [Cell(*row) for row in counts.reset_index().to_numpy().tolist()]
