"""The engine that holds the whole graph on one device."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastfagcn.data import Dataset, Split
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.nn.node_inputs import HIDDEN
from fastfagcn.progress import stage
from fastfagcn.sampling.model_input import Matrix, as_tensor, model_input
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.metrics import Outputs, loss_and_score, mean_loss
from fastfagcn.training.optimizer import Optimizer, autocast
from fastfagcn.training.settings import Settings
from fastfagcn.training.task import BLIND_SHARE, features_of, training_labels, weights_for


class FullGraphEngine:
    """One optimisation step on all training nodes is an epoch. See `engines.Engine` for the methods."""

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        # Recomputing restores the random generator's state, which a CUDA graph cannot do.
        self.capturable = device.type == "cuda" and not settings.recompute
        self._y, self._settings, self._device = dataset.y, settings, device
        with stage("preparing the features"):
            self.x = self._model_input(scaling(features_of(dataset)))
        self._graph: Any = dataset.edge_index
        self._weights = self._edge_weights(dataset)
        self._shown: Tensor | None = None

    def _edge_weights(self, dataset: Dataset) -> Tensor | None:
        return weights_for(dataset, self._settings)

    def _model_input(self, x: Matrix) -> Tensor | SparseFeatures:
        features = model_input(x, self._device)
        # The ops would tune it only after a CUDA graph had recorded the untuned order for good.
        if isinstance(features, SparseFeatures):
            features.matrix.tune(self._settings.hidden)
        return features

    def graph_for(self, model: Any) -> Any:
        """The graph in the model's conventions, the same for every run. It replaces the edge list."""
        if not isinstance(self._graph, Graph):
            with stage("preparing the graph"):
                weights = [] if self._weights is None else [self._weights.to(self._device)]
                self._graph = model.prepare(
                    as_tensor(self._graph).to(self._device), self.x.shape[0], *weights
                )
                self._weights = None
        return self._graph

    def start(self, model: nn.Module, split: Split, metric: str) -> None:
        self._model, self._metric, y = model, metric, self._y
        assert y is not None
        self._nodes = {part: as_tensor(nodes).to(self._device) for part, nodes in split._asdict().items()}
        self._labels = {part: as_tensor(y[nodes]).to(self._device) for part, nodes in split._asdict().items()}
        if self._settings.reads_labels:
            self._shown = as_tensor(training_labels(y, split)).to(self._device)
        self.graph_for(model)

    def train_epoch(self, optimizer: Optimizer) -> Tensor:
        if self._shown is None:
            loss = self._training_loss(self._logits_of("train", None), self._labels["train"])
        else:
            loss = self._loss_on_hidden_labels(self._shown)
        optimizer.backward(loss)
        optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, part: Literal["val", "test"]) -> Tensor:
        return loss_and_score(self._logits_of(part, self._shown), self._labels[part], self._metric)

    def settle_without_labels(self) -> None:
        model: Any = self._model
        model.settle_statistics([lambda: self._forward(model, None)])

    @torch.no_grad()
    def outputs(self, part: Literal["val", "test"], show_labels: bool = True) -> Outputs:
        logits = self._logits_of(part, self._shown if show_labels else None)
        return Outputs(logits.cpu(), self._labels[part].cpu())

    @torch.no_grad()
    def logits(self, model: nn.Module, shown: Tensor | None = None) -> Tensor:
        return self._forward(model.eval(), None if shown is None else shown.to(self._device))

    def _logits_of(self, part: str, shown: Tensor | None) -> Tensor:
        return self._forward(self._model.train(part == "train"), shown).index_select(0, self._nodes[part])

    def _loss_on_hidden_labels(self, known: Tensor) -> Tensor:
        """Hide a random half of the labels, or at times all. Masks keep the shapes fixed for a CUDA graph."""
        nodes, device = self._nodes["train"], self._device
        is_hidden = (torch.rand(len(known), device=device) < 0.5) | (
            torch.rand((), device=device) < BLIND_SHARE
        )
        logits = self._logits_of("train", known.masked_fill(is_hidden, HIDDEN))
        losses, counts = (
            F.cross_entropy(logits.float(), self._labels["train"], reduction="none"),
            is_hidden[nodes],
        )
        return (losses * counts).sum() / counts.sum().clamp(min=1)

    def _training_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return mean_loss(logits, labels)

    def _forward(self, model: nn.Module, shown: Tensor | None) -> Tensor:
        labels = [] if shown is None else [shown]
        with autocast(self._settings, self._device):
            return model(self.x, self.graph_for(model), *labels)
