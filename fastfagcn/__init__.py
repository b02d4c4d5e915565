"""Fused sparse kernels for FAGCN and GNN-SATA.

Names load on first use, so that the command line starts without torch and only `FAConv` needs PyG.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "FAConv": "nn.fa_conv",
    "FAGCN": "nn.fagcn",
    "Graph": "graph.graph",
    "GraphPart": "training.distributed.graph_part",
    "MiniBatch": "training.sampling.sampler",
    "NeighborLoader": "training.sampling.loader",
    "NeighborSampler": "training.sampling.sampler",
    "PartitionedFAGCN": "training.distributed.model",
    "SampledFAGCN": "training.sampling.sampler",
    "Settings": "training.settings",
    "SATA": "nn.sata",
    "SignedAttentionExplainer": "nn.fa_conv_explainer",
    "SparseFeatures": "nn.features",
    "accelerate": "nn.accelerate",
    "available_backends": "kernels.backends",
    "edge_dot": "ops.sparse_products",
    "explain": "training.explain",
    "fa_aggregate": "ops.fa_aggregate",
    "fa_coefficients": "ops.fa_coefficients",
    "frequency_filter": "ops.frequency_filter",
    "graph_cache": "graph.cache",
    "info": "training.info",
    "layerwise_logits": "training.sampling.layerwise",
    "load_run": "training.trained",
    "plot_explanation": "cli.plots",
    "predict": "training.predict",
    "gram_residual_loss": "ops.gram_residual",
    "gram_residual_matmul": "ops.gram_residual",
    "pairwise_matmul": "ops.pairwise_matmul",
    "release_memory": "kernels.recycling",
    "row_sums": "ops.sparse_products",
    "spmm": "ops.sparse_products",
    "train": "training.train",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
