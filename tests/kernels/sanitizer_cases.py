"""Launches every GPU kernel on awkward inputs, for compute-sanitizer. Run it with torch's allocator off."""

import itertools

import torch

import fastfagcn as ff
from fastfagcn.checks import FEATURE_DTYPES
from fastfagcn.ops.fa_stack import fa_stack


def exercise(graph, width, dtype, backend):
    x = torch.randn(graph.num_nodes, width).to("cuda", dtype).requires_grad_()
    gate, eps, weights = (
        torch.randn(size).to("cuda", dtype).requires_grad_()
        for size in ((2, width), (1,), (graph.num_edges,))
    )
    x0 = x[: graph.num_targets]
    out = ff.fa_aggregate(x, graph.with_weights(weights), gate, eps, x0, eps, 0.3, backend=backend)
    (out + ff.spmm(x, graph, backend=backend)).sum().backward()
    if graph.num_targets == graph.num_nodes:
        fa_stack(x, graph, [gate] * 3, [eps] * 3, 0.3, 0.3, backend=backend).sum().backward()
    batch, heads = torch.stack([x, -x]), torch.stack([x, -x, x], 1)
    ff.fa_aggregate(batch, graph.with_weights(weights), gate, dropout=0.3, backend=backend).sum().backward()
    for name in ("sigmoid", "softmax"):
        scores = heads[: graph.num_targets, :, 0], heads[:, :, 0]
        options = {
            "gate": name,
            "edge_score": weights[:, None].expand(-1, 3),
            "dropout": 0.3,
            "backend": backend,
        }
        ff.gated_aggregate(heads, graph.with_weights(weights), *scores, **options).sum().backward()
    with torch.no_grad():
        ff.fa_aggregate(x, graph, gate, backend=backend)


def main():
    torch.manual_seed(0)
    edge_index = torch.randint(301, (2, 9000))
    edge_index[1, :700], edge_index[0, 700:1400] = 300, 300
    edge_index = edge_index.cuda()
    graphs = [
        ff.Graph(edge_index, 301).tune(8),
        ff.Graph(edge_index[:, :1500].int(), 333, num_targets=301),
        ff.Graph.undirected(edge_index, 301),
        ff.Graph(edge_index[:, 1400:], 310, num_targets=301),
        ff.Graph(edge_index[:, :0], 3, self_loops=False),
    ]
    for graph, width, dtype in itertools.product(graphs, (1, 40, 263), FEATURE_DTYPES):
        exercise(graph, width, dtype, "cuda")
    for graph, width in zip(graphs, (40, 263), strict=False):
        exercise(graph, width, torch.bfloat16, "triton")
    torch.cuda.synchronize()
    print("all kernels ran")


if __name__ == "__main__":
    main()
