"""A `Graph` from a `torch.sparse` matrix multiplies as that matrix does."""

import pytest
import torch

import fastfagcn as ff
from tests.tolerance import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (... tensor support|invariant checks)")
LAYOUTS = {
    "coo": {},
    "csr": {"layout": torch.sparse_csr},
    "csc": {"layout": torch.sparse_csc},
    "bsr": {"layout": torch.sparse_bsr, "blocksize": (2, 3)},
    "bsc": {"layout": torch.sparse_bsc, "blocksize": (2, 3)},
}


def mostly_zeros(*shape, device="cpu"):
    return (torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < 0.3)).to(device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(6, 6), (4, 9), (12, 3), (0, 3), (2, 0)])
def test_spmm_is_the_product(layout, shape, device):
    dense, x = mostly_zeros(*shape), torch.randn(shape[1], 5, dtype=torch.float64)
    graph = ff.Graph.from_sparse(dense.to_sparse(**LAYOUTS[layout]).to(device))
    assert graph.is_bipartite == (shape[0] != shape[1])
    assert_matches(ff.spmm(x.to(device), graph).cpu(), dense @ x)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_get_their_gradient(layout):
    dense, x = mostly_zeros(4, 6), torch.randn(6, 5, dtype=torch.float64)
    matrix = dense.to_sparse(**LAYOUTS[layout]).requires_grad_()
    (found,) = torch.autograd.grad(ff.spmm(x, ff.Graph.from_sparse(matrix)).sin().sum(), matrix)
    assert_matches(found.to_dense() * (dense != 0), (dense @ x).cos() @ x.t() * (dense != 0))


@pytest.mark.parametrize("trained", [False, True])
def test_repeated_entries_add_up_and_a_square_matrix_takes_conventions(trained):
    values = torch.tensor([1.0, 2.0, 4.0, 8.0], dtype=torch.float64, requires_grad=trained)
    matrix = torch.sparse_coo_tensor([[1, 0, 0, 1], [0, 0, 0, 0]], values, (2, 2))
    weights = ff.Graph.from_sparse(matrix, self_loops=True, normalize="mean").edge_weight
    assert weights.tolist() == pytest.approx([0.9, 1, 0.1])
    if trained:
        assert torch.autograd.grad(weights[0], values)[0].tolist() == pytest.approx([0.01, 0, 0, 0.01])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_the_graph_owns_its_values_whatever_their_dtype(dtype):
    matrix = torch.eye(3).to(dtype).to_sparse()
    graph = ff.Graph.from_sparse(matrix)
    matrix.values().zero_()
    assert ff.spmm(torch.ones(3, 1), graph).tolist() == [[1.0]] * 3


def unchecked_csr(offsets, columns):
    return torch.sparse_csr_tensor(offsets, columns, torch.ones(len(columns)), (2, 2), check_invariants=False)


@pytest.mark.parametrize(
    ("matrix", "options", "error", "message"),
    [
        (lambda: torch.eye(2), {}, TypeError, "to_sparse"),
        (lambda: torch.ones(2, 2, 2).to_sparse(), {}, ValueError, "two dimensions"),
        (lambda: torch.eye(2).to_sparse(1), {}, ValueError, "both sparse"),
        (lambda: torch.eye(2).cfloat().to_sparse(), {}, TypeError, "real"),
        (lambda: torch.ones(2, 3).to_sparse(), {"self_loops": True}, ValueError, "square"),
        (lambda: unchecked_csr([0, 1, 2], [0, 7]), {}, IndexError, r"outside its shape \(2, 2\)"),
        (lambda: unchecked_csr([0, 9, 2], [0, 1]), {}, ValueError, "offsets"),
        (lambda: unchecked_csr([0, 1, 2**40], [0, 1]), {}, ValueError, "offsets"),
    ],
)
def test_bad_matrices(matrix, options, error, message):
    with pytest.raises(error, match=message):
        ff.Graph.from_sparse(matrix(), **options)
