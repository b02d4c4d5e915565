"""Models in the styles of public research code keep their values and gradients, and reach the kernels."""

import pytest
import torch

from tests.rewriting.harness import accelerated, kernels_in
from tests.rewriting.other_styles import STYLES

KERNELS = {
    "recommender": {"spmm"},
    "knowledge graph": {"spmm", "edge_dot"},
    "heterophily": {"spmm", "edge_dot"},
    "graph transformer": {"gated_aggregate", "edge_dot"},
    "molecules": {"spmm"},
    "temporal": {"spmm"},
    "DGL port": {"gated_aggregate"},
    "TensorFlow port": {"spmm"},
    "early attention": {"spmm"},
    "hypergraph": {"spmm"},
}


@pytest.mark.filterwarnings("error:fastfagcn.accelerate")
@pytest.mark.parametrize("name", STYLES)
def test_a_style(name):
    model, run = STYLES[name]()
    fast, found = accelerated(model)
    for _ in range(2):  # A first call may only fill a cache.
        got, wanted = (
            (out, torch.autograd.grad(out.sin().sum(), list(one.parameters()), materialize_grads=True))
            for one in (fast, model)
            for out in [run(one)]
        )
        torch.testing.assert_close(got, wanted, rtol=1e-9, atol=1e-9)
    assert kernels_in(found) == KERNELS[name]
    assert not [str(finding) for finding in found if "row for each" in finding.reason]
