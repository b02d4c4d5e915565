"""The sparse kernels as functions from tensors to new tensors, for any backend.

`arrays` and `sizes` are a graph's flat form (`interface.direction_of`). Gates, scalars and weights arrive in
the accumulator's dtype. A result that was not asked for is an empty tensor, as registered ops require.
"""

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels.backends import kernels_of
from fastfagcn.kernels.cache_use import cache_plan
from fastfagcn.kernels.interface import DTYPE_CODES, Direction, Walk, direction_of
from fastfagcn.kernels.lifetime import retain
from fastfagcn.kernels.native import new_tensor, run_on


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _walk(
    direction: Direction,
    gathered: Tensor,
    row_terms: Tensor | None,
    column_terms: Tensor | None,
    weights: Tensor | None,
    seed: Tensor | None,
    dropout: float,
) -> Walk:
    rows, width = gathered.shape
    if rows != direction.columns:  # a traced program can be replayed on other shapes
        raise ValueError(f"the features have {rows} rows, but the graph needs {direction.columns}")
    if weights is not None and weights.numel() != direction.edges:  # trained ones can be resized
        raise ValueError(
            f"edge_weight has {weights.numel()} values, but the graph has {direction.edges} edges"
        )
    code, gathered = DTYPE_CODES[gathered.dtype], gathered.contiguous()
    plan = cache_plan(direction, width * gathered.itemsize, gathered.device)
    return Walk(
        direction, code, width, gathered, row_terms, column_terms, _dense(weights), seed, dropout, *plan
    )


def _new_terms(direction: Direction, x: Tensor) -> tuple[Tensor, Tensor]:
    dtype, device = accumulator_dtype(x.dtype), x.device
    return new_tensor((direction.rows, 2), dtype, device), new_tensor((direction.columns, 2), dtype, device)


def fa_aggregate(
    x: Tensor,
    gate: Tensor,
    bias: Tensor | None,
    x0: Tensor | None,
    eps_tensor: Tensor | None,
    weights: Tensor | None,
    seed: Tensor | None,
    arrays: list[Tensor],
    sizes: list[int],
    eps: float,
    dropout: float,
    for_training: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, and what the backward pass needs: the slopes, and the targets' and sources' terms."""
    retain(arrays, weights)
    incoming = direction_of(arrays, sizes, False)
    target_terms, source_terms = _new_terms(incoming, x)
    walk = _walk(incoming, x, target_terms, source_terms, weights, seed, dropout)
    out = new_tensor((incoming.rows, walk.width), x.dtype, x.device)
    slopes = new_tensor((incoming.rows if for_training else 0, walk.width), x.dtype, x.device)
    kept = slopes if for_training else None
    run_on(
        x, kernels_of(backend).forward, walk, gate.contiguous(), bias, _dense(x0), eps_tensor, eps, out, kept
    )
    return out, slopes, target_terms, source_terms


def fa_aggregate_backward(
    grad: Tensor,
    x: Tensor,
    gate: Tensor,
    x0: Tensor | None,
    eps_tensor: Tensor | None,
    weights: Tensor | None,
    seed: Tensor | None,
    slopes: Tensor,
    target_terms: Tensor,
    source_terms: Tensor,
    arrays: list[Tensor],
    sizes: list[int],
    eps: float,
    dropout: float,
    for_x0: bool,
    for_weights: bool,
    backend: str,
    *,
    spends_slopes: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of x, x0, the parameters (gate, bias and, if x0 is given, eps, in a row) and the weights.

    With `spends_slopes`, which the registered op must not be given, x's gradient may overwrite the slopes.
    """
    if slopes.shape != grad.shape:
        raise RuntimeError(
            "fa_aggregate was traced with no input requiring a gradient, so it cannot be trained"
        )
    retain(arrays, weights)
    kernels, device, x, slopes = kernels_of(backend), x.device, x.contiguous(), slopes.contiguous()
    outgoing = direction_of(arrays, sizes, True)
    walk = _walk(outgoing, grad, source_terms.contiguous(), target_terms.contiguous(), weights, seed, dropout)
    # The CPU kernel reads a row's slopes before it writes the row's gradient, so those lines are cached.
    in_place = spends_slopes and backend == "cpu" and outgoing.rows == outgoing.columns
    grad_x = slopes if in_place else new_tensor((outgoing.rows, walk.width), x.dtype, device)
    grad_x0 = new_tensor((outgoing.columns if for_x0 else 0, walk.width), x.dtype, device)
    grad_parameters = gate.new_empty(2 * walk.width + 2)
    if in_place:  # so that a backward pass that fails from here on cannot be repeated
        torch.autograd.graph.increment_version(slopes)
    results = (grad_x, grad_x0 if for_x0 else None, grad_parameters)
    run_on(x, kernels.backward, walk, gate.contiguous(), _dense(x0), eps_tensor, eps, x, slopes, *results)
    if not for_weights:
        return grad_x, grad_x0, grad_parameters, gate.new_empty(0)
    return grad_x, grad_x0, grad_parameters, _dot_edges(walk._replace(weights=None), x, backend)


def spmm(
    x: Tensor,
    weights: Tensor | None,
    seed: Tensor | None,
    arrays: list[Tensor],
    sizes: list[int],
    transpose: bool,
    dropout: float,
    backend: str,
    shift: float = 0.0,
) -> Tensor:
    """(A + shift · I) x, or the same with the transpose. Only a square graph takes a shift."""
    retain(arrays, weights)
    direction = direction_of(arrays, sizes, transpose)
    if shift and direction.rows != direction.columns:
        raise ValueError(f"a shift needs a square graph, got {direction.rows} × {direction.columns}")
    row_terms, column_terms = (None, None) if direction.row_scale is None else _new_terms(direction, x)
    walk = _walk(direction, x, row_terms, column_terms, weights, seed, dropout)
    out = new_tensor((direction.rows, walk.width), x.dtype, x.device)
    run_on(
        x,
        kernels_of(backend).forward,
        walk,
        None,
        None,
        walk.gathered if shift else None,
        None,
        shift,
        out,
        None,
    )
    return out


def edge_dot(
    left: Tensor,
    right: Tensor,
    seed: Tensor | None,
    arrays: list[Tensor],
    sizes: list[int],
    dropout: float,
    backend: str,
) -> Tensor:
    retain(arrays, None)
    walk = _walk(direction_of(arrays, sizes, False), right, None, None, None, seed, dropout)
    return _dot_edges(walk, left.contiguous(), backend)


def _dot_edges(walk: Walk, left: Tensor, backend: str) -> Tensor:
    if left.shape != torch.Size((walk.direction.rows, walk.width)):
        raise ValueError(f"left must have shape {(walk.direction.rows, walk.width)}, got {tuple(left.shape)}")
    out = new_tensor((walk.direction.edges,), accumulator_dtype(left.dtype), left.device)
    if walk.seed is not None:
        out.zero_()
    run_on(left, kernels_of(backend).edge_dot, walk, left, out)
    return out
