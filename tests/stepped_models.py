"""Models with the three steps, and a graph in each one's conventions, for sampling and dividing it."""

import torch
from torch import nn

import fastfagcn as ff
from fastfagcn.nn.appnp import APPNP
from fastfagcn.nn.gat import GAT
from fastfagcn.nn.gcn import GCN
from fastfagcn.nn.mlp import MLP
from tests.tolerance import assert_matches

FEATURES, CLASSES, LAYERS = 6, 3, 3


class OwnModel(nn.Module):
    """A user's model. It shares no code with ours, changes its width, and is not linear in the edges."""

    num_layers, self_loops, normalize = LAYERS, False, "mean"

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(FEATURES, 4), nn.Linear(4 * (LAYERS + 1), CLASSES)
        self.register_buffer("gain", torch.rand(()) + 1)

    def embed(self, x):
        return self.first(x)

    def propagate(self, layer, h, h0, graph):
        (sources, targets), weights = graph.edge_index, graph.weights(h.dtype)
        total = h.new_zeros(graph.num_targets, h.shape[1]).index_add(
            0, targets, h[sources] * weights[:, None]
        )
        return torch.cat([(self.gain * total + h[: graph.num_targets]).tanh(), h0], 1)

    def classify(self, h):
        return self.last(h)

    def forward(self, x, graph):
        h = h0 = self.embed(x)
        for layer in range(self.num_layers):
            h = self.propagate(layer, h, h0, graph)
        return self.classify(h)


MODELS = {"fagcn": ff.FAGCN, "gcn": GCN, "gat": GAT, "appnp": APPNP, "mlp": MLP, "own": OwnModel}
FORMS = ["undirected", "directed", "weighted"]


def make_model(name):
    arguments = {} if name == "own" else {"num_layers": LAYERS, "dropout": 0.0}
    return MODELS[name](*(() if name == "own" else (FEATURES, 16, CLASSES)), **arguments).double()


def conventions_of(model):
    return {"self_loops": model.self_loops, "normalize": model.normalize}


def weights_for(edge_index, form):
    """Some are 0, which can leave a node with degree 0."""
    generator = torch.Generator().manual_seed(1)
    weights = torch.rand(edge_index.shape[1], dtype=torch.float64, generator=generator).sub(0.1).relu()
    return weights if form == "weighted" else None


def whole_graph(model, edge_index, nodes, form):
    if form == "undirected":
        edge_index = ff.Graph.undirected(edge_index, nodes).edge_index
    return ff.Graph(edge_index, nodes, weights_for(edge_index, form), **conventions_of(model))


def sampler_for(model, edge_index, nodes, form):
    weights, directed = weights_for(edge_index, form), form != "undirected"
    return ff.NeighborSampler(edge_index, nodes, weights, directed=directed, **conventions_of(model))


def assert_same_gradients(model, actual, expected, name=""):
    """Each of the two is a pair of some outputs and their gradient."""
    weights = list(model.parameters())
    found, known = (torch.autograd.grad(out, weights, grad) for out, grad in (actual, expected))
    # Under a softmax, the gradient of a target's score may cancel to 0.
    floor = max(gradient.norm().item() for gradient in known) / 10
    for (parameter, _), *pair in zip(model.named_parameters(), found, known, strict=True):
        assert_matches(*pair, name=f"{name} {parameter}", floor=floor)
