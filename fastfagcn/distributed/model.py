"""A model on one rank's part of a graph."""

from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from fastfagcn.distributed.collectives import Peers
from fastfagcn.distributed.graph_part import GraphPart
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.nn.steps import check_conventions, check_model, checked_layer, run_layers


class PartitionedModel(nn.Module):
    """Runs a model across ranks: from the features of `part.nodes` to their logits on the whole graph.

    The model is any module with `num_layers` and the steps `embed`, `propagate` and `classify`. It takes rank
    0's weights and buffers now, and stays the one to save. `backward` leaves the same gradients on every
    rank: those of the sum of the ranks' losses. All must call it, even with a loss over no nodes.

    >>> from fastfagcn import FAGCN
    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> part = GraphPart.undirected(torch.tensor([[0, 1], [1, 2]]), 4)
    >>> PartitionedModel(FAGCN(8, 16, 3), part)(torch.randn(4, 8)[part.nodes]).shape
    torch.Size([4, 3])
    >>> dist.destroy_process_group()
    """

    def __init__(self, model: Any, part: GraphPart) -> None:
        super().__init__()
        check_model(model)
        if not isinstance(part, GraphPart):
            raise TypeError(f"part must be a GraphPart, got {type(part).__name__}")
        check_conventions("part", part.conventions, model)
        for tensor in chain(model.parameters(), model.buffers()):
            if tensor.device != part.graph.device:
                raise ValueError(f"model is on {tensor.device}, but part is on {part.graph.device}")
        self.part, self.training = part, model.training
        self.layers = Replica(_Layers(model), part.peers)

    def forward(self, x: Tensor | SparseFeatures) -> Tensor:
        """Logits (m, out_channels) from the features (m, in_channels) of this rank's m nodes."""
        return self.layers(x, self.part)


class Replica(nn.Module):
    """One rank's copy of a module. It starts from rank 0's weights, and sums its gradients over the ranks."""

    def __init__(self, module: nn.Module, peers: Peers) -> None:
        super().__init__()
        for tensor in chain(module.parameters(), module.buffers()):
            tensor.detach().copy_(peers.broadcast(tensor.detach().contiguous()))
        self.module, self.peers = module, peers

    def forward(self, *inputs: Any) -> Tensor:
        trained = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        aliases = _SumGradients.apply(self.peers, *trained.values())
        return torch.func.functional_call(self.module, dict(zip(trained, aliases, strict=True)), inputs)


class _Layers(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor | SparseFeatures, part: GraphPart) -> Tensor:
        model = self.model

        def exchange_and_propagate(layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
            return checked_layer(model, layer, part.exchange(h), h0, graph)

        propagate = exchange_and_propagate
        if getattr(model, "recompute", False) and torch.is_grad_enabled():
            # The boundary may be several times a rank's own rows, so it is fetched again, not kept.
            propagate = partial(checkpoint, exchange_and_propagate, use_reentrant=False)
        h0 = model.embed(x)
        if len(h0) != len(part.nodes):
            raise ValueError(
                f"x has {len(h0)} rows, but this rank has {len(part.nodes)} nodes: pass x[part.nodes]"
            )
        graph = part.graph.tune(h0.shape[-1], h0.dtype)
        return model.classify(run_layers(propagate, h0, [graph] * model.num_layers))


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
