"""The engine that divides the whole graph among the ranks."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fastfagcn.data import Dataset
from fastfagcn.distributed.graph_part import GraphPart
from fastfagcn.distributed.model import PartitionedModel
from fastfagcn.training.engines.base import Batch, Engine
from fastfagcn.training.engines.full_graph import tuned_input
from fastfagcn.training.engines.inputs import features_of, layered_edges
from fastfagcn.training.scaling import FeatureScaling
from fastfagcn.training.settings import Settings


class PartitionedEngine(Engine):
    """Each rank holds the features and incoming edges of its own nodes. An epoch is one step of all ranks."""

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        super().__init__(dataset, settings, device)
        self.home = torch.device("cpu")
        edge_index, weights, conventions = layered_edges(dataset, settings)
        if weights is None:
            self.part = GraphPart.undirected(edge_index, dataset.num_nodes, device=device, **conventions)
        else:
            self.part = GraphPart(edge_index, dataset.num_nodes, weights, device=device, **conventions)
        self.x = tuned_input(scaling(features_of(dataset)[self.part.nodes.numpy()]), settings, device)
        # Wrapping a model sends its weights to all ranks. Two are in use: the training's, and its best.
        self._on_part = lru_cache(maxsize=2)(partial(PartitionedModel, part=self.part))
        self.notes.append(self._describe(dataset.num_classes))

    def _describe(self, num_classes: int) -> str:
        """How the graph was divided, and the traffic that follows from it."""
        settings, graph = self.settings, self.part.graph
        sizes = self.part.peers.gather_numbers([graph.num_targets, graph.num_edges, graph.num_nodes])
        nodes, edges, with_boundary = sizes.t()
        class_layers = settings.kind.footprint(settings).class_layers
        widths = (settings.layers - class_layers) * settings.hidden + class_layers * num_classes
        values = (3 if settings.recompute else 2) * widths * int((with_boundary - nodes).sum())
        traffic = values * getattr(torch, settings.precision).itemsize
        return (
            f"{len(nodes)} ranks hold up to {int(nodes.max()):,} nodes and {int(edges.max()):,} edges each, "
            f"and exchange {traffic:,} bytes of boundary rows in a step"
        )

    def batches(self, model: Any, nodes: Tensor, labels: Tensor) -> Callable[[], Iterable[Batch]]:
        # A rank with no training node still gets a batch, since others' gradients pass through its rows.
        own_labels = labels[self.part.nodes].to(self.device)
        rows, on_part = (own_labels >= 0).nonzero().squeeze(1), self._on_part(model)
        batch = Batch(own_labels, rows, lambda _: on_part(self.x).index_select(0, rows), len(nodes))
        return lambda: [batch]

    def _logits(self, model: Any, nodes: Tensor | None, shown: Tensor | None) -> Tensor:
        own = self._on_part(model)(self.x)
        if nodes is None:
            return self.part.collect(own)
        # Only the rows that were asked for are sent, each with its place in the result.
        places = torch.full((self.part.num_nodes,), -1).index_copy_(0, nodes, torch.arange(len(nodes)))
        places = places[self.part.nodes].to(self.device)
        logits, gather = own.new_empty(len(nodes), own.shape[1], device="cpu"), self.part.peers.gather_rows
        for where, rows in zip(gather(places[places >= 0]), gather(own[places >= 0]), strict=True):
            logits[where.cpu()] = rows.cpu()
        return logits
