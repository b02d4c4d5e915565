"""A pretended GPU, on which `pytest --pretend-gpu` runs the tests that are marked `gpu`.

Tensors stay on the CPU, but some say that they are on cuda:0, and those must keep a real card's rules:

- An op takes tensors of one device, and neither NumPy nor host code may read the GPU's.
- Whatever makes the host wait for the GPU is counted, and fails during a capture.
- A capture does no work. A replay repeats only what was recorded, and fails on memory that has been freed.
- A copy goes without a wait only if it is `non_blocking` and the host's side is pinned.
- The GPU has its own random generator. Sums by atomics, and whatever opens a CUDA context, are noted.

The CPU's kernels stand in for the CUDA ones. So this says nothing about those kernels, about Triton or the
compiler, about races between streams, or about rounding, memory use and speed.

It patches torch for good, so it needs a process of its own. In a plain run, test_suite.py starts those.
"""

import importlib

import pytest
import torch

# It leans on torch's internals, and has run on 2.13 and 2.15. On 2.8 it crashes the interpreter.
OBSTACLE = "" if torch.__version__ >= (2, 13) else "the pretended GPU needs torch 2.13 or later"


def install():
    """Plug the card in, and return a function to call before the interpreter exits."""
    if OBSTACLE:
        raise pytest.UsageError(OBSTACLE)
    # These look at torch as they are imported, and must see the real one.
    for name in ("torch._dynamo", "torch_geometric"):
        importlib.import_module(name)
    from tests.pretended_gpu import kernels, operators, runtime, tensors

    tensors.install()
    runtime.install()
    kernels.install()
    return operators.install()
