"""Runs any model that has the steps `embed`, `propagate` and `classify`, whatever its class."""

from collections.abc import Callable, Iterable
from typing import Any, cast

from torch import Tensor, nn

from fastfagcn.checks import check_count, check_matrix, check_vector
from fastfagcn.graph.conventions import Conventions, Normalization
from fastfagcn.graph.graph import Graph

Propagate = Callable[[int, Tensor, Tensor, Graph], Tensor]
_STEPS = ("embed", "propagate", "classify")


def run_layers(propagate: Propagate, h0: Tensor, graphs: Iterable[Graph]) -> Tensor:
    """The last layer's result, with a graph for each layer: the whole one, a sample, or a rank's part."""
    h = h0
    for layer, graph in enumerate(graphs):
        if graph.num_targets < h0.shape[0]:
            h0 = h0[: graph.num_targets]
        h = propagate(layer, h, h0, graph)
    return h


def checked_layer(model: Any, layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
    """`model.propagate`. A layer that was written for the whole graph may return a row for every source."""
    out = model.propagate(layer, h, h0, graph)
    check_matrix(
        "the result of model.propagate, a row for each of graph.num_targets,", out, graph.num_targets
    )
    return out


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not all(hasattr(model, name) for name in (*_STEPS, "num_layers")):
        raise TypeError(
            f"model must be a module with {', '.join(_STEPS)} and num_layers, got {type(model).__name__}"
        )
    check_count("model.num_layers", cast(int, model.num_layers), 1)


def check_conventions(name: str, given: Conventions, model: Any) -> None:
    """Refuse a graph that was made in another way than the model declares, if it declares any."""
    wanted = given._replace(
        self_loops=getattr(model, "self_loops", given.self_loops),
        normalize=getattr(model, "normalize", given.normalize),
    )
    if wanted != given and getattr(model, "reads_edges", True):
        raise ValueError(
            f"{name} was made with other conventions than {type(model).__name__}'s: "
            f"make it with self_loops={wanted.self_loops}, normalize={wanted.normalize!r}"
        )


def check_constant_weights(edge_weight: Tensor, edge_index: Tensor, normalize: Normalization) -> None:
    """Check the weights of a graph that is read a block at a time, to be sampled or divided."""
    check_vector("edge_weight", edge_weight, edge_index.shape[1], edge_index.device, "edge")
    if edge_weight.requires_grad:
        raise ValueError("edge_weight is copied and gets no gradient: detach it")
    if normalize and len(edge_weight) and not (lowest := edge_weight.min().item()) >= 0:
        raise ValueError(f"edge_weight must be 0 or more in order to be normalised, but holds {lowest:g}")
