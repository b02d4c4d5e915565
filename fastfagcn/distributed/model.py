"""FAGCN on one rank's part of a graph."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from fastfagcn.distributed.collectives import Peers
from fastfagcn.distributed.graph_part import GraphPart
from fastfagcn.nn.fagcn import FAGCN
from fastfagcn.nn.features import SparseFeatures


class PartitionedFAGCN(nn.Module):
    """Runs a `FAGCN` across ranks: from the features of `part.nodes` to their logits on the whole graph.

    The model takes rank 0's weights now, and stays the one to save. `backward` leaves the same gradients on
    every rank: those of the sum of the ranks' losses. All must call it, even with a loss over no nodes.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> part = GraphPart.undirected(torch.tensor([[0, 1], [1, 2]]), 4)
    >>> PartitionedFAGCN(FAGCN(8, 16, 3), part)(torch.randn(4, 8)[part.nodes]).shape
    torch.Size([4, 3])
    >>> dist.destroy_process_group()
    """

    def __init__(self, model: FAGCN, part: GraphPart) -> None:
        super().__init__()
        if not isinstance(model, FAGCN):
            raise TypeError(f"model must be a FAGCN to run across ranks, got {type(model).__name__}")
        if not isinstance(part, GraphPart) or not part.is_simple_undirected:
            raise ValueError(
                "part must have FAGCN's conventions: use GraphPart.undirected(edge_index, num_nodes)"
            )
        weight = model.decoder.weight
        if weight.device != part.graph.device:
            raise ValueError(f"model is on {weight.device}, but part is on {part.graph.device}")
        for parameter in model.parameters():
            part.peers.broadcast(parameter.detach())
        part.graph.tune(model.hidden_channels, weight.dtype)
        self.part, self.layers, self.training = part, _Layers(model), model.training

    def forward(self, x: Tensor | SparseFeatures) -> Tensor:
        """Logits (m, out_channels) from the features (m, in_channels) of this rank's m nodes."""
        trained = {name: weight for name, weight in self.layers.named_parameters() if weight.requires_grad}
        aliases = _SumGradients.apply(self.part.peers, *trained.values())
        return torch.func.functional_call(
            self.layers, dict(zip(trained, aliases, strict=True)), (x, self.part)
        )


class _Layers(nn.Module):
    def __init__(self, model: FAGCN) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor | SparseFeatures, part: GraphPart) -> Tensor:
        h = h0 = self.model.embed(x)
        if len(h) != len(part.nodes):
            raise ValueError(
                f"x has {len(h)} rows, but this rank has {len(part.nodes)} nodes: pass x[part.nodes]"
            )
        for layer in range(self.model.num_layers):
            if self.model.recompute and torch.is_grad_enabled():
                # The boundary may be several times a rank's own rows, so it is fetched again, not kept.
                h = checkpoint(self._propagate, layer, h, h0, part, use_reentrant=False)
            else:
                h = self._propagate(layer, h, h0, part)
        return self.model.classify(h)

    def _propagate(self, layer: int, h: Tensor, h0: Tensor, part: GraphPart) -> Tensor:
        return self.model.propagate(layer, part.exchange(h), h0, part.graph)


class _SumGradients(torch.autograd.Function):
    """Passes the weights on, and sums all their gradients over the ranks in one message."""

    @staticmethod
    def forward(ctx: Any, peers: Peers, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.peers = peers
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        total = ctx.peers.sum(torch.cat([grad.flatten() for grad in grads]))
        pieces = total.split([grad.numel() for grad in grads])
        # Each piece is copied, since fused optimizers are slower on gradients that are not aligned.
        return None, *(piece.view_as(grad).clone() for piece, grad in zip(pieces, grads, strict=True))
