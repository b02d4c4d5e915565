"""An explainer for PyG's `Explainer` that respects the sign of FAGCN's attention."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.explain import Explanation
from torch_geometric.explain.algorithm import ExplainerAlgorithm
from torch_geometric.explain.config import ExplanationType, ModelTaskLevel
from torch_geometric.nn import FAConv as PyGFAConv
from torch_geometric.utils import get_num_hops, k_hop_subgraph


class SignedAttentionExplainer(ExplainerAlgorithm):
    """For each given edge, the attention of the `FAConv` layer in which it is strongest.

    `edge_mask` is its magnitude, and `edge_sign` is +1 where the edge smooths and -1 where it sharpens. PyG's
    `AttentionExplainer` takes the largest signed value instead, which ranks strongly negative edges last.
    The layers stay fused. Each must be called on the graph being explained.

    >>> from torch_geometric.explain import Explainer
    >>> from torch_geometric.nn import Sequential
    >>> from fastfagcn import FAConv
    >>> model = Sequential("x, edge_index", [(FAConv(4), "x, x, edge_index -> x")])
    >>> config = {"mode": "regression", "task_level": "node"}
    >>> explainer = Explainer(model, SignedAttentionExplainer(), "model", config, edge_mask_type="object")
    >>> explanation = explainer(torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]]))
    >>> tuple(explanation.edge_mask.shape), tuple(explanation.edge_sign.shape)
    ((2,), (2,))
    """

    def forward(
        self,
        model: torch.nn.Module,
        x: Tensor,
        edge_index: Tensor,
        *,
        target: Tensor,
        index: int | Tensor | None = None,
        **kwargs: Any,
    ) -> Explanation:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"x must be a tensor: heterogeneous graphs are not supported, got {type(x).__name__}"
            )
        alphas = _attention_by_layer(model, x, edge_index, kwargs)
        strongest = alphas.gather(0, alphas.abs().argmax(0, keepdim=True)).squeeze(0)
        if self.model_config.task_level == ModelTaskLevel.node and index is not None:
            flow = next(module.flow for module in model.modules() if isinstance(module, PyGFAConv))
            *_, reaches_index = k_hop_subgraph(
                index, get_num_hops(model), edge_index, num_nodes=x.shape[0], flow=flow
            )
            strongest = strongest.where(reaches_index, 0)
        return Explanation(edge_mask=strongest.abs(), edge_sign=strongest.sign())

    def supports(self) -> bool:
        config = self.explainer_config
        return config.explanation_type == ExplanationType.model and config.node_mask_type is None


@torch.no_grad()
def _attention_by_layer(
    model: torch.nn.Module, x: Tensor, edge_index: Tensor, kwargs: dict[str, Any]
) -> Tensor:
    """Shape (layer calls, E), aligned with `edge_index` even if it has loops, which a layer would move."""
    alphas = []

    def record(conv: PyGFAConv, args: tuple[Any, ...], keywords: dict[str, Any], _: Any) -> None:
        features, *_ = args or [keywords["x"]]
        if features.dim() != 2 or features.shape[0] != x.shape[0]:
            raise ValueError(
                f"every FAConv must see the {x.shape[0]} nodes of x, got shape {tuple(features.shape)}"
            )
        senders, receivers = edge_index if conv.flow == "source_to_target" else edge_index.flip(0)
        alphas.append((conv.att_l(features)[senders] + conv.att_r(features)[receivers]).tanh().squeeze(1))

    layers = [module for module in model.modules() if isinstance(module, PyGFAConv)]
    handles = [layer.register_forward_hook(record, with_kwargs=True) for layer in layers]
    try:
        model(x, edge_index, **kwargs)
    finally:
        for handle in handles:
            handle.remove()
    if not alphas:
        raise ValueError("model called no FAConv layer, so it has no attention to explain")
    return torch.stack(alphas)
