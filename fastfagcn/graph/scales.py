"""The factors, one for each target and one for each source, by which a graph's weights are normalised."""

import torch
from torch import Tensor

from fastfagcn.checks import scale_dtype
from fastfagcn.graph.structure import Structure
from fastfagcn.graph.weighting import Normalization, inverse_sqrt, is_readable, weighted_degrees
from fastfagcn.kernels.layout import Adjacency


def normalizing_scales(
    structure: Structure,
    normalize: Normalization,
    weights: Tensor | None,
    degrees: Tensor | None,
    *,
    self_loops: bool,
    is_bipartite: bool,
    checks: bool,
) -> tuple[Tensor, Tensor]:
    """The targets' and the sources' scales. With `checks`, a negative degree is an error."""
    incoming, device = structure.incoming, structure.incoming.offsets.device
    extra_sources = 0 if is_bipartite else incoming.columns - incoming.rows
    checks = checks and (weights is not None or degrees is not None)  # A count cannot be negative.

    def scale_of(name: str, degrees: Tensor) -> Tensor:
        if checks and is_readable(degrees) and (degrees < 0).any():
            node = int((degrees < 0).nonzero()[0])
            raise ValueError(f"{name} must not be negative, but node {node} has {degrees[node].item():g}")
        return inverse_sqrt(degrees.to(scale_dtype(device)))

    if degrees is not None:
        scale = scale_of("degrees", degrees.detach())
    elif weights is None and not is_bipartite and structure.degree_scale is not None:
        scale = structure.degree_scale
    else:
        counted = _degrees(incoming, weights)
        if extra_sources:  # They have at most their own loop.
            counted = torch.cat([counted, counted.new_full((extra_sources,), self_loops)])
        scale = scale_of("the in-degrees from edge_weight", counted)
    target_scale = scale[: incoming.rows] if extra_sources else scale
    if normalize == "mean":
        return target_scale.square(), torch.ones(incoming.columns, dtype=scale.dtype, device=device)
    if is_bipartite:
        return scale, scale_of("the out-degrees from edge_weight", _degrees(structure.outgoing, weights))
    return target_scale, scale


def _degrees(side: Adjacency, weights: Tensor | None) -> Tensor:
    if weights is None:
        return side.offsets.diff()
    _, rows = side.list_edges()
    return weighted_degrees(rows, weights, side.rows)
