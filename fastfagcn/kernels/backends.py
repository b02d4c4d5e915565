"""Which kernels serve a device."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch

from fastfagcn.kernels.interface import Kernels
from fastfagcn.kernels.native import extension

BACKENDS = ("cpu", "cuda", "triton", "reference")
INSTRUCTION_SETS = [name for name in extension.KERNELS if name != "cuda"]  # best first
INSTRUCTION_SET = os.environ.get("FASTFAGCN_CPU", INSTRUCTION_SETS[0])
if INSTRUCTION_SET not in INSTRUCTION_SETS:
    raise ValueError(
        f"FASTFAGCN_CPU must be one of {INSTRUCTION_SETS} on this processor, got {INSTRUCTION_SET!r}"
    )


class _LoadedKernels(dict[str, Kernels]):
    def __missing__(self, backend: str) -> Kernels:
        """Only Triton can be missing. Importing it takes a while, so that waits for its first use."""
        kernels = self[backend] = cast(Kernels, import_module("fastfagcn.kernels.triton_launch"))
        return kernels


KERNELS = _LoadedKernels(cpu=extension.KERNELS[INSTRUCTION_SET])
DEVICE_TYPES = {"cpu": "cpu"}  # of each backend in this installation
if "cuda" in extension.KERNELS and torch.version.hip is None:
    KERNELS["cuda"] = extension.KERNELS["cuda"]
    DEVICE_TYPES["cuda"] = "cuda"
if find_spec("triton"):
    DEVICE_TYPES["triton"] = "cuda"
# Where several serve one type of device, the first is the fastest.
_DEFAULTS = {served: name for name, served in reversed(DEVICE_TYPES.items())}
_TRITON_INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"


def available_backends() -> list[str]:
    """The backends in this installation. "cuda" is missing if it was built without nvcc.

    >>> available_backends()[0]
    'cpu'
    """
    return [*DEVICE_TYPES, "reference"]


def choose_backend(backend: str | None, device: torch.device) -> str:
    """The fastest backend for `device` if none is named; otherwise check that the named one can run there."""
    device_type = device.type
    if backend is None:
        return _DEFAULTS.get(device_type, "reference")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, got {backend!r}")
    if backend == "reference":
        return backend
    if backend not in DEVICE_TYPES:
        reason = "fastfagcn was built without nvcc" if backend == "cuda" else "triton is not installed"
        raise ValueError(f"backend {backend!r} is not available: {reason}")
    interpreted = backend == "triton" and device_type == "cpu" and _TRITON_INTERPRETS
    if DEVICE_TYPES[backend] != device_type and not interpreted:
        raise ValueError(
            f"backend {backend!r} needs tensors on {DEVICE_TYPES[backend]}, but they are on {device}"
        )
    return backend
