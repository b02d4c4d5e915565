"""The rules keep tensors on their device. torch.fx makes the trace, as dynamo cannot on a pretended GPU."""

import copy

import pytest
import torch
from torch.fx import GraphModule, Interpreter, Tracer
from torch.nn import functional as F

from fastfagcn.rewriting.backend import Rewritten
from fastfagcn.rewriting.findings import Findings
from tests.rewriting.harness import Written, assert_same_outcome, example, is_wholly_fused


def total(messages, i, x):
    return x.new_zeros(x.shape).index_add(0, i, messages)


def attention(m, x, j, i):
    scores = F.leaky_relu(m.score(x)[i] + m.score(x)[j], 0.2)
    peaks = x.new_zeros(x.size(0), 1).scatter_reduce(0, i[:, None], scores, "amax", include_self=False)
    powers = (scores - peaks[i]).exp()
    return total(powers / x.new_zeros(x.size(0), 1).index_add(0, i, powers)[i] * x[j], i, x)


BODIES = {
    "scales": lambda m, x, j, i: total(x[j] * x.detach()[:, :1][j] / 3, i, x),
    "differences": lambda m, x, j, i: total((x[j] - x[i]) / (2 + j.cos()[:, None]), i, x),
    "FAGCN": lambda m, x, j, i: total(m.pair_score(torch.cat([x[i], x[j]], 1)).tanh() * x[j], i, x),
    "attention": attention,
    "cosine": lambda m, x, j, i: F.cosine_similarity(x[i], x[j]),
}


class IntoEveryModule(Tracer):
    def is_leaf_module(self, *_):
        return False


class Examples(Interpreter):
    def run_node(self, node):
        node.meta["example_value"] = super().run_node(node)
        return node.meta["example_value"]


@pytest.mark.parametrize("name", BODIES)
def test_a_rewritten_graph(name, device):
    model, found = Written(BODIES[name]).to(device).float(), []
    arguments = example(dtype=torch.float32, device=device)
    traced = GraphModule(model, IntoEveryModule().trace(model))
    Examples(traced).run(*arguments)
    fast = copy.copy(model)
    fast.forward = Rewritten(traced, Findings(found.append)).run
    assert_same_outcome(fast, model, *arguments)
    assert is_wholly_fused(found)
