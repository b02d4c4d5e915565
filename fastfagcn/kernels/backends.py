"""Which kernels serve a device."""

import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

import torch

from fastfagcn._compat import constant_while_compiling
from fastfagcn.kernels.interface import Kernels
from fastfagcn.kernels.native import CPU, extension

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
_TRITON_INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"
# What has been found out about each GPU, by its index.
_obstacles: dict[int, str] = {}
_defaults: dict[int, str] = {}


def available_backends() -> list[str]:
    """The backends in this installation. "cuda" is missing if it was built without nvcc.

    `fastfagcn doctor` says which of them can run on each of this machine's devices.

    >>> available_backends()[0]
    'cpu'
    """
    return [*DEVICE_TYPES, "reference"]


def choose_backend(backend: str | None, device: torch.device) -> str:
    """The fastest backend for `device` if none is named; otherwise check that the named one can run there."""
    if backend is None and device == CPU:
        return "cpu"
    device_type = device.type
    if backend is None:
        if device_type == "cuda":
            return _default_on_gpu(device.index or 0)
        return "cpu" if device_type == "cpu" else "reference"
    if backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, got {backend!r}")
    if backend == "reference":
        return backend
    if backend not in DEVICE_TYPES:
        reason = cuda_obstacle(0) if backend == "cuda" else "triton is not installed"
        raise ValueError(f"backend {backend!r} is not available: {reason}")
    interpreted = backend == "triton" and device_type == "cpu" and _TRITON_INTERPRETS
    if DEVICE_TYPES[backend] != device_type and not interpreted:
        raise ValueError(
            f"backend {backend!r} needs tensors on {DEVICE_TYPES[backend]}, but they are on {device}"
        )
    if backend == "cuda" and (obstacle := cuda_obstacle(device.index or 0)):
        raise ValueError(f"backend 'cuda' cannot run on {device}: {obstacle}")
    return backend


@constant_while_compiling
def cuda_obstacle(index: int) -> str:
    """Why the CUDA kernels cannot run on that GPU, or "" if they can. Each GPU is probed once."""
    if torch.version.hip is not None:
        return "the CUDA kernels need an NVIDIA GPU, and this torch is for ROCm"
    if "cuda" not in DEVICE_TYPES:
        return extension.NVCC_PROBLEM or "fastfagcn was built without nvcc"
    if index not in _obstacles:
        _obstacles[index] = _probe(index)
    return _obstacles[index]


def _probe(index: int) -> str:
    if index >= torch.cuda.device_count():  # Only a tracer's tensors, which have no data, can be there.
        return ""
    with torch.cuda.device(index):  # The probe selects the GPU, and this selects the earlier one again.
        error = extension.probe_gpu(index)
    if not error:
        return ""
    card: Any = torch.cuda.get_device_properties(index)
    return (
        f'the CUDA kernels, built with {extension.CUDA_BUILD}, fail with "{error}" '
        f"on this {card.name} (sm_{card.major}{card.minor})"
    )


@constant_while_compiling
def _default_on_gpu(index: int) -> str:
    if index not in _defaults:
        obstacle = cuda_obstacle(index)
        _defaults[index] = "cuda" if not obstacle else "triton" if "triton" in DEVICE_TYPES else "reference"
        # Whoever has no nvcc or has an AMD card expects no CUDA kernels, and needs no warning.
        if obstacle and torch.version.hip is None and ("cuda" in DEVICE_TYPES or extension.NVCC_PROBLEM):
            warnings.warn(
                f"fastfagcn uses its {_defaults[index]} backend, because {obstacle}. "
                "`fastfagcn doctor` checks it, and docs/install.md says how to get the CUDA kernels.",
                RuntimeWarning,
                stacklevel=1,
            )
    return _defaults[index]
