"""The tests marked `gpu` that the pretended GPU does not run: for each reason, patterns of their ids."""

from fnmatch import fnmatchcase

LEFT_OUT = {
    "Triton's kernels need a real GPU, and other tests run them in its interpreter": ["*triton*"],
    "the compiler and its checks of ops look at the real device": [
        "*compil*",
        "*::test_reduce_overhead_*",
        "*::test_opcheck*",
        "tests/rewriting/test_spellings.py::*",
        "*::test_registered_op*",
        "tests/nn/test_sata.py::test_draws_follow_the_seed_*",
    ],
    "it has no allocator whose bytes could be counted": ["tests/ops/test_memory.py::*", "*::test_memory_*"],
    "other processes have no pretended GPU": [
        "tests/distributed/*",
        "tests/training/test_minibatch_ranks.py::*",
        "tests/training/test_partitioned.py::*",
    ],
    "autograd makes the zeros for a missing gradient in C++, where their device cannot be seen": [
        "tests/ops/test_fa_aggregate.py::test_gradcheck*",
        "tests/ops/test_gated_aggregate.py::test_gradcheck*",
        "*::test_spmm_with_dropout_is_differentiable_twice*",
        "*::test_zero_gradients_that_have_no_memory*",
    ],
    "a batch of gradients has no storage that could be marked": [
        "tests/ops/test_sparse_manners.py::test_functional_transforms*",
        "tests/ops/test_sparse_products.py::test_edge_dot_with_heads_is_differentiable_twice*",
        "tests/ops/test_unlinked_product.py::test_values_and_derivatives*",
    ],
}


def reason_to_leave_out(test_id):
    for reason, patterns in LEFT_OUT.items():
        if any(fnmatchcase(test_id, pattern) for pattern in patterns):
            return reason
    return None
