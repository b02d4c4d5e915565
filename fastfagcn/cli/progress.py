"""Notes on standard error, which leaves standard output to the result."""

import sys

from tqdm import tqdm

from fastfagcn.cli.text import percent, printable
from fastfagcn.training.results import Progress, RunResult


def note(text: str) -> None:
    """Print a line above those that `show_progress` is redrawing."""
    tqdm.write(f"{printable(text)}\n", sys.stderr, end="")


class TrainingNotes(Progress):
    wants_forecast = True

    def note(self, text: str) -> None:
        note(text)

    def finished(self, index: int, result: RunResult) -> None:
        note(
            f"run {index}: val {percent(result.val)}, test {percent(result.test)} "
            f"at epoch {result.best_epoch} of {result.epochs}"
        )
