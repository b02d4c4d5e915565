"""Every set of kernels that can run here, as a fixture's parameters."""

import os
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

from fastfagcn.graph import schedule
from fastfagcn.kernels import backends
from fastfagcn.kernels.native import extension

# Set by tests/kernels/test_sanitized.py, whose build runs the CUDA kernels on CPU tensors.
EMULATED = "FASTFAGCN_EMULATED_BUILD" in os.environ


class Target(NamedTuple):
    backend: str
    device: str
    kernels: str | None = None  # native kernels to put in the CPU backend's place

    @property
    def is_slow(self):
        """Whether GPU code is being run on the CPU."""
        return self.device == "cpu" and (self.backend == "triton" or self.kernels == "cuda")

    @contextmanager
    def active(self):
        loaded = {"cpu": extension.KERNELS[self.kernels]} if self.kernels else {}
        with patch.dict(backends.KERNELS, loaded):
            if self.is_slow:  # the schedule that a GPU would get
                choose = schedule._chunk_length
                with patch.object(
                    schedule, "_chunk_length", lambda edges, row, *_: choose(edges, row, True, True)
                ):
                    yield self
            else:
                yield self


def _targets():
    for name in backends.INSTRUCTION_SETS:
        yield pytest.param(Target("cpu", "cpu", name), id=name)
    if EMULATED:
        yield pytest.param(Target("cpu", "cpu", "cuda"), id="emulated")
        return
    installed = backends.available_backends()
    for name in ("cuda", "triton"):
        missing = pytest.mark.skipif(name not in installed, reason=f"no {name} backend in this installation")
        if name == "triton" and not torch.cuda.is_available():
            yield pytest.param(Target(name, "cpu"), id="interpreted", marks=missing)
        yield pytest.param(Target(name, "cuda"), id=name, marks=[pytest.mark.gpu, missing])


TARGETS = list(_targets())
