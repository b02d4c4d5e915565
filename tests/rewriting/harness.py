"""Runs a model as written and accelerated, and compares values and gradients."""

import copy
import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fastfagcn as ff

NODES, EDGES, WIDTH = 60, 700, 12


def example(nodes=NODES, edges=EDGES, width=WIDTH, dtype=torch.float64, device="cpu"):
    """Node 0 sends nothing, and the last two receive nothing."""
    edge_index = torch.stack([torch.randint(1, nodes, (edges,)), torch.randint(nodes - 2, (edges,))])
    return torch.randn(nodes, width, dtype=dtype, device=device, requires_grad=True), edge_index.to(device)


def total(messages, i, count=NODES):
    return messages.new_zeros(count, *messages.shape[1:]).index_add_(0, i, messages)


class Written(nn.Module):
    """A model whose `forward` is `body(self, x, sources, targets)`."""

    def __init__(self, body, width=WIDTH):
        super().__init__()
        self.body, self.kept = body, None
        self.square, self.score = nn.Linear(width, width), nn.Linear(width, 1)
        self.pair_score, self.pair_map = nn.Linear(2 * width, 1), nn.Linear(2 * width, width)
        self.vector, self.norm = nn.Parameter(torch.randn(width)), nn.BatchNorm1d(width)
        self.double()

    def forward(self, x, edge_index):
        return self.body(self, x, edge_index[0], edge_index[1])


def accelerated(model):
    """An accelerated copy, and the list that receives its report."""
    found = []
    return ff.accelerate(copy.deepcopy(model), report=found.append), found


def outcome(model, *arguments, **options):
    torch.manual_seed(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastfagcn.accelerate fused nothing")
        outs = [out for out in tree_leaves(model(*arguments, **options)) if isinstance(out, torch.Tensor)]
    given = [*tree_leaves(arguments), *model.parameters()]
    trained = [tensor for tensor in given if isinstance(tensor, torch.Tensor) and tensor.requires_grad]
    losses = [out.sin().sum() for out in outs if out.requires_grad]
    gradients = torch.autograd.grad(losses, trained, materialize_grads=True) if losses else ()
    return outs, gradients, list(model.buffers())


def assert_same_outcome(fast, model, *arguments, **options):
    got, wanted = outcome(fast, *arguments, **options), outcome(model, *arguments, **options)
    limits = (
        {"rtol": 1e-9, "atol": 1e-9} if wanted[0][0].dtype is torch.float64 else {"rtol": 2e-4, "atol": 2e-4}
    )
    torch.testing.assert_close(got, wanted, equal_nan=True, **limits)


def compare(model, *arguments, **options):
    """Require the same outcome, and no failure behind it. Return the report's findings about code."""
    fast, found = accelerated(model)
    assert_same_outcome(fast, model, *arguments, **options)
    failures = [str(finding) for finding in found if "failed" in finding.reason or "refuse" in finding.reason]
    assert not failures, failures
    return [finding for finding in found if finding.line]


def kernels_in(found):
    names = ("fa_aggregate", "gated_aggregate", "spmm", "edge_dot")
    return {name for name in names for finding in found if finding.converted and name in finding.reason}


def is_wholly_fused(found):
    return bool(kernels_in(found)) and all(finding.converted for finding in found)
