"""PyG's FAConv on the fused kernels."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import FAConv as PyGFAConv
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import SparseTensor

from fastfagcn.checks import accumulator_dtype, check_probability
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.nn.fa_conv_checks import check_aggregation, checked_features, checked_residual, read_edges
from fastfagcn.nn.fa_conv_edges import Edges
from fastfagcn.nn.fa_conv_kept import KeptEdges, can_keep
from fastfagcn.nn.fa_conv_path import Path, obstacle_to_fusing, overrides_a_step


class FAConv(PyGFAConv):
    """`torch_geometric.nn.FAConv` with the same arguments, parameters and results, on fused kernels.

        out_i = eps · x_0[i] + Σ_{j→i} dropout(tanh(att_l · x_j + att_r · x_i)) · x_j / √(d_i d_j)

    Args:
        channels: the width F of the features, or -1 to take it from the first call.
        eps: a number, or a tensor or `Parameter` with one element.
        dropout: the probability of dropping an edge in training.
        cached: keep the first graph and ignore later ones. Without it a graph is still prepared only
            once, and recognised by its contents.
        add_self_loops: replace any given loops by one for each node.
        normalize: if false, `edge_weight` takes the place of 1/√(d_i d_j), and no loops are added.
        backend: as in `fa_aggregate`.
        **kwargs: `aggr`, `aggr_kwargs`, `flow` and `node_dim` of `MessagePassing`.

    >>> conv, x = FAConv(8), torch.randn(3, 8)
    >>> out, (edges, alpha) = conv(x, x, torch.tensor([[0, 1], [1, 2]]), return_attention_weights=True)
    >>> tuple(out.shape), edges.tolist(), tuple(alpha.shape)
    ((3, 8), [[0, 1, 0, 1, 2], [1, 2, 0, 1, 2]], (5,))
    """

    backend: str | None = None
    _cached_edge_index: KeptEdges | None
    _cached_adj_t: KeptEdges | None
    _alpha: Tensor | None

    def __init__(
        self,
        channels: int,
        eps: float = 0.1,
        dropout: float = 0.0,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        *,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_probability("dropout", dropout)
        check_aggregation(type(self), kwargs.get("aggr", "add"))
        super().__init__(channels, eps, dropout, cached, add_self_loops, normalize, **kwargs)
        self.backend = backend

    def forward(
        self,
        x: Tensor,
        x_0: Tensor | None,
        edge_index: Tensor | SparseTensor | Graph,
        edge_weight: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Apply the layer.

        Args:
            x: (n, F), or with batch dimensions around `node_dim`, by default (..., n, F).
            x_0: anything that broadcasts to the output's shape. Not read if `eps` is the number 0.
            edge_index: (2, E) integers, an `EdgeIndex`, a `Graph`, or a transposed sparse matrix.
            edge_weight: (E,) or a single value, with `normalize=False` only.
            return_attention_weights: if `True` or `False`, return `(out, (edges, alpha))`, with the signed
                tanh of every edge, loops included, before dropout and weighting.
        """
        run = self._run_uncompiled if _is_matrix(edge_index) else self._run_layer
        return run(x, x_0, edge_index, edge_weight, isinstance(return_attention_weights, bool))

    def which_path(self, x: Tensor) -> Path:
        """Whether a call with features `x` would be fused here and now, and why. The graph plays no part.

        >>> FAConv(8, aggr="max").which_path(torch.ones(3, 8))
        Path(fused=False, reason="aggr='max' is not a plain sum")
        """
        obstacle = obstacle_to_fusing(self, x)
        if obstacle is None:
            return Path(True, f"the {choose_backend(self.backend, x.device)} kernels apply")
        return Path(False, obstacle)

    def _run_layer(
        self,
        x: Tensor,
        x_0: Tensor | None,
        edge_index: Any,
        edge_weight: Tensor | None,
        wants_attention: bool,
    ) -> Any:
        node_dim = checked_features(self, x)
        slot = "_cached_adj_t" if isinstance(edge_index, SparseTensor) else "_cached_edge_index"
        keeps = self.cached and self.normalize and not isinstance(edge_index, Graph)
        kept = getattr(self, slot) if keeps else None
        edges = read_edges(
            self, edge_index, edge_weight, x.shape[node_dim], x.device if kept is None else None
        )
        x_0, dtype = checked_residual(self.eps, x_0, x, node_dim, edges)
        if kept is not None and edges.tensors[0].requires_grad:  # it was kept from a call without gradients
            setattr(self, slot, None)
        elif kept is not None:
            edges = kept.reuse(edges, edge_index, x)
        fused = obstacle_to_fusing(self, x) is None
        if fused and x.dim() == 2 and not wants_attention:
            result: Any = self._aggregate(x, x_0, edges, dtype)
        else:
            convolve = self._convolve_fused if fused else self._convolve_unfused
            outs, listed, alphas = convolve(
                _matrices(x, node_dim), _matrices(x_0, node_dim), edges, dtype, wants_attention
            )
            result = _stacked(outs, x, node_dim)
            if listed is not None:
                alpha = _stacked([alpha.unsqueeze(1) for alpha in alphas], x, node_dim).squeeze(-1)
                result = result, edges.with_attention(listed, alpha.to(_attention_dtype(x)))
        if keeps and kept is None and can_keep(edges):  # last, so that a call that fails keeps nothing
            setattr(self, slot, KeptEdges(edges))
        elif not self.cached and getattr(self, slot) is not None:
            setattr(self, slot, None)
        return result

    _run_uncompiled = torch.compiler.disable(_run_layer)  # torch.compile cannot follow sparse tensors

    def _gate(self, dtype: torch.dtype) -> Tensor:
        modules = self._modules
        gate = torch.cat((modules["att_r"].weight, modules["att_l"].weight))
        return gate if gate.dtype is dtype else gate.to(accumulator_dtype(dtype))

    def _aggregate(self, x: Tensor, x_0: Tensor | None, edges: Edges, dtype: torch.dtype) -> Tensor:
        if x.dtype is not dtype:
            x = x.to(dtype)
        dropout = self.dropout if self.training else 0.0
        return edges.aggregate(x, self._gate(dtype), x_0, self.eps, dropout, self.backend)

    def _convolve_fused(
        self, xs: list[Tensor], x_0s: list[Tensor], edges: Edges, dtype: torch.dtype, wants_attention: bool
    ) -> tuple[list[Tensor], Tensor | None, list[Tensor]]:
        outs = [self._aggregate(x, x_0s[i] if x_0s else None, edges, dtype) for i, x in enumerate(xs)]
        if not wants_attention:
            return outs, None, []
        listed = edges.listed()
        return outs, listed, [edges.coefficients(x, self._gate(x.dtype), listed, self.backend) for x in xs]

    def _convolve_unfused(
        self, xs: list[Tensor], x_0s: list[Tensor], edges: Edges, dtype: torch.dtype, wants_attention: bool
    ) -> tuple[list[Tensor], Tensor | None, list[Tensor]]:
        """PyG's own message passing, in float32 or wider unless the user's code would receive the values."""
        listed, weights = edges.explicit(accumulator_dtype(dtype))
        widens = not overrides_a_step(self) and not list(self.aggr_module.parameters())
        weights = weights if widens else weights.to(dtype)
        adjacency = edges.adjacency(listed, weights.detach())
        size = None if edges.num_targets is None else (edges.num_nodes, edges.num_targets)
        outs, alphas = [], []
        for i, x in enumerate(xs):
            x = x[(None,) * self.node_dim]  # puts the nodes where `propagate` looks for them
            tensors = x, self.att_l(x), self.att_r(x if size is None else x[..., : size[1], :])
            x, as_source, as_target = (t.to(weights.dtype) if widens else t for t in tensors)
            try:
                out = self.propagate(adjacency, size, x=x, alpha=(as_source, as_target), edge_weight=weights)
                alpha = self._alpha
            finally:
                self._alpha = None
            out = out.reshape(out.shape[-2:])
            outs.append((out + self.eps * x_0s[i] if x_0s else out).to(dtype))
            if wants_attention:
                if alpha is None:
                    raise RuntimeError("return_attention_weights needs message() to set self._alpha")
                alphas.append(alpha.flatten())
        return outs, listed if wants_attention else None, alphas

    @property
    def decomposed_layers(self) -> int:
        """Always 1: a value given for this hint to save memory is ignored."""
        return 1

    @decomposed_layers.setter
    def decomposed_layers(self, _: int) -> None:
        pass

    # PyG generates a `propagate` for TorchScript, which ignores edge masks, and swaps it in and out for
    # explainers. A subclass inherits the wrong one, so this layer always uses the general `propagate`.
    propagate = MessagePassing.propagate

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    @property
    def explain(self) -> bool | None:
        return self._explain

    @explain.setter
    def explain(self, explain: bool | None) -> None:
        assigned = self.__dict__.get("propagate")
        MessagePassing.explain.fset(self, explain)
        self.__dict__.pop("propagate", None)
        if assigned is not None:
            self.propagate = assigned

    def _collect(self, args: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        # PyG's layer runs a generated `propagate`, which reads a pair as (senders, receivers) always.
        if self.flow == "target_to_source":
            kwargs = {
                name: value[::-1] if isinstance(value, tuple) else value for name, value in kwargs.items()
            }
        if isinstance(edge_index, Tensor) and edge_index.is_sparse:
            edge_index = edge_index.to_sparse_csr()  # PyG marks a COO matrix in place, which autograd refuses
        return super()._collect(args, edge_index, size, kwargs)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """TorchScript cannot call the kernels, so it is given PyG's layer on the same parameters."""
        if type(self) is not FAConv:
            return self
        warnings.warn(
            "torch.jit.script replaces fastfagcn's FAConv by PyG's, in the original model too: "
            "use torch.compile or torch.export, or call fastfagcn.accelerate on the original again",
            stacklevel=2,
        )
        with torch.random.fork_rng(devices=[]):
            twin = PyGFAConv(-1, flow=self.flow, node_dim=self.node_dim)
        for name in ("channels", "eps", "dropout", "cached", "add_self_loops", "normalize", "training"):
            setattr(twin, name, getattr(self, name))
        twin.att_l, twin.att_r, twin.aggr, twin.aggr_module = (
            self.att_l,
            self.att_r,
            self.aggr,
            self.aggr_module,
        )
        return twin


def _is_matrix(argument: Any) -> bool:
    return isinstance(argument, SparseTensor) or (
        isinstance(argument, Tensor) and argument.layout != torch.strided
    )


def _attention_dtype(x: Tensor) -> torch.dtype:
    device_type = x.device.type
    if x.dtype is not torch.float64 and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def _matrices(x: Tensor | None, node_dim: int) -> list[Tensor]:
    """The (n, F) matrices of a batch. An empty batch gives one of zeros, which `_stacked` drops again."""
    if x is None or x.dim() == 2:
        return [] if x is None else [x]
    batch = x.movedim(node_dim, -2).flatten(0, -3)
    return list(batch.unbind()) or [batch.sum(0)]


def _stacked(matrices: list[Tensor], x: Tensor, node_dim: int) -> Tensor:
    """The results for `_matrices(x)`, in x's arrangement."""
    if x.dim() == 2:
        return matrices[0]
    batch_shape = x.movedim(node_dim, -2).shape[:-2]
    return torch.stack(matrices)[: batch_shape.numel()].unflatten(0, batch_shape).movedim(-2, node_dim)
