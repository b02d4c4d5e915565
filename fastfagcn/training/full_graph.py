"""The engine that holds the whole graph on one device."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastfagcn.data import Dataset, Split
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.progress import stage
from fastfagcn.sampling.model_input import Matrix, as_tensor, model_input
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.metrics import loss_and_score, mean_loss
from fastfagcn.training.optimizer import Optimizer, autocast
from fastfagcn.training.settings import Settings
from fastfagcn.training.task import features_of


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

    def _model_input(self, x: Matrix) -> Tensor | SparseFeatures:
        return model_input(x, self._device)

    def graph_for(self, model: Any) -> Any:
        """The graph in the model's conventions, the same for every run. It replaces the edge list."""
        if not isinstance(self._graph, Graph):
            with stage("preparing the graph"):
                self._graph = model.prepare(as_tensor(self._graph).to(self._device), self.x.shape[0])
        return self._graph

    def start(self, model: nn.Module, split: Split, metric: str) -> None:
        self._model, self._metric, y = model, metric, self._y
        assert y is not None
        self._nodes = {part: as_tensor(nodes).to(self._device) for part, nodes in split._asdict().items()}
        self._labels = {part: as_tensor(y[nodes]).to(self._device) for part, nodes in split._asdict().items()}
        self.graph_for(model)

    def train_epoch(self, optimizer: Optimizer) -> Tensor:
        loss = self._training_loss(self._logits_of("train"), self._labels["train"])
        optimizer.backward(loss)
        optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, part: Literal["val", "test"]) -> Tensor:
        return loss_and_score(self._logits_of(part), self._labels[part], self._metric)

    @torch.no_grad()
    def logits(self, model: nn.Module) -> Tensor:
        return self._forward(model.eval())

    def _logits_of(self, part: str) -> Tensor:
        return self._forward(self._model.train(part == "train")).index_select(0, self._nodes[part])

    def _training_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return mean_loss(logits, labels)

    def _forward(self, model: nn.Module) -> Tensor:
        with autocast(self._settings, self._device):
            return model(self.x, self.graph_for(model))
