"""What training reports, as it goes and at its end. The modules beside this one use a saved model."""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastfagcn.training.settings import Settings

if TYPE_CHECKING:
    from torch import nn

    from fastfagcn.training.candidates import Choice
    from fastfagcn.training.epochs import Run
    from fastfagcn.training.results.report import Report
    from fastfagcn.training.runs.saved_model import Epoch


@dataclass(frozen=True)
class RunResult:
    """One run. Epochs count from 1; `val` and `test` are fractions, both taken at the best epoch.

    `test` is None if the split has no test nodes. `final_loss` is the training loss of the last epoch.
    `test` scores what `predict` gives, and `val` the model's own logits, before they are calibrated.
    """

    seed: int
    epochs: int
    best_epoch: int
    val: float
    test: float | None
    final_loss: float
    history: "list[Epoch]" = field(repr=False)
    report: "Report" = field(repr=False)


@dataclass(frozen=True)
class TrainResult:
    """All runs, and the model of the one with the best validation score, in evaluation mode.

    `choice` has the candidates of `model="auto"`; `settings` are those of the chosen one.
    """

    name: str
    settings: Settings = field(repr=False)
    metric: str
    runs: list[RunResult]
    model: "nn.Module" = field(repr=False, compare=False)
    device: str
    folder: Path | None
    class_names: list[str] = field(repr=False)
    choice: "Choice | None" = field(repr=False)

    @property
    def val_mean(self) -> float:
        return statistics.fmean(run.val for run in self.runs)

    @property
    def test_mean(self) -> float | None:
        return statistics.fmean(self._test_scores) if self._test_scores else None

    @property
    def test_std(self) -> float | None:
        """The population standard deviation, which is 0 for one run."""
        return statistics.pstdev(self._test_scores) if self._test_scores else None

    @property
    def _test_scores(self) -> list[float]:
        return [run.test for run in self.runs if run.test is not None]

    def comparisons(self) -> dict[str, float | None]:
        """Means of the figures in the runs' `Report`s, and the first run's score without the graph."""
        figures: dict[str, float | None] = {}
        for name in ("majority", "without_labels", "average_precision"):
            found = [value for run in self.runs if (value := getattr(run.report, name)) is not None]
            figures[name] = statistics.fmean(found) if found else None
        candidates = [] if self.choice is None else self.choice.candidates
        return {
            **figures,
            "without_graph": next((each.test for each in candidates if each.test is not None), None),
        }

    def class_scores(self) -> list[dict[str, Any]]:
        """For each class, its held-out nodes in all runs together, and the precision and recall on them."""
        actual, predicted, hits = Counter[int](), Counter[int](), Counter[int]()
        for cell in (cell for run in self.runs for cell in run.report.confusion):
            actual[cell.actual] += cell.nodes
            predicted[cell.predicted] += cell.nodes
            hits[cell.actual] += cell.nodes * (cell.actual == cell.predicted)
        return [
            {
                "class": name,
                "nodes": actual[index],
                "precision": hits[index] / predicted[index] if predicted[index] else None,
                "recall": hits[index] / actual[index] if actual[index] else None,
            }
            for index, name in enumerate(self.class_names)
        ]

    def as_dict(self) -> dict[str, Any]:
        """What `fastfagcn train --json` prints and results.json holds."""
        return {
            "data": self.name,
            "model": self.settings.model,
            "device": self.device,
            "metric": self.metric,
            "val_mean": self.val_mean,
            "test_mean": self.test_mean,
            "test_std": self.test_std,
            "runs": [
                {key: value for key, value in vars(run).items() if key not in ("history", "report")}
                for run in self.runs
            ],
            **self.comparisons(),
            "classes": self.class_scores(),
            "chosen": self.choice and self.choice.chosen,
            "candidates": self.choice and {each.name: each.val for each in self.choice.candidates},
            "settings": self.settings.as_dict(),
            "out": self.folder and str(self.folder),
        }


class Progress:
    """Callbacks from training, made on rank 0 only. They do nothing here; override those that you need."""

    wants_forecast = False
    """Whether to spend a moment on a `note` of how long a model of quadratic time will take."""

    def note(self, text: str) -> None:
        """Something that the user should know, in one line."""

    def advanced(self, index: int, run: "Run") -> None:
        """Run number `index` has added one or more epochs to `run.history`. A candidate's trial is run 0."""

    def finished(self, index: int, result: RunResult) -> None:
        """Run number `index` has ended."""
