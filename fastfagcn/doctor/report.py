"""What is installed, which backend each device gets and why, and which checks fail there."""

import platform
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from typing import Any

import torch

from fastfagcn import __version__
from fastfagcn.doctor.checks import checks_of
from fastfagcn.kernels import backends
from fastfagcn.kernels.native import extension
from fastfagcn.progress import counted
from fastfagcn.training.ranks import choose_device

_PACKAGES = ("torch-geometric", "triton", "numpy", "scipy", "pandas", "pyarrow")
# The dependencies that load on first use. Triton is left to the checks of its backend.
_IMPORTED_LATE = ("torch_geometric", "scipy", "pandas", "pyarrow", "matplotlib", "safetensors", "filelock")


def examine(device: str | None = None) -> dict[str, Any]:
    """The facts that `fastfagcn doctor --json` prints, for one device or for all of them."""
    started = time.perf_counter()
    import_errors = {
        name: error for name in _IMPORTED_LATE if (error := _error_of(partial(import_module, name)))
    }
    gpus = (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )
    devices = [_examine_device(choose_device(name)) for name in ([device] if device else ["cpu", *gpus])]
    return {
        "ok": not import_errors
        and not any(result["failures"] for each in devices for result in each["backends"]),
        "versions": _versions(),
        "import_errors": import_errors,
        "cuda_kernels": (
            f"built with {extension.CUDA_BUILD}"
            if "cuda" in backends.DEVICE_TYPES
            else backends.cuda_obstacle(0)
        ),
        "gpus": len(gpus),
        "devices": devices,
        "seconds": round(time.perf_counter() - started, 1),
    }


def _versions() -> dict[str, str]:
    versions = {
        "fastfagcn": __version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name, version in (("torch's CUDA", torch.version.cuda), ("torch's ROCm", torch.version.hip)):
        if version:
            versions[name] = version
    for package in _PACKAGES:
        for found in metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions


def _examine_device(device: torch.device) -> dict[str, Any]:
    default = backends.choose_backend(None, device)
    if device.type == "cpu":
        hardware = f"{platform.machine()}, {torch.get_num_threads()} threads"
        best = backends.INSTRUCTION_SETS[0] == backends.INSTRUCTION_SET
        code = "NEON" if platform.machine() in ("aarch64", "arm64") else backends.INSTRUCTION_SET
        reason = f"{code} code, " + ("the best that it has" if best else "as FASTFAGCN_CPU asks")
        if hasattr(extension, "LACKS_OPENMP"):
            reason += "; on one thread, as its compiler had no OpenMP"
    else:
        card: Any = torch.cuda.get_device_properties(device)
        architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
        hardware = f"{card.name}, {architecture}, {card.total_memory / 2**30:.0f} GiB"
        reason = backends.cuda_obstacle(device.index) or "the CUDA kernels load on it"
    # Triton is checked even beside CUDA: it serves the all-pairs ops, and can be chosen by name.
    others = ["triton"] if default == "cuda" and "triton" in backends.DEVICE_TYPES else []
    return {
        "device": str(device),
        "hardware": hardware,
        "default": default,
        "reason": reason,
        "backends": [_examine_backend(name, device, name == default) for name in (default, *others)],
    }


def _examine_backend(backend: str, device: torch.device, is_default: bool) -> dict[str, Any]:
    checks, failures = list(checks_of(backend, device, is_default)), {}
    for check in counted(checks, f"checking {backend} on {device}", "checks"):
        if error := _error_of(check.run):
            failures[check.name] = error
    return {"backend": backend, "checks": len(checks), "failures": failures}


def _error_of(run: Callable[[], object]) -> str:
    """Any error is a finding, such as that of a kernel that cannot be compiled or launched."""
    try:
        run()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""
