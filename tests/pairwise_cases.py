"""Inputs and comparisons that the tests of the all-pairs products and of SATA share."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastfagcn.ops.pairwise_matmul import pairwise_matmul
from fastfagcn.reference import pairwise_matmul as reference
from tests.tolerance import assert_matches


def clear_of_the_kink(rows, columns, key_width, value_width, dtype=torch.float32, device="cpu"):
    """q, k, v and a shift that keeps every score half a step away from 0. `columns=None` makes k be q.

    Points lie on a lattice. Its step fills the mantissa of a float32, but not of 16-bit floats, which would
    round the points off the lattice.
    """
    step = 0.25 if dtype.itemsize == 2 else 0.4321 * key_width**-0.25

    def points(count):
        lattice = torch.randint(-3, 4, (count, key_width), device=device)
        lattice[3::7] = 0
        return (step * lattice.double()).to(dtype).requires_grad_()

    q = points(rows)
    k = q if columns is None else points(columns)
    v = torch.randn(len(k), value_width, dtype=dtype, device=device, requires_grad=True)
    return q, k, v, -1.5 * step**2


def assert_agrees(function, dense, inputs, dtype=None, floor=0.0):
    """Compare the value and each gradient with those of `dense` on float64 copies of the named `inputs`."""
    copies = {name: x.detach().double().requires_grad_(x.requires_grad) for name, x in inputs.items()}
    out, expected = function(**inputs), dense(**copies)
    assert_matches(out, expected, dtype, floor=floor)
    names = [name for name, x in inputs.items() if x.requires_grad]
    grad = torch.randn_like(out)
    found = torch.autograd.grad(out, [inputs[name] for name in names], grad)
    wanted = torch.autograd.grad(expected, [copies[name] for name in names], grad.double())
    for name, actual, exact in zip(names, found, wanted, strict=True):
        assert actual.dtype == inputs[name].dtype
        assert_matches(actual, exact, dtype, f"gradient of {name}", floor)


def assert_pairwise_agrees(q, k, v, shift, link="relu", backend=None, **tolerance):
    def with_options(function, **options):
        return lambda q, v, k=None: function(q, q if k is None else k, v, link, shift, **options)

    inputs = {"q": q, "v": v} if k is q else {"q": q, "k": k, "v": v}
    ours, dense = with_options(pairwise_matmul, backend=backend), with_options(reference.pairwise_matmul)
    assert_agrees(ours, dense, inputs, **tolerance)


class LargestTensor(TorchDispatchMode):
    """Records the most elements in any result of an op."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
        self.elements = max(self.elements, *sizes, 0)
        return out
