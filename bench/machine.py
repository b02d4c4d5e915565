"""The hardware and the versions that results are saved with."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fastfagcn

_PACKAGES = ("torch-geometric", "triton", "torch-scatter", "torch-sparse", "pyg-lib", "dgl")


def describe_machine(device: str) -> dict[str, Any]:
    hardware = f"{_processor_name()}, {torch.get_num_threads()} threads"
    versions = {"fastfagcn": fastfagcn.__version__, "Python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    if device == "cuda":
        card = torch.cuda.get_device_properties(0)
        hardware = f"{card.name}, {card.total_memory / 2**30:.0f} GiB; host {hardware}"
        versions["ROCm" if torch.version.hip else "CUDA"] = str(torch.version.hip or torch.version.cuda)
    for package in _PACKAGES:
        for found in metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return {"device": device, "hardware": hardware, "versions": versions}


def _processor_name() -> str:
    # On Linux, `platform.processor` gives no more than the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
