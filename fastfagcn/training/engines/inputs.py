"""A data set's features and edges as a built-in model reads them, whichever engine holds them."""

from typing import Any

import numpy as np
from torch import Tensor

from fastfagcn.data import Dataset
from fastfagcn.nn.directions import signed_edges
from fastfagcn.nn.model_graph import undirected_with_weights
from fastfagcn.sampling.model_input import as_tensor
from fastfagcn.training.outline import model_outline
from fastfagcn.training.settings import Settings


def features_of(dataset: Dataset) -> Any:
    """Nodes without features get a constant one, and differ only by their edges and neighbours."""
    return dataset.x if dataset.num_features else np.ones((dataset.num_nodes, 1), np.float32)


def weights_of(dataset: Dataset, settings: Settings) -> Tensor | None:
    """The edges' weights, if they have any and the model can use them."""
    is_used = dataset.edge_weight is not None and not settings.kind.ignores_weights
    return as_tensor(dataset.edge_weight) if is_used else None  # type: ignore[arg-type]


def layered_edges(dataset: Dataset, settings: Settings) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
    """The edges, weights and conventions with which a sampler or a rank serves a layered model.

    Edges that come with weights are final: they are already listed in both directions.
    """
    model: Any = model_outline(settings, 1, 1, 1)
    conventions = {"self_loops": model.self_loops, "normalize": model.normalize}
    edge_index, weights = as_tensor(dataset.edge_index), weights_of(dataset, settings)
    if not model.reads_edges:  # Nothing is then sampled or exchanged.
        return edge_index[:, :0], None, conventions
    if model.directed:
        return *signed_edges(edge_index, dataset.num_nodes, weights), conventions
    if weights is None:
        return edge_index, None, conventions
    return *undirected_with_weights(edge_index, dataset.num_nodes, weights), conventions
