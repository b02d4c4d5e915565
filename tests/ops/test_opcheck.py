"""torch.library.opcheck on every registered sparse op, with the arguments of real calls."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fastfagcn as ff
from fastfagcn.graph.conventions import Conventions
from fastfagcn.ops.graph_handle import TracedGraph, checked_edges
from fastfagcn.ops.unit_rows import unit_rows
from tests.graphs import with_hubs

OPS_ON_A_GRAPH = [
    "edge_dot",
    "fa_aggregate",
    "fa_aggregate_backward",
    "gated_aggregate",
    "gated_aggregate_backward",
    "spmm",
]
OPS = [
    *OPS_ON_A_GRAPH,
    *(f"{name}_by_handle" for name in OPS_ON_A_GRAPH),
    *("checked_edges", "feature_dropout", "find_graph", "list_edges", "unit_rows"),
]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastfagcn":
            self.calls.setdefault(func.name().removeprefix("fastfagcn::"), (func, args))
        return func(*args, **kwargs or {})


def record_calls(device, everything):
    """Either few arguments in bfloat16, or every optional one in float64."""
    edge_index, nodes = with_hubs()
    edge_index, dtype = edge_index.to(device), torch.float64 if everything else torch.bfloat16
    x, x0, gate, bias, eps, weights = (
        torch.randn(size, dtype=dtype, device=device, requires_grad=True)
        for size in ((nodes, 5), (nodes, 5), (2, 5), 1, 1, edge_index.shape[1])
    )
    prepared = ff.Graph(edge_index, nodes, self_loops=not everything)
    dropout = 0.5 * everything
    with Recorder() as recorder:
        outs = [ff.dropout(x.cpu(), 0.5).to(device), unit_rows(x, 2.0)]
        outs.append(checked_edges(edge_index, nodes, nodes))
        for graph in (prepared, TracedGraph(edge_index, Conventions(not everything, True), nodes, None, -1)):
            graph = graph.with_weights(weights) if everything else graph
            outs += [
                ff.fa_aggregate(x, graph, gate, *((bias, x0, eps, dropout) if everything else ())),
                ff.spmm(x, graph, transpose=everything, dropout=dropout),
                ff.edge_dot(x, x0, graph),
                graph.edge_index,
                ff.gated_aggregate(
                    x,
                    graph,
                    x[:, 0],
                    x0[:, 0],
                    dropout=dropout,
                    **({"gate": "softmax", "edge_score": weights} if everything else {}),
                ),
            ]
        sum(out.sum() for out in outs).backward()
    return recorder.calls


def test_every_sparse_op_is_listed():
    record_calls("cpu", True)
    names = {
        name.removeprefix("fastfagcn::")
        for name in torch._C._dispatch_get_all_op_names()
        if "fastfagcn" in name
    }
    assert {name for name in names if not name.startswith("pairwise")} == set(OPS)


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_opcheck(device, name, everything):
    op, arguments = record_calls(device, everything)[name]
    trains = "backward" not in name
    arguments = tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(trains and t.requires_grad), arguments
    )
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
