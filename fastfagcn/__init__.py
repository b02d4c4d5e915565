"""Fused sparse kernels for FAGCN and GNN-SATA.

Names load on first use, so that the command line starts without torch and only the drop-in layers need PyG.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_HOMES = {
    "APPNP": "nn.pyg.appnp",
    "FAConv": "nn.pyg.fa_conv",
    "FAGCN": "nn.fagcn",
    "GATConv": "nn.pyg.gat_conv",
    "GCNConv": "nn.pyg.gcn_conv",
    "Graph": "graph.graph",
    "GraphPart": "distributed.graph_part",
    "MiniBatch": "sampling.sampler",
    "NeighborLoader": "sampling.loader",
    "NeighborSampler": "sampling.sampler",
    "PartitionedModel": "distributed.model",
    "ResidualFAGCN": "nn.residual",
    "SATA": "nn.sata",
    "SampledModel": "sampling.sampler",
    "Settings": "training.settings",
    "SignedAttentionExplainer": "nn.pyg.explainer",
    "SparseFeatures": "nn.features",
    "accelerate": "nn.pyg.accelerate",
    "available_backends": "kernels.backends",
    "dropout": "ops.feature_dropout",
    "edge_dot": "ops.sparse_products",
    "explain": "training.results.explain",
    "fa_aggregate": "ops.fa_aggregate",
    "fa_coefficients": "ops.fa_coefficients",
    "frequency_filter": "ops.frequency_filter",
    "gate_coefficients": "ops.gate_coefficients",
    "gated_aggregate": "ops.gated_aggregate",
    "gram_bce_loss": "ops.gram_bce_loss",
    "gram_residual_loss": "ops.gram_residual",
    "gram_residual_matmul": "ops.gram_residual",
    "graph_cache": "graph.cache",
    "info": "training.info",
    "layerwise_logits": "sampling.layerwise",
    "load_run": "training.results.trained",
    "pairwise_logsumexp": "ops.pairwise_logsumexp",
    "pairwise_matmul": "ops.pairwise_matmul",
    "plot_explanation": "training.results.plots",
    "predict": "training.results.predict",
    "row_sums": "ops.sparse_products",
    "show_progress": "progress",
    "spmm": "ops.sparse_products",
    "train": "training.train",
}

if TYPE_CHECKING:  # Type checkers and editors cannot read the table. A test keeps the two lists equal.
    from fastfagcn.distributed.graph_part import GraphPart as GraphPart
    from fastfagcn.distributed.model import PartitionedModel as PartitionedModel
    from fastfagcn.graph.cache import graph_cache as graph_cache
    from fastfagcn.graph.graph import Graph as Graph
    from fastfagcn.kernels.backends import available_backends as available_backends
    from fastfagcn.nn.fagcn import FAGCN as FAGCN
    from fastfagcn.nn.features import SparseFeatures as SparseFeatures
    from fastfagcn.nn.pyg.accelerate import accelerate as accelerate
    from fastfagcn.nn.pyg.appnp import APPNP as APPNP
    from fastfagcn.nn.pyg.explainer import SignedAttentionExplainer as SignedAttentionExplainer
    from fastfagcn.nn.pyg.fa_conv import FAConv as FAConv
    from fastfagcn.nn.pyg.gat_conv import GATConv as GATConv
    from fastfagcn.nn.pyg.gcn_conv import GCNConv as GCNConv
    from fastfagcn.nn.residual import ResidualFAGCN as ResidualFAGCN
    from fastfagcn.nn.sata import SATA as SATA
    from fastfagcn.ops.fa_aggregate import fa_aggregate as fa_aggregate
    from fastfagcn.ops.fa_coefficients import fa_coefficients as fa_coefficients
    from fastfagcn.ops.feature_dropout import dropout as dropout
    from fastfagcn.ops.frequency_filter import frequency_filter as frequency_filter
    from fastfagcn.ops.gate_coefficients import gate_coefficients as gate_coefficients
    from fastfagcn.ops.gated_aggregate import gated_aggregate as gated_aggregate
    from fastfagcn.ops.gram_bce_loss import gram_bce_loss as gram_bce_loss
    from fastfagcn.ops.gram_residual import gram_residual_loss as gram_residual_loss
    from fastfagcn.ops.gram_residual import gram_residual_matmul as gram_residual_matmul
    from fastfagcn.ops.pairwise_logsumexp import pairwise_logsumexp as pairwise_logsumexp
    from fastfagcn.ops.pairwise_matmul import pairwise_matmul as pairwise_matmul
    from fastfagcn.ops.sparse_products import edge_dot as edge_dot
    from fastfagcn.ops.sparse_products import row_sums as row_sums
    from fastfagcn.ops.sparse_products import spmm as spmm
    from fastfagcn.progress import show_progress as show_progress
    from fastfagcn.sampling.layerwise import layerwise_logits as layerwise_logits
    from fastfagcn.sampling.loader import NeighborLoader as NeighborLoader
    from fastfagcn.sampling.sampler import MiniBatch as MiniBatch
    from fastfagcn.sampling.sampler import NeighborSampler as NeighborSampler
    from fastfagcn.sampling.sampler import SampledModel as SampledModel
    from fastfagcn.training.info import info as info
    from fastfagcn.training.results.explain import explain as explain
    from fastfagcn.training.results.plots import plot_explanation as plot_explanation
    from fastfagcn.training.results.predict import predict as predict
    from fastfagcn.training.results.trained import load_run as load_run
    from fastfagcn.training.settings import Settings as Settings
    from fastfagcn.training.train import train as train
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            home = import_module(f"{__name__}.{_HOMES[name]}")
        except AttributeError as error:
            # Python would take this error to mean that the package has no such name, and hide its cause.
            raise ImportError(
                f"{name} needs a package that fails to import: {error}. `fastfagcn doctor` says which."
            ) from error
        value = globals()[name] = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
