"""The engine that divides the whole graph among the ranks."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fastfagcn.data import Dataset, Split
from fastfagcn.distributed.graph_part import GraphPart
from fastfagcn.distributed.model import PartitionedModel
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.full_graph import FullGraphEngine
from fastfagcn.training.metrics import Outputs, loss_and_hits, loss_and_score, mean_loss
from fastfagcn.training.optimizer import Optimizer, autocast
from fastfagcn.training.settings import Settings
from fastfagcn.training.task import edges_for, features_of


class PartitionedEngine(FullGraphEngine):
    """Holds only this rank's rows of the data, and sums its figures with those of the other ranks."""

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        x, model_type = features_of(dataset), settings.kind.model_type
        edge_index, weights = edges_for(dataset, settings)
        how = {"self_loops": model_type.self_loops, "normalize": model_type.normalize, "device": device}
        if weights is None:
            self.part = GraphPart.undirected(edge_index, dataset.num_nodes, **how)
        else:
            self.part = GraphPart(edge_index, dataset.num_nodes, weights, **how)
        nodes = self.part.nodes.numpy()
        own = replace(
            dataset, edge_weight=None, x=x[nodes], y=None if dataset.y is None else dataset.y[nodes]
        )
        super().__init__(own, settings, scaling, device)
        self.capturable, self._num_classes = False, dataset.num_classes
        self._graph = graph = self.part.graph
        self._sizes = self.part.peers.gather_numbers([graph.num_targets, graph.num_edges, graph.num_nodes])

    def describe(self) -> str:
        """How the graph was divided, and the traffic that follows from it."""
        settings, (nodes, edges, with_boundary) = self._settings, self._sizes.t()
        class_layers = settings.kind.footprint(settings).class_layers
        widths = (settings.layers - class_layers) * settings.hidden + class_layers * self._num_classes
        values = (3 if settings.recompute else 2) * widths * int((with_boundary - nodes).sum())
        traffic = values * getattr(torch, settings.precision).itemsize
        return (
            f"{len(nodes)} ranks hold up to {int(nodes.max()):,} nodes and {int(edges.max()):,} edges each, "
            f"and exchange {traffic:,} bytes of boundary rows in a step"
        )

    def start(self, model: Any, split: Split, metric: str) -> None:
        self._whole_split = split
        row_of = np.full(self.part.num_nodes, -1)
        row_of[self.part.nodes.numpy()] = np.arange(len(self.part.nodes))
        own_split = Split(*(np.sort(rows[rows >= 0]) for rows in map(row_of.take, split)))
        super().start(PartitionedModel(model, self.part), own_split, metric)

    def train_epoch(self, optimizer: Optimizer) -> Tensor:
        return self.part.peers.sum(super().train_epoch(optimizer))

    @torch.no_grad()
    def evaluate(self, part: Literal["val", "test"]) -> Tensor:
        logits, labels, peers = self._logits_of(part, None).float(), self._labels[part], self.part.peers
        if self._metric != "accuracy":
            # ROC AUC cannot be summed over the ranks. It has few classes, so all logits are cheap to gather.
            logits, labels = (torch.cat(list(peers.gather_rows(own))) for own in (logits, labels))
            return peers.broadcast(loss_and_score(logits, labels, self._metric))
        return peers.sum(loss_and_hits(logits, labels)) / len(getattr(self._whole_split, part))

    @torch.no_grad()
    def outputs(self, part: Literal["val", "test"], show_labels: bool = True) -> Outputs:
        own = self._logits_of(part, None).float(), self._labels[part]
        return Outputs(
            *(torch.cat([rows.cpu() for rows in self.part.peers.gather_rows(each)]) for each in own)
        )

    def logits(self, model: Any, shown: Tensor | None = None) -> Tensor:
        return self.part.collect(super().logits(PartitionedModel(model, self.part)))

    def _training_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        # A rank with no training node still goes backward, since the others' gradients pass through its rows.
        share = len(labels) / len(self._whole_split.train)
        return mean_loss(logits, labels) * share if share else logits.float().sum()

    def _forward(self, model: nn.Module, shown: Tensor | None) -> Tensor:
        with autocast(self._settings, self._device):
            return model(self.x)
