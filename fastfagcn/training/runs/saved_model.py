"""A run's best model with all that predicting needs, in one file, so that it is whole or not there."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from torch import Tensor, nn

from fastfagcn.training.calibration import Calibration
from fastfagcn.training.errors import RunFolderError


class Epoch(NamedTuple):
    train_loss: float
    val_loss: float
    val: float


class SavedModel(NamedTuple):
    """The state dict of the best `epoch`, counted from 1, among those of `history`.

    A model that reads labels has another calibration for a graph `without_labels`.
    """

    weights: dict[str, Tensor]
    epoch: int
    history: list[Epoch]
    calibration: Calibration
    without_labels: Calibration

    @property
    def val(self) -> float:
        return self.history[self.epoch - 1].val

    def history_table(self) -> pd.DataFrame:
        return pd.DataFrame(self.history, pd.RangeIndex(1, len(self.history) + 1, name="epoch")).reset_index()

    def notes(self) -> dict[str, str]:
        """All but the weights, for the file's metadata."""
        calibrations = [asdict(self.calibration), asdict(self.without_labels)]
        notes = {"epoch": self.epoch, "history": self.history, "calibrations": calibrations}
        return {name: json.dumps(value) for name, value in notes.items()}

    @classmethod
    def from_notes(cls, weights: dict[str, Tensor], notes: dict[str, str]) -> "SavedModel":
        history = [Epoch(*figures) for figures in json.loads(notes["history"])]
        calibrations = (Calibration(**each) for each in json.loads(notes["calibrations"]))
        return cls(weights, int(notes["epoch"]), history, *calibrations)


def load_weights(model: nn.Module, weights: dict[str, Tensor], path: Path, assign: bool = False) -> None:
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        raise RunFolderError(f"{path}: does not fit model. {' '.join(str(error).split())}") from error
