"""One run: epochs, the choice of the best one, early stopping, and the state that a checkpoint holds."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastfagcn.progress import stage
from fastfagcn.training.captured_epoch import Captured
from fastfagcn.training.engines import Engine
from fastfagcn.training.errors import DivergedError
from fastfagcn.training.optimizer import Optimizer
from fastfagcn.training.ranks import seed_epoch
from fastfagcn.training.settings import Settings

# On a GPU, captured epochs are queued for about this long before the host waits for their results.
QUEUE_SECONDS = 0.05
# Small enough that the validation loss only breaks ties of the metric.
TIE_BREAK = 1e-10


class Epoch(NamedTuple):
    train_loss: float
    val_loss: float
    val: float


class Run:
    """Trains a model through an engine. The best epoch is chosen on the device, so an epoch never waits."""

    def __init__(
        self, engine: Engine, model: nn.Module, settings: Settings, seed: int, device: torch.device
    ) -> None:
        self.history: list[Epoch] = []
        self.best_epoch = 0
        # How long the model that is already on disk was trained. This run must get as far to replace it.
        self.saved_epochs = 0
        self.settings, self._seed, self._device = settings, seed, device
        self._optimizer = Optimizer(model, settings, device)
        self._model = model
        self.best_weights = {name: value.clone() for name, value in model.state_dict().items()}
        self._best_merit = torch.tensor(-math.inf, dtype=torch.float64, device=device)
        self._engine = engine
        self._captured = Captured(self._epoch) if engine.capturable and settings.capture else None
        self._epochs_at_once = 1

    @property
    def epochs_left(self) -> int:
        """How many more epochs the run is sure to take."""
        last = max(self.settings.last_epoch(self.best_epoch), self.saved_epochs)
        return max(last - len(self.history), 0)

    def advance(self) -> None:
        """Train for one epoch, or for several quick ones, never past the point of early stopping."""
        started, count = time.perf_counter(), min(self._epochs_at_once, self.epochs_left)
        epoch: Callable[[], Tensor] = self._captured or self._epoch
        rows = torch.empty(count, len(Epoch._fields) + 1, dtype=torch.float64, device=self._device)
        for offset, row in enumerate(rows, start=1):
            seed_epoch(self._device, self._seed, len(self.history) + offset)
            row.copy_(epoch())
        for *figures, improved in rows.tolist():
            if not all(map(math.isfinite, figures)):
                raise DivergedError(f"the loss became NaN or infinite in epoch {len(self.history) + 1}")
            self.history.append(Epoch(*figures))
            if improved:
                self.best_epoch = len(self.history)
        if self._captured:
            self._epochs_at_once = max(int(count * QUEUE_SECONDS / (time.perf_counter() - started)), 1)

    def _epoch(self) -> Tensor:
        loss = self._engine.train_epoch(self._optimizer)
        with stage("validating"):
            figures = torch.cat([loss.double().view(1), self._engine.evaluate("val")])
        _, val_loss, val = figures
        merit = -val_loss if self.settings.select == "loss" else val.sub(val_loss, alpha=TIE_BREAK)
        # A diverged epoch turns the best merit into NaN, so that no epoch queued after it can be the best.
        merit = merit.masked_fill(~figures.sum().isfinite(), math.nan)
        improved = merit > self._best_merit
        torch.maximum(self._best_merit, merit, out=self._best_merit)
        weights = self._model.state_dict()  # Asked for anew, since a module may replace its buffers.
        for name, best in self.best_weights.items():
            torch.where(improved, weights[name], best, out=best)
        return torch.cat([figures, improved.double().view(1)])

    def release(self) -> None:
        """Free the CUDA graph now. The garbage collector might do so during a capture, which is an error."""
        self._captured = None

    def state(self) -> dict[str, Tensor]:
        """All that the next epoch depends on."""
        parts = {
            "weights": self._model.state_dict(),
            "best": self.best_weights,
            "optimizer": self._optimizer.state(),
        }
        return {
            **{f"{part}.{name}": value for part, tensors in parts.items() for name, value in tensors.items()},
            "best_merit": self._best_merit,
            "history": torch.tensor(self.history, dtype=torch.float64),
            "best_epoch": torch.tensor(self.best_epoch),
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Continue from a `state()`, before the first `advance`."""

        def part(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)
            }

        self._model.load_state_dict(part("weights."))
        for name, best in self.best_weights.items():
            best.copy_(state[f"best.{name}"])
        self._best_merit.copy_(state["best_merit"])
        self._optimizer.load_state(part("optimizer."))
        self.history = [Epoch(*figures) for figures in state["history"].tolist()]
        self.best_epoch = int(state["best_epoch"])
