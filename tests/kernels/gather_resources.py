"""Compiles the sparse Triton kernels for NVIDIA and AMD cards, with no GPU, and prints what each needs."""

import json
import re
from unittest.mock import patch

import torch

import fastfagcn as ff
from fastfagcn.kernels import backends, triton_launch
from tests.graphs import with_hubs
from tests.kernels.triton_compiling import CompileOnly, pretend_card, spilled_bytes

CASES = [
    (90, torch.float32, 32),
    (90, torch.bfloat16, 263),
    (80, torch.float16, 128),
    (80, torch.float64, 1),
    ("gfx942", torch.bfloat16, 33),
    (70, torch.float32, 8),
]
WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.b32|v2\.b64)|(global|buffer)_load_dwordx4")


def attend(graph, x, gate, dropout):
    values, scores = x.unsqueeze(1).expand(-1, 3, -1), x[:, :1].expand(-1, 3)
    edge_score = scores[:1].expand(graph.num_edges, -1)
    ff.gated_aggregate(
        values, graph, scores, scores, gate=gate, edge_score=edge_score, dropout=dropout
    ).sum().backward()


def report(capability, dtype, width):
    pretend_card(capability)
    names = (
        "prepare_nodes",
        "gather_rows",
        "sum_gate_gradient",
        "dot_edges",
        "find_peaks",
        "differentiate_targets",
    )
    kernels = {name: CompileOnly(getattr(triton_launch, name)) for name in names}
    graph = ff.Graph(*with_hubs())
    x, gate, eps, weights = (
        torch.ones(size, dtype=dtype, requires_grad=True)
        for size in ((graph.num_nodes, width), (2, width), (1,), (graph.num_edges,))
    )
    with patch.multiple(triton_launch, **kernels), patch.dict(backends.KERNELS, cpu=triton_launch):
        if capability == 90:
            ff.fa_aggregate(x, graph, gate, x0=x, eps=0.1).sum().backward()
            ff.spmm(x.detach(), graph)
            if dtype is torch.float32:
                ff.fa_aggregate(x.expand(2, -1, -1), graph, gate).sum().backward()
                attend(graph, x, "softmax", dropout=0.5)
        elif capability == 70:
            ff.fa_aggregate(x, graph, gate).sum().backward()
        else:
            ff.fa_aggregate(x, graph.with_weights(weights), gate, eps, x, eps, 0.5).sum().backward()
            attend(graph, x, {1: "relu", 128: "sigmoid"}.get(width, "softmax"), dropout=0.0)
    for name, recorded in kernels.items():
        for kernel in recorded.compiled:
            loop = re.search(r"scf\.for.*?scf\.yield", kernel.asm["ttgir"], re.DOTALL)
            needs = {
                "kernel": name,
                "card": str(capability),
                "case": f"{dtype} width {width}",
                "fuses_multiply_add": kernel.metadata.enable_fp_fusion,
                "spilled_bytes": spilled_bytes(kernel),
                "loads_16_bytes": bool(WIDE_LOAD.search(kernel.asm.get("ptx") or kernel.asm["amdgcn"])),
                "crosses_lanes_in_loop": bool(loop and "convert_layout" in loop[0]),
            }
            print(json.dumps(needs))


if __name__ == "__main__":
    for case in CASES:
        report(*case)
