"""The engine that holds the whole graph on one device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fastfagcn.data import Dataset
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.progress import stage
from fastfagcn.sampling.model_input import Matrix, as_tensor, model_input
from fastfagcn.training.engines.base import Batch, Engine
from fastfagcn.training.engines.inputs import features_of, weights_of
from fastfagcn.training.scaling import FeatureScaling
from fastfagcn.training.settings import Settings


class WholeGraphEngine(Engine):
    """An epoch is one step on all training nodes. A subclass says how the model is called."""

    def batches(self, model: Any, nodes: Tensor, labels: Tensor) -> Callable[[], Iterable[Batch]]:
        batch = Batch(labels, nodes, lambda shown: self._logits(model, nodes, shown), len(nodes))
        return lambda: [batch]

    def _logits(self, model: Any, nodes: Tensor | None, shown: Tensor | None) -> Tensor:
        logits = self._forward(model, shown)
        return logits if nodes is None else logits.index_select(0, nodes)

    def _forward(self, model: Any, shown: Tensor | None) -> Tensor:
        raise NotImplementedError


class FullGraphEngine(WholeGraphEngine):
    """Gives a built-in model its own prepared graph, and sparse features as a sparse matrix."""

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        super().__init__(dataset, settings, device)
        # Recomputing restores the random generator's state, which a CUDA graph cannot do.
        self.capturable = device.type == "cuda" and not settings.recompute
        with stage("preparing the features"):
            self.x = tuned_input(scaling(features_of(dataset)), settings, device)
        self._graph: Any = None
        self._edges = [as_tensor(dataset.edge_index), weights_of(dataset, settings)]

    def graph_for(self, model: Any) -> Any:
        """The graph in the model's conventions, the same for every run. It replaces the edge list."""
        if self._graph is None:
            with stage("preparing the graph"):
                edge_index, *weights = (each.to(self.device) for each in self._edges if each is not None)
                self._edges.clear()
                self._graph = model.prepare(edge_index, self.x.shape[0], *weights)
        return self._graph

    def batches(self, model: Any, nodes: Tensor, labels: Tensor) -> Callable[[], Iterable[Batch]]:
        self.graph_for(model)  # Now, so that the first epoch takes as long as any other.
        return super().batches(model, nodes, labels)

    def _forward(self, model: Any, shown: Tensor | None) -> Tensor:
        return model(self.x, self.graph_for(model), *([] if shown is None else [shown]))


def tuned_input(x: Matrix, settings: Settings, device: torch.device) -> Tensor | SparseFeatures:
    features = model_input(x, device)
    # The ops would tune it only after a CUDA graph had recorded the untuned order for good.
    if isinstance(features, SparseFeatures):
        features.matrix.tune(settings.hidden)
    return features
