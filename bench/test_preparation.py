"""From an `edge_index` to what each contender's layer needs."""

import pytest
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

import fastfagcn as ff

from .agreement import assert_same
from .cases import OURS, Case
from .sparse_peers import SortedEdges

TUNED = f"{OURS} with a visiting order"
# PyG's layer needs loops and weights but no sorting, so it has less to do than the others.
NORMALISED, SORTED = "PyG gcn_norm", "torch sort"


def plan(scope):
    small = ["batch-of-32", "cora", "arxiv-like"]
    on_gpu = [*small, "products-communities"]
    for graph in scope.graphs(quick=["skewed"], standard=small, gpu=on_gpu, full=["cnr_2000", "skewed-10M"]):
        yield Case("preparation", graph), [OURS, TUNED, NORMALISED, SORTED]


@pytest.mark.plan.with_args(plan)
def test_preparation(case, peer, edges, shared, measure):
    def build():
        return ff.Graph(edges.edge_index, edges.num_nodes)

    def normalise():
        return gcn_norm(edges.edge_index, num_nodes=edges.num_nodes)

    def weight_into_each_node(prepared):
        if isinstance(prepared, ff.Graph):
            prepared = prepared.edge_index, prepared.edge_weight
        elif isinstance(prepared, SortedEdges):
            prepared = prepared.edge_index, prepared.weights
        edge_index, weights = prepared
        return scatter(weights.float(), edge_index[1], 0, edges.num_nodes)

    def check(prepared):
        expected = shared("weight into each node", lambda: weight_into_each_node(normalise()))
        assert_same(weight_into_each_node(prepared), expected)

    call = {
        OURS: build,
        TUNED: lambda: build().tune(128),
        NORMALISED: normalise,
        SORTED: lambda: SortedEdges(edges),
    }[peer]
    measure(call, check=check, work=(edges.edge_index.shape[1], "edges"), warm_ups=2)
