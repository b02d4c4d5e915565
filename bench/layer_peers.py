"""One FAGCN layer on a prepared graph, as this package and each peer compute it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import FAConv

import fastfagcn as ff

from .compiling import as_named
from .graphs import Edges
from .sparse_peers import PRODUCTS, Products, SortedEdges

EPS = 0.3


@dataclass(frozen=True, eq=False)
class Inputs:
    x: Tensor
    x0: Tensor
    gate: Tensor
    grad_out: Tensor

    @classmethod
    def random(cls, num_nodes: int, width: int, dtype: str, device: str) -> "Inputs":
        generator = torch.Generator(device).manual_seed(0)
        x, x0, grad_out = (
            torch.randn(num_nodes, width, generator=generator, device=device) for _ in range(3)
        )
        # Scores of about unit size keep tanh away from both its linear and its flat part.
        gate = torch.randn(2, width, generator=generator, device=device) / (2 * width) ** 0.5
        return cls(x, x0, gate, grad_out).to(getattr(torch, dtype))

    def to(self, dtype: torch.dtype) -> "Inputs":
        x, x0, gate = (tensor.detach().to(dtype).requires_grad_() for tensor in (self.x, self.x0, self.gate))
        return Inputs(x, x0, gate, self.grad_out.to(dtype))


@dataclass(frozen=True, eq=False)
class Layer:
    """`gates` are the parameters that hold the target's gate and then the source's."""

    forward: Callable[[], Tensor]
    gates: tuple[Tensor, ...]

    def forward_only(self, inputs: Inputs) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return (self.forward(),)

    def forward_backward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        out = self.forward()
        return out, *torch.autograd.grad(out, (inputs.x, inputs.x0, *self.gates), inputs.grad_out)


def with_joined_gates(result: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A layer's result with one (2, F) gradient for the gates, however its parameters hold them."""
    return (*result[:3], torch.cat(result[3:])) if len(result) > 3 else result


def tuned_graph(edges: Edges, inputs: Inputs) -> "ff.Graph":
    """The graph as it is after a few uses, when it has chosen its visiting order."""
    return ff.Graph(edges.edge_index, edges.num_nodes).tune(inputs.x.shape[1], inputs.x.dtype)


def our_layer(graph: "ff.Graph", inputs: Inputs, dropout: float = 0.0, backend: str | None = None) -> Layer:
    x, x0, gate, aggregate = inputs.x, inputs.x0, inputs.gate, ff.fa_aggregate
    return Layer(lambda: aggregate(x, graph, gate, x0=x0, eps=EPS, dropout=dropout, backend=backend), (gate,))


def expected_answer(graph: "ff.Graph", inputs: Inputs) -> tuple[Tensor, ...]:
    """Our result in float32 and without dropout, which the tests hold to the float64 reference."""
    exact = inputs.to(torch.float32)
    return tuple(part.detach() for part in our_layer(graph, exact).forward_backward(exact))


def peer_layer(peer: str, edges: SortedEdges, inputs: Inputs, dropout: float) -> Layer:
    if peer in PRODUCTS:
        products = PRODUCTS[peer](edges)
        apply = HandWrittenLayer.apply
        return Layer(
            lambda: apply(inputs.x, inputs.x0, inputs.gate, None, EPS, products, dropout), (inputs.gate,)
        )
    if peer.startswith("PyG"):
        return _pyg_layer(peer, edges, inputs, dropout)
    return {"torch-scatter": _scatter_layer, "DGL": _dgl_layer}[peer](edges, inputs, dropout)


def load_gate(conv: FAConv, gate: Tensor) -> tuple[Tensor, Tensor]:
    """Give an FAConv this gate, with its dtype and device, and return the parameters that then hold it."""
    conv.to(gate.device, gate.dtype)
    parameters = conv.att_r.weight, conv.att_l.weight
    for parameter, row in zip(parameters, gate.detach(), strict=True):
        parameter.detach().copy_(row)
    return parameters


def _call_conv(conv: FAConv, x: Tensor, x0: Tensor, edge_index: Tensor, weights: Tensor) -> Tensor:
    return conv(x, x0, edge_index, weights)


def _pyg_layer(peer: str, edges: SortedEdges, inputs: Inputs, dropout: float) -> Layer:
    # Like `cached=True`, but with the edges sorted and the degrees counted in float32.
    conv = FAConv(inputs.x.shape[1], eps=EPS, dropout=dropout, normalize=False)
    gates = load_gate(conv, inputs.gate)
    weights = edges.weights.to(inputs.x.dtype)
    call = as_named(_call_conv, peer, inputs.x.device.type)
    return Layer(lambda: call(conv, inputs.x, inputs.x0, edges.edge_index, weights), gates)


def _scatter_layer(edges: SortedEdges, inputs: Inputs, dropout: float) -> Layer:
    scatter = pytest.importorskip("torch_scatter")
    x, sources, offsets = inputs.x, edges.edge_index[0], edges.offsets.long()
    weights = edges.weights.to(x.dtype)

    def forward() -> Tensor:
        of_targets, of_sources = node_scores(x, inputs.gate)
        gates = torch.tanh(scatter.gather_csr(of_targets, offsets) + of_sources.index_select(0, sources))
        messages = x.index_select(0, sources) * (gates * _dropped(weights, dropout))[:, None]
        return torch.add(scatter.segment_csr(messages, offsets), inputs.x0, alpha=EPS)

    return Layer(forward, (inputs.gate,))


def dgl_graph(edges: SortedEdges) -> Any:
    dgl = pytest.importorskip("dgl")
    try:
        graph = dgl.graph((edges.sources, edges.targets), num_nodes=edges.num_nodes)
        graph.create_formats_()
    except dgl.DGLError as error:
        if "is not enabled" not in str(error):
            raise
        pytest.skip("this DGL was built without CUDA")
    return graph


def _dgl_layer(edges: SortedEdges, inputs: Inputs, dropout: float) -> Layer:
    dgl = pytest.importorskip("dgl")
    x, weights = inputs.x, edges.weights[:, None]
    if x.dtype != torch.float32:
        pytest.skip("DGL is measured in float32 only")
    graph = dgl_graph(edges)

    def forward() -> Tensor:
        of_targets, of_sources = node_scores(x, inputs.gate)[:, :, None]
        gates = torch.tanh(dgl.ops.u_add_v(graph, of_sources, of_targets))
        return torch.add(
            dgl.ops.u_mul_e_sum(graph, x, gates * _dropped(weights, dropout)), inputs.x0, alpha=EPS
        )

    return Layer(forward, (inputs.gate,))


def node_scores(x: Tensor, gate: Tensor) -> Tensor:
    # MKL takes three times as long over `gate @ x.T`.
    return (x @ gate.T).T.contiguous()


def _dropped(weights: Tensor, dropout: float) -> Tensor:
    if not dropout:
        return weights
    if weights.is_cuda:
        return functional.dropout(weights, dropout)
    # Four times as fast as `dropout` on a CPU.
    return torch.rand_like(weights).ge_(dropout).mul_(weights).div_(1 - dropout)


class HandWrittenLayer(torch.autograd.Function):
    """Scalars per edge, two SpMMs and one dot product per edge. No E×F tensor is made."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        x0: Tensor,
        gate: Tensor,
        bias: Tensor | None,
        eps: float,
        products: Products,
        dropout: float,
    ) -> Tensor:
        edges = products.edges
        of_targets, of_sources = node_scores(x, gate).float()
        of_targets = of_targets if bias is None else of_targets + bias
        gates = (
            of_targets.index_select(0, edges.targets).add_(of_sources.index_select(0, edges.sources)).tanh_()
        )
        weights = _dropped(edges.weights, dropout)
        values = gates * weights
        ctx.save_for_backward(x, gate, gates, weights, values)
        ctx.products, ctx.eps, ctx.has_bias = products, eps, bias is not None
        return products.spmm(values, x).add_(x0, alpha=eps)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, gates, weights, values = ctx.saved_tensors
        products, edges = ctx.products, ctx.products.edges
        of_edges = torch.ops.aten.tanh_backward(products.edge_dot(grad_out, x).mul_(weights), gates)
        of_sources = of_edges.new_zeros(len(x)).index_add_(0, edges.sources, of_edges)
        of_nodes = torch.stack([edges.sum_by_target(of_edges), of_sources]).to(x.dtype)
        grad_x = products.spmm(values, grad_out, transpose=True).addmm_(of_nodes.T, gate)
        grad_x0 = grad_out if ctx.eps == 1 else grad_out * ctx.eps
        grad_bias = of_nodes[0].sum(0, keepdim=True) if ctx.has_bias else None
        return grad_x, grad_x0, of_nodes @ x, grad_bias, None, None, None
