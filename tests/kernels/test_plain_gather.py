"""The CPU's loops for a gather with no gate. The weights, the hubs and the threads decide which runs."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype
from fastfagcn.kernels import backends
from fastfagcn.kernels.cache_use import CpuCaches
from fastfagcn.ops.plans import PLANS
from tests.backends import Target
from tests.graphs import random_edges, visit_in_order
from tests.kernels.test_listed_weights import Listing
from tests.tolerance import assert_matches

WEIGHTINGS = ("none", "by id", "listed", "scales", "scales and weights")


def make_graph(nodes, edges, hub, weighting, dtype):
    """Two neighbouring nodes and the last one have `hub` more edges each."""
    edge_index = random_edges(nodes, edges + 3 * hub)[0]
    edge_index[1, edges:] = torch.tensor([nodes // 2, nodes // 2 + 1, nodes - 1]).repeat(hub)
    weights = torch.rand(edge_index.shape[1], dtype=accumulator_dtype(dtype))
    graph = ff.Graph(
        edge_index,
        nodes,
        weights if weighting == "scales and weights" else None,
        False,
        "scales" in weighting,
    )
    return graph.with_weights(weights.requires_grad_()) if weighting in ("by id", "listed") else graph


def check(instruction_set, nodes, edges, hub, weighting, width, dtype=torch.float32, eps=0.0):
    """The result is right, and the same bit for bit with more threads and in another order of rows."""
    graph, x = make_graph(nodes, edges, hub, weighting, dtype), torch.randn(nodes, width).to(dtype)
    expected = ff.frequency_filter(x.double(), graph, eps, backend="reference")
    threads = torch.get_num_threads()
    with Target("cpu", "cpu", instruction_set).active():
        kernels = backends.KERNELS["cpu"]
        with patch.dict(backends.KERNELS, cpu=Listing(kernels) if weighting == "listed" else kernels):
            try:
                found = []
                for count, is_ordered in ((1, False), (3, False), (3, True)):
                    torch.set_num_threads(count)
                    if is_ordered:
                        visit_in_order(graph, torch.randperm(nodes))
                    found.append(ff.frequency_filter(x, graph, eps))
            finally:
                torch.set_num_threads(threads)
    assert_matches(found[0], expected, floor=1)
    assert torch.equal(found[1], found[0]) and torch.equal(found[2], found[0])


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize(
    ("nodes", "edges", "hub", "width", "eps"),
    [
        (9000, 40_000, 300, 16, 0.0),
        (9000, 20_000, 5000, 80, 0.3),
        (300, 12_000, 600, 29, 0.3),
        (200, 900, 300, 600, 0.0),
        (900, 4000, 600, 1, 0.0),
        (900, 9000, 600, 2, 0.3),
    ],
    ids=["short rows, small hubs", "large hubs", "long rows", "wide rows", "one channel", "two channels"],
)
@pytest.mark.parametrize("instruction_set", backends.INSTRUCTION_SETS)
def test_each_loop(instruction_set, nodes, edges, hub, weighting, width, eps):
    check(instruction_set, nodes, edges, hub, weighting, width, eps=eps)


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize(("width", "eps"), [(256, 0.3), (320, 0.0)])
@pytest.mark.parametrize("instruction_set", backends.INSTRUCTION_SETS)
def test_slabs_of_channels(instruction_set, weighting, width, eps, monkeypatch):
    """With so small a cache the rows are gathered from slabs, unless they have a visiting order."""
    monkeypatch.setattr("fastfagcn.kernels.plan.CPU_CACHES", CpuCaches(core=1 << 15))
    with patch.dict(PLANS, clear=True):
        check(instruction_set, 150, 11_000, 300, weighting, width, eps=eps)


@pytest.mark.parametrize("instruction_set", backends.INSTRUCTION_SETS)
def test_any_graph_width_and_dtype(instruction_set):
    @settings(max_examples=60)
    @given(
        st.integers(3, 200),
        st.integers(0, 1500),
        st.sampled_from([0, 300]),
        st.sampled_from(WEIGHTINGS),
        st.integers(1, 300) | st.sampled_from([1, 2, 16, 32, 64, 256, 512]),
        st.sampled_from(FEATURE_DTYPES),
        st.sampled_from([0.0, 0.3]),
    )
    def agrees(nodes, edges, hub, weighting, width, dtype, eps):
        check(instruction_set, nodes, edges, hub, weighting, width, dtype, eps)

    agrees()
