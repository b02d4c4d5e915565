"""GCNConv, GATConv and APPNP on torch-sparse's SparseTensor. tests/check_versions.sh installs that."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor

from tests.drop_in_cases import each_layer, twins, weights_for
from tests.fa_conv_cases import (
    NODES,
    WIDTH,
    assert_all_match,
    both_paths,
    features,
    gradients,
    small_case,
    unfuse,
)
from tests.graphs import edge_lists, random_edges
from tests.tolerance import assert_matches

pytestmark = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")


def matrix_of(edge_index, values, sources, targets):
    return SparseTensor.from_edge_index(edge_index.flip(0), values, (targets, sources))


def with_gradients(outputs, layer, *inputs):
    leaves = [each for each in (*inputs, *layer.parameters()) if each is not None and each.requires_grad]
    return *outputs, *gradients(outputs, leaves)


@settings(max_examples=80)
@given(edge_lists(most_edges=30), st.sampled_from(["GCNConv", "APPNP"]), st.data())
def test_weighted_sums(graph, name, data):
    edge_index, nodes = graph
    normalize, loops, cached, valued, trained, fused = (data.draw(st.booleans()) for _ in range(6))
    options = {"normalize": normalize, "add_self_loops": normalize and loops, "cached": cached}
    if name == "GCNConv":
        options["improved"] = data.draw(st.booleans())
    # PyG's gradient is NaN at a degree of 0, and it cannot train what it has cached.
    values = (
        weights_for(edge_index, trained and (not normalize or (loops and not cached))) if valued else None
    )
    # Without normalisation, each step of APPNP multiplies the values, and with them the gradients' rounding.
    arguments = (2, 0.2) if name == "APPNP" else ()
    (ours, theirs), x = twins(name, *arguments, **options), features(nodes, WIDTH)
    for _ in range(2):
        assert_all_match(
            *(
                with_gradients([layer(x, matrix_of(edge_index, values, nodes, nodes))], layer, x, values)
                for layer in (ours if fused else unfuse(ours), theirs)
            )
        )


@settings(max_examples=80)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 60), st.data())
def test_attention(sources, targets, num_edges, data):
    is_pair, loops, has_attributes, fused, concat = (data.draw(st.booleans()) for _ in range(5))
    targets = targets if is_pair else sources
    edge_index = random_edges(sources, num_edges, targets=targets)[0]
    # PyG cannot add loops to a SparseTensor that has attributes.
    attributes = features(num_edges, 2) if has_attributes and not loops else None
    options = {"add_self_loops": loops, "concat": concat, "edge_dim": None if attributes is None else 2}
    ours, theirs = twins("GATConv", **options)
    x, of_targets = features(sources, WIDTH), features(targets, WIDTH) if is_pair else None
    runs = []
    for layer in (ours if fused else unfuse(ours), theirs):
        arguments = (x, of_targets) if is_pair else x, matrix_of(edge_index, attributes, sources, targets)
        out, attention = layer(*arguments, return_attention_weights=True)
        rows, columns, alpha = attention.coo()
        outputs = [layer(*arguments), out, alpha]
        runs.append((rows, columns, *with_gradients(outputs, layer, x, of_targets, attributes)))
    assert_all_match(*runs)


@both_paths
@pytest.mark.parametrize("loops", [False, True])
def test_scalar_values_are_edge_attributes(path, loops):
    (ours, theirs), (x, _, edge_index) = twins("GATConv", edge_dim=1, add_self_loops=loops), small_case()
    values = weights_for(edge_index)
    outs = path(ours)(x, matrix_of(edge_index, values, NODES, NODES)), theirs(x, edge_index, values)
    assert_all_match(
        *(with_gradients([out], layer, x, values) for out, layer in zip(outs, (ours, theirs), strict=True))
    )


def test_a_cached_matrix_is_pygs_and_survives_copying():
    (ours, theirs), (x, _, edge_index) = twins("GCNConv", cached=True), small_case()
    matrix = matrix_of(edge_index, weights_for(edge_index, False), NODES, NODES)
    expected, _ = ours(x, matrix), theirs(x, matrix)
    assert_matches(ours._cached_adj_t @ x, theirs._cached_adj_t @ x)
    assert torch.equal(pickle.loads(pickle.dumps(ours))(x, matrix), expected)


@each_layer
def test_compiled(name):
    torch.compiler.reset()
    (ours, theirs), (x, _, edge_index) = twins(name), small_case()
    matrix = matrix_of(edge_index, None, NODES, NODES)
    assert_matches(torch.compile(ours, backend="aot_eager")(x, matrix), theirs(x, matrix))
