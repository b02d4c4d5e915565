"""FAConv on torch.sparse matrices and on torch-sparse's SparseTensor."""

import pickle
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor
from torch_geometric.utils import coalesce, remove_self_loops

import fastfagcn as ff
from tests.fa_conv_cases import (
    NODES,
    WIDTH,
    assert_all_match,
    assert_like_pyg,
    both_paths,
    features,
    gradients,
    results,
    small_case,
    twins,
    unfuse,
)
from tests.graphs import edge_lists
from tests.tolerance import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CS. tensor support|invariant checks)")
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
needs_torch_sparse = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")


def matrix_of(edge_index, values, layout=torch.sparse_coo, nodes=NODES):
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, (nodes, nodes)).coalesce()
    return matrix if layout is torch.sparse_coo else matrix.to_sparse(layout=layout)


def positive(count, device="cpu"):
    return torch.rand(count, dtype=torch.float64, device=device) + 0.5


@settings(max_examples=50)
@given(edge_lists(), st.sampled_from(LAYOUTS[:2]), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_agrees_with_pyg(graph, layout, loops, normalize, cached, fused):
    edge_index, nodes = graph
    ours, theirs = twins(add_self_loops=loops, normalize=normalize, cached=cached)
    matrix = matrix_of(edge_index, positive(edge_index.shape[1]), layout, nodes)
    x, x_0 = features(nodes, WIDTH), features(nodes, WIDTH)
    for _ in range(2):
        assert_like_pyg((ours if fused else unfuse(ours), theirs), x, x_0, matrix, attention=True)


@both_paths
def test_csc_and_its_transpose(device, path):
    (ours, theirs), (x, x_0, edge_index) = twins(device=device), small_case(device=device)
    matrix = matrix_of(edge_index, positive(30, device), torch.sparse_csc)
    returned, *actual = results(path(ours), x, x_0, matrix, attention=True)
    expected = results(theirs, x, x_0, matrix.to_sparse_csr(), attention=True)
    assert returned.layout == torch.sparse_csc
    assert_all_match((returned.to_sparse_csr(), *actual), expected)
    assert_like_pyg((ours, theirs), x, x_0, matrix.t(), attention=True)


def test_a_diagonal_is_increased_by_one_where_a_listed_loop_is_replaced():
    conv, (x, x_0, edge_index) = twins()[0], small_case()
    edge_index = coalesce(edge_index)
    for edges, same in ((remove_self_loops(edge_index)[0], True), (edge_index, False)):
        matrix = matrix_of(edges, torch.ones(edges.shape[1]))
        assert torch.allclose(conv(x, x_0, matrix), conv(x, x_0, edges)) == same


@both_paths
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("layout", [*LAYOUTS, "uncoalesced"])
def test_values_get_gradients(device, path, normalize, layout):
    conv, (x, x_0, edge_index) = (
        path(twins(device=device, normalize=normalize, cached=True)[0]),
        small_case(device=device),
    )
    values = positive(30, device).requires_grad_()
    for _ in range(2):  # trained values are never kept, whatever `cached` says
        if layout == "uncoalesced":
            matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, (NODES, NODES))
        else:
            matrix = matrix_of(edge_index, values, layout)
        out = conv(x, x_0, matrix)
        dense = x.new_zeros(NODES, NODES).index_put((edge_index[1], edge_index[0]), values, accumulate=True)
        if normalize:
            dense = dense + torch.eye(NODES, device=device)
            dense = dense / dense.sum(1).outer(dense.sum(1)).sqrt()
        expected = (dense * (conv.att_r(x) + conv.att_l(x).t()).tanh()) @ x + 0.1 * x_0
        assert_all_match(*((y, *gradients([y], (x, values))) for y in (out, expected)))
        values.data.mul_(positive(30, device))


@both_paths
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_edge_weight_overrides_the_values(path, layout):
    (ours, theirs), (x, x_0, edge_index) = twins(normalize=False), small_case()
    matrix = matrix_of(edge_index, positive(30), layout)
    assert_like_pyg((path(ours), theirs), x, x_0, matrix, features(matrix._nnz()), attention=True)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
def test_uncoalesced_integer_and_bool_values(normalize, dtype):
    (ours, theirs), (x, x_0, edge_index) = twins(normalize=normalize), small_case()
    edge_index = coalesce(edge_index).flip(1) if dtype is torch.bool else edge_index
    values = torch.randint(1, 4, edge_index.shape[1:]).to(dtype)
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, (NODES, NODES))
    assert_matches(ours(x, x_0, matrix), theirs(x, x_0, matrix_of(edge_index, values.double())))
    assert not matrix.is_coalesced()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_matrix_is_prepared_once_and_edits_are_seen(layout):
    (ours, theirs), (x, x_0, edge_index) = twins(), small_case()
    matrix = matrix_of(edge_index, positive(30), layout)
    ff.graph_cache.clear()
    assert torch.equal(ours(x, x_0, matrix), ours(x, x_0, matrix))
    assert ff.graph_cache.info()[:2] == (1, 1)
    matrix.values().numpy()[3] = 7
    assert_matches(ours(x, x_0, matrix), theirs(x, x_0, matrix.to_sparse_csr()))


@both_paths
def test_cached_matrix_is_owned_and_recognised_in_another_form(path):
    conv, (x, x_0, edge_index) = path(twins(cached=True)[0]), small_case()
    edge_index = coalesce(remove_self_loops(edge_index)[0])
    matrix = matrix_of(edge_index, torch.ones(edge_index.shape[1]))
    expected = conv(x, x_0, matrix)
    conv._message_forward_hooks.clear()
    matrix.values().zero_()
    with pytest.warns(UserWarning, match="another graph"):
        assert_matches(conv(x, x_0, matrix), expected)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_matches(pickle.loads(pickle.dumps(conv))(x, x_0, edge_index), expected)


@both_paths
@pytest.mark.parametrize(
    ("matrix", "options", "error", "message"),
    [
        (
            -3 * torch.eye(NODES).to_sparse(),
            {},
            ValueError,
            "row sums of the matrix edge_index must not be negative, but node 0",
        ),
        (
            torch.ones(NODES, 5).to_sparse(),
            {},
            ValueError,
            r"edge_index is a sparse matrix of shape \(9, 5\)",
        ),
        (torch.eye(5).to_sparse(), {}, ValueError, "x has 9 nodes"),
        (torch.eye(NODES).to_sparse(), {"flow": "target_to_source"}, ValueError, "flow='target_to_source'"),
        (torch.eye(NODES).to_sparse(1), {}, TypeError, "COO, CSR or CSC matrix of numbers"),
        (torch.eye(NODES).to_sparse_bsr((3, 3)), {}, TypeError, "COO, CSR or CSC"),
        (
            torch.sparse_coo_tensor([[0], [99]], [1.0], (NODES, NODES), check_invariants=False),
            {},
            IndexError,
            "99",
        ),
    ],
    ids=range(7),
)
def test_bad_matrices(path, matrix, options, error, message):
    with pytest.raises(error, match=message):
        path(twins(**options)[0])(*small_case()[:2], matrix)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_compiled_model_takes_a_matrix(layout):
    torch.compiler.reset()
    (ours, theirs), (x, x_0, edge_index) = twins(), small_case()
    ours.compile(backend="aot_eager")
    for _ in range(2):
        assert_like_pyg((ours, theirs), x, x_0, matrix_of(edge_index, positive(30), layout))


@needs_torch_sparse
@settings(max_examples=60)
@given(edge_lists(), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_sparse_tensor_agrees_with_pyg(graph, loops, normalize, cached, fused):
    edge_index, nodes = graph
    ours, theirs = twins(add_self_loops=loops, normalize=normalize, cached=cached)
    x, x_0, values = features(nodes, WIDTH), features(nodes, WIDTH), features(edge_index.shape[1])
    runs = []
    for conv in (theirs, ours if fused else unfuse(ours), ours):
        matrix = SparseTensor.from_edge_index(
            edge_index.flip(0), None if normalize else values, (nodes, nodes)
        )
        out, attention = conv(x, x_0, matrix, return_attention_weights=True)
        rows, columns, alpha = attention.coo()
        runs.append((out, rows, columns, alpha, *gradients([out, alpha], (x, values, *conv.parameters()))))
    assert_all_match(runs[1], runs[0])
    assert_all_match(runs[2], runs[0])
    assert (ours._cached_adj_t is not None) == (cached and normalize) and ours._cached_edge_index is None
    ours.reset_parameters()
    assert ours._cached_adj_t is None


@needs_torch_sparse
def test_sparse_tensor_errors_and_compilation():
    torch.compiler.reset()
    x, x_0, edge_index = small_case()
    matrix = SparseTensor.from_edge_index(edge_index, sparse_sizes=(NODES, NODES))
    with pytest.raises(ValueError, match="set_value"):
        twins()[0](x, x_0, matrix.fill_value(1.0))
    with pytest.raises(ValueError, match="edge_weight is needed with normalize=False"):
        twins(normalize=False)[0](x, x_0, matrix)
    ours, theirs = twins()
    assert_matches(torch.compile(ours, backend="aot_eager")(x, x_0, matrix), theirs(x, x_0, matrix))


@both_paths
def test_cached_matrix_follows_the_dtype_of_later_calls(path):
    conv, (x, x_0, edge_index) = path(twins(cached=True)[0]), small_case()
    matrix = matrix_of(edge_index, positive(30))
    expected = conv(x, x_0, matrix)
    out = conv.float()(x.float(), x_0.float(), matrix.float())
    assert out.dtype == torch.float32
    assert_matches(out, expected)


def test_trained_values_replace_a_matrix_cached_without_gradients():
    (cached, _), (x, x_0, edge_index) = twins(cached=True), small_case()
    uncached, values = ff.FAConv(WIDTH).double(), positive(30).requires_grad_()
    uncached.load_state_dict(cached.state_dict())
    for _ in range(2):
        with torch.no_grad():
            assert_matches(*(conv(x, x_0, matrix_of(edge_index, values)) for conv in (cached, uncached)))
        outs = [conv(x, x_0, matrix_of(edge_index, values)) for conv in (cached, uncached)]
        assert_matches(*(torch.autograd.grad(out.sum(), values)[0] for out in outs))
        values.data.mul_(positive(30))
