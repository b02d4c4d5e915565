"""The engine that divides the whole graph among the ranks."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastfagcn.data import Dataset, Split
from fastfagcn.distributed.graph_part import GraphPart
from fastfagcn.distributed.model import PartitionedFAGCN
from fastfagcn.sampling.model_input import as_tensor, model_input
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.metrics import loss_and_hits, loss_and_score, mean_loss
from fastfagcn.training.optimizer import Optimizer, autocast
from fastfagcn.training.settings import Settings
from fastfagcn.training.task import features_of


class _LocalSplit(NamedTuple):
    """This rank's rows in one part of a split, their labels, and the size of that part on all ranks."""

    rows: Tensor
    labels: Tensor
    total: int


class PartitionedEngine:
    """Like `FullGraphEngine`, but keeps only this rank's rows of the data. See `engines.Engine`."""

    capturable = False

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        x = features_of(dataset)
        self.part = GraphPart.undirected(as_tensor(dataset.edge_index), dataset.num_nodes, device=device)
        nodes = self.part.nodes.numpy()
        self.x = model_input(scaling(x[nodes]), device)
        self._y: Any = None if dataset.y is None else dataset.y[nodes]
        self._settings, self._device = settings, device
        graph = self.part.graph
        self._sizes = self.part.peers.gather_numbers([graph.num_targets, graph.num_edges, graph.num_nodes])

    def describe(self) -> str:
        """How the graph was divided, and the traffic that follows from it."""
        settings, (nodes, edges, with_boundary) = self._settings, self._sizes.t()
        row_bytes = settings.hidden * getattr(torch, settings.precision).itemsize
        exchanges = (3 if settings.recompute else 2) * settings.layers
        traffic = exchanges * row_bytes * int((with_boundary - nodes).sum())
        return (
            f"{len(nodes)} ranks hold up to {int(nodes.max()):,} nodes and {int(edges.max()):,} edges each, "
            f"and exchange {traffic:,} bytes of boundary rows in a step"
        )

    def start(self, model: Any, split: Split, metric: str) -> None:
        self._model, self._metric = PartitionedFAGCN(model, self.part), metric
        row_of = np.full(self.part.num_nodes, -1)
        row_of[self.part.nodes.numpy()] = np.arange(len(self.part.nodes))
        self._splits = {}
        for name, nodes in split._asdict().items():
            rows = row_of[nodes]
            rows = np.sort(rows[rows >= 0])
            labels = as_tensor(self._y[rows]).to(self._device)
            self._splits[name] = _LocalSplit(as_tensor(rows).to(self._device), labels, len(nodes))

    def train_epoch(self, optimizer: Optimizer) -> Tensor:
        rows, labels, total = self._splits["train"]
        logits = self._forward(self._model.train()).index_select(0, rows)
        # A rank with no training node still goes backward, since the others' gradients pass through its rows.
        loss = mean_loss(logits, labels) * (len(rows) / total) if len(rows) else logits.float().sum()
        del logits
        optimizer.backward(loss)
        optimizer.step()
        return self.part.peers.sum(loss.detach())

    @torch.no_grad()
    def evaluate(self, part: Literal["val", "test"]) -> Tensor:
        (rows, labels, total), peers = self._splits[part], self.part.peers
        logits = self._forward(self._model.eval()).index_select(0, rows).float()
        if self._metric != "accuracy":
            # ROC AUC cannot be summed over the ranks. It has two classes, so all logits are cheap to gather.
            logits, labels = (torch.cat(list(peers.gather_rows(own))) for own in (logits, labels))
            return peers.broadcast(loss_and_score(logits, labels, self._metric))
        return peers.sum(loss_and_hits(logits, labels)) / total

    @torch.no_grad()
    def logits(self, model: Any) -> Tensor:
        return self.part.collect(self._forward(PartitionedFAGCN(model, self.part).eval()))

    def _forward(self, model: PartitionedFAGCN) -> Tensor:
        with autocast(self._settings, self._device):
            return model(self.x)
