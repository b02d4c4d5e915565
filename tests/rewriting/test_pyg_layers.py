"""Every layer of `torch_geometric.nn.conv` gives PyG's answer, and the docs say truly which are fused."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_geometric.nn import conv

from fastfagcn.nn.pyg.drop_in import DropIn
from fastfagcn.rewriting import sums
from tests.rewriting.harness import EDGES, NODES, accelerated, assert_same_outcome, example, kernels_in

WIDTH = 16
RELATIONS = [("paper", "cites", "paper"), ("author", "writes", "paper")]
# They need a package that the tests do not install, or have no `forward`.
NEED_MORE = re.compile("CuGraph|FusedGAT|GravNet|DynamicEdge|XConv|Spline|PANConv|MessagePassing")
LAYERS = [name for name in conv.classes if not NEED_MORE.search(name)]


def options_of(name):
    common = dict.fromkeys(["in_channels", "out_channels", "channels", "hidden_channels"], WIDTH) | {
        **dict.fromkeys(
            ["K", "num_layers", "num_relations", "kernel_size", "num_node_types", "num_edge_types"], 2
        ),
        **dict.fromkeys(["dim", "edge_dim", "edge_type_emb_dim", "edge_attr_emb_dim"], WIDTH),
        "alpha": 0.1,
        "first_aggr": True,
        "nn": nn.Linear(WIDTH * (1 + (name == "EdgeConv")), WIDTH ** (1 + (name == "NNConv"))),
        "aggregators": ["mean", "max"],
        "scalers": ["identity"],
        "deg": torch.tensor([1, 2, 3]),
        "metadata": (["paper", "author"], RELATIONS),
        "convs": {relation: conv.SAGEConv(WIDTH, WIDTH) for relation in RELATIONS},
        "conv": conv.SAGEConv(WIDTH, WIDTH),
        "mlp_h": nn.Linear(WIDTH, 3),
        "mlp_f": nn.Linear(WIDTH + 3, WIDTH),
        "mlp_g": nn.Linear(WIDTH, WIDTH),
    }
    return {key: common[key] for key in required(getattr(conv, name).__init__)}


def required(method):
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]


def arguments_of(name):
    x, edge_index = example(edges=2 * EDGES, width=WIDTH)
    if name == "MeshCNNConv":  # Each node hears exactly four others.
        x, edge_index = example(200, 800, WIDTH)
        edge_index[1] = torch.arange(800) // 4
    if name in ("HeteroConv", "HGTConv", "HANConv"):
        return {"paper": x, "author": x.detach()[:40]}, dict(
            zip(RELATIONS, [edge_index, edge_index % 40], strict=True)
        )
    given = {
        "x": {"WLConv": torch.randint(3, (NODES,)), "DNAConv": torch.stack([x, x * x], 1)}.get(name, x),
        "x_0": x.detach().cos(),
        "pos": x.detach()[:, :3],
        "normal": x.detach()[:, 3:6],
        "node_type": torch.randint(2, (NODES,)),
        "edge_type": torch.randint(2, edge_index.shape[1:]),
        "edge_attr": torch.randn(edge_index.shape[1], WIDTH, dtype=x.dtype),
    }
    names = required(getattr(conv, name).forward)
    names += ["edge_type"] * (name in ("RGCNConv", "FastRGCNConv", "RGATConv"))
    names += ["edge_attr"] * (name in ("GINEConv", "GMMConv", "NNConv", "PDNConv", "HEATConv"))
    arguments = [given.get(key, edge_index) for key in names]
    return [value.detach().requires_grad_(value.requires_grad) for value in arguments]


def listed_in_docs():
    text = (Path(__file__).parents[2] / "docs" / "accelerate.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (Wholly|Partly|Not) fused \| (.*) \|$", text, re.MULTILINE)
    return {name: kind for kind, names in rows for name in re.findall(r"`(\w+)`", names)}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_pygs_answer(name, monkeypatch):
    monkeypatch.setattr(sums, "FEWEST_WIDE_GATES", 0)
    layer, arguments = getattr(conv, name)(**options_of(name)).double().eval(), arguments_of(name)
    fast, found = accelerated(layer)
    assert_same_outcome(fast, layer, *arguments)
    is_fused = bool(kernels_in(found)) or any(isinstance(part, DropIn) for part in fast.modules())
    left = [
        finding
        for finding in found
        if finding.line and not finding.converted and "row for each" in finding.reason
    ]
    kind = "Not" if not is_fused else "Partly" if left else "Wholly"
    assert listed_in_docs().get(name, kind) == kind  # A newer PyG may have more layers.
