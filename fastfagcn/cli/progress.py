"""Training's progress on standard error, which leaves standard output to the result."""

import sys

from tqdm import tqdm

from fastfagcn.cli.text import percent, printable
from fastfagcn.training.loop import Run
from fastfagcn.training.results import Progress, RunResult

# When standard error is not a terminal, the bar is printed only this often.
_LOG_SECONDS = 30


class ProgressBar(Progress):
    wants_forecast = True

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def advanced(self, index: int, run: Run) -> None:
        done, last = len(run.history), run.history[-1]
        figures = f"loss {last.train_loss:.3f}, best val {percent(run.history[run.best_epoch - 1].val)}"
        if self._bar is None:
            quiet = {} if sys.stderr.isatty() else {"mininterval": _LOG_SECONDS, "delay": _LOG_SECONDS}
            self._bar = tqdm(
                desc=f"run {index}",
                total=run.settings.epochs,
                initial=done,
                unit="epoch",
                leave=False,
                **quiet,
            )
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update(done - self._bar.n)

    def finished(self, index: int, result: RunResult) -> None:
        self.close()
        self.note(
            f"run {index}: val {percent(result.val)}, test {percent(result.test)} "
            f"at epoch {result.best_epoch} of {result.epochs}"
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
