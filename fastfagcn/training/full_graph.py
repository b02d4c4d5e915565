"""The engine that holds the whole graph on one device."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastfagcn.data import Dataset, Split
from fastfagcn.graph.graph import Graph
from fastfagcn.training.features import FeatureScaling, as_tensor, model_input
from fastfagcn.training.metrics import loss_and_score, mean_loss
from fastfagcn.training.optimizer import Optimizer, autocast
from fastfagcn.training.settings import Settings
from fastfagcn.training.task import features_of, labels_of


class FullGraphEngine:
    """One optimisation step on all training nodes is an epoch. See `protocol.Engine` for the methods."""

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        # Recomputing sets the generator back, which a capture forbids. Large graphs gain little anyway.
        self.capturable = device.type == "cuda" and not settings.recompute
        self.x = model_input(scaling(features_of(dataset)), device)
        self._dataset, self._settings, self._device = dataset, settings, device
        self._graph: Graph | None = None

    def graph_for(self, model: Any) -> Graph:
        """The graph in the model's conventions, which are the same in every run."""
        if self._graph is None:
            edge_index = as_tensor(self._dataset.edge_index).to(self._device)
            self._graph = model.prepare(edge_index, self._dataset.num_nodes)
        return self._graph

    def start(self, model: nn.Module, split: Split, metric: str) -> None:
        self._model, self._metric = model, metric
        self._nodes = {part: as_tensor(nodes).to(self._device) for part, nodes in split._asdict().items()}
        y = labels_of(self._dataset)
        self._labels = {part: as_tensor(y[nodes]).to(self._device) for part, nodes in split._asdict().items()}
        self.graph_for(model)

    def train_epoch(self, optimizer: Optimizer) -> Tensor:
        logits = self._forward(self._model.train()).index_select(0, self._nodes["train"])
        loss = mean_loss(logits, self._labels["train"])
        del logits
        optimizer.backward(loss)
        optimizer.step()
        return loss.detach()

    def evaluate(self, part: Literal["val", "test"]) -> Tensor:
        logits = self.logits(self._model).index_select(0, self._nodes[part])
        return loss_and_score(logits, self._labels[part], self._metric)

    def logits(self, model: nn.Module) -> Tensor:
        with torch.no_grad():
            return self._forward(model.eval())

    def _forward(self, model: nn.Module) -> Tensor:
        with autocast(self._settings, self._device):
            return model(self.x, self.graph_for(model))
