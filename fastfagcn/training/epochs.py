"""What happens in an epoch: hiding labels, the steps, validation, and keeping the best weights."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastfagcn.nn.node_inputs import HIDDEN
from fastfagcn.progress import stage
from fastfagcn.training import ranks
from fastfagcn.training.captured_epoch import Captured
from fastfagcn.training.engines.base import Batch
from fastfagcn.training.errors import DivergedError
from fastfagcn.training.metrics import loss_and_score, node_losses
from fastfagcn.training.optimizer import Optimizer, autocast
from fastfagcn.training.preparation import Task, Training
from fastfagcn.training.runs.saved_model import Epoch, SavedModel

# On a GPU, captured epochs are queued for about this long before the host waits for their results.
QUEUE_SECONDS = 0.05
# Small enough that the validation loss only breaks ties of the metric.
TIE_BREAK = 1e-10
# In this share of its steps, a model that reads labels is shown none, so that it learns to do without them.
BLIND_SHARE = 0.2


class Run:
    """A model in training. The best epoch is chosen on the device, so an epoch never waits for it.

    It trains for `least_epochs` even if it could stop early, in order to catch up with a saved model.
    """

    def __init__(self, training: Training, task: Task, least_epochs: int = 0) -> None:
        self.history: list[Epoch] = []
        self.best_epoch, self.least_epochs = 0, least_epochs
        self.settings, self._metric = training.manifest.settings, training.manifest.metric
        self._task, self._device = task, training.engine.device
        self.model = training.new_model(task.index)
        self._batches = task.batches(self.model)
        self._optimizer = Optimizer(self.model, self.settings, self._device)
        self.best_weights = {name: value.clone() for name, value in self.model.state_dict().items()}
        self._best_merit = torch.tensor(-math.inf, dtype=torch.float64, device=self._device)
        is_captured = training.engine.capturable and self.settings.capture
        self._captured = Captured(self._epoch) if is_captured else None
        self._epochs_at_once = 1

    @property
    def epochs_left(self) -> int:
        """How many more epochs the run is sure to take."""
        last = max(self.settings.last_epoch(self.best_epoch), self.least_epochs)
        return max(last - len(self.history), 0)

    def advance(self) -> None:
        """Train for one epoch, or for several quick ones, never past the point of early stopping."""
        started, count = time.perf_counter(), min(self._epochs_at_once, self.epochs_left)
        epoch: Callable[[], Tensor] = self._captured or self._epoch
        rows = torch.empty(count, len(Epoch._fields) + 1, dtype=torch.float64, device=self._device)
        for offset, row in enumerate(rows, start=1):
            ranks.seed_epoch(self._device, self.settings.seed + self._task.index, len(self.history) + offset)
            row.copy_(epoch())
        for *figures, improved in rows.tolist():
            if not all(map(math.isfinite, figures)):
                raise DivergedError(f"the loss became NaN or infinite in epoch {len(self.history) + 1}")
            self.history.append(Epoch(*figures))
            if improved:
                self.best_epoch = len(self.history)
        if self._captured:
            self._epochs_at_once = max(int(count * QUEUE_SECONDS / (time.perf_counter() - started)), 1)

    def train_epoch(self) -> Tensor:
        """A step for each batch. It returns the mean loss of the training nodes, on the device."""
        self.model.train()
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for batch in self._batches():
            loss = self._summed_loss(batch)
            self._optimizer.backward(loss / batch.step_size)
            self._optimizer.step()
            total += loss.detach()
            del batch, loss  # Free them before the next batch is prepared.
        return ranks.total(total) / len(self._task.split.train)

    def _summed_loss(self, batch: Batch) -> Tensor:
        """A model that reads labels is never shown that of a node on which its loss is taken."""

        def losses(shown: Tensor | None) -> Tensor:
            with autocast(self.settings, self._device):
                logits = batch.forward(shown)
            return node_losses(logits, batch.labels[batch.rows].long())

        if not self.settings.reads_labels:
            return losses(None).sum()
        if batch.is_sample:
            return losses(None if torch.rand((), device="cpu") < BLIND_SHARE else batch.labels).sum()
        # A random half of the labels is hidden, and those nodes stand for all. A CUDA graph needs the draws
        # to be made on the device, and masks to keep the shapes fixed.
        is_hidden = torch.rand(len(batch.labels), device=self._device) < 0.5
        is_hidden |= torch.rand((), device=self._device) < BLIND_SHARE
        counts = is_hidden[batch.rows]
        hidden_losses = losses(batch.labels.masked_fill(is_hidden, HIDDEN)) * counts
        return hidden_losses.sum() * len(counts) / counts.sum().clamp(min=1)

    def _epoch(self) -> Tensor:
        """The figures of an `Epoch`, and then whether it is the best so far."""
        loss = self.train_epoch()
        with stage("validating"):
            scores = loss_and_score(*self._task.outputs(self.model, "val"), self._metric)
        figures = ranks.agreed(torch.cat([loss.view(1), scores.to(self._device)]))
        # A diverged epoch turns the best merit into NaN, so that no epoch queued after it can be the best.
        merit = self._merit(*figures).masked_fill(~figures.sum().isfinite(), math.nan)
        improved = merit > self._best_merit
        torch.maximum(self._best_merit, merit, out=self._best_merit)
        weights = self.model.state_dict()  # Asked for anew, since a module may replace its buffers.
        for name, best in self.best_weights.items():
            torch.where(improved, weights[name], best, out=best)
        return torch.cat([figures, improved.double().view(1)])

    def _merit(self, train_loss: Any, val_loss: Any, val: Any) -> Any:
        return -val_loss if self.settings.select == "loss" else val - TIE_BREAK * val_loss

    def has_surpassed(self, saved: SavedModel) -> bool:
        """Whether this run has trained for as many epochs as the saved model's run, and has one as good."""
        own, other = self.history[self.best_epoch - 1], saved.history[saved.epoch - 1]
        return len(self.history) >= len(saved.history) and self._merit(*own) >= self._merit(*other)

    def release(self) -> None:
        """Free the CUDA graph now. The garbage collector might do so during a capture, which is an error."""
        self._captured = None

    def state(self) -> dict[str, Tensor]:
        """All that the next epoch depends on."""
        parts = {
            "weights": self.model.state_dict(),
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

        self.model.load_state_dict(part("weights."))
        for name, best in self.best_weights.items():
            best.copy_(state[f"best.{name}"])
        self._best_merit.copy_(state["best_merit"])
        self._optimizer.load_state(part("optimizer."))
        self.history = [Epoch(*figures) for figures in state["history"].tolist()]
        self.best_epoch = int(state["best_epoch"])
