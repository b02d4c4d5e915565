"""A forecast of the running time, for models in which it is quadratic in the number of nodes."""

import time
from dataclasses import replace

import torch

from fastfagcn.training.models import build_model
from fastfagcn.training.optimizer import autocast
from fastfagcn.training.settings import Settings

# Large enough for the all-pairs products to dominate, and small enough to take a fraction of a second.
SAMPLE_NODES = {"cpu": 2048, "cuda": 65_536}
_SAMPLE_FEATURES = 16


def forecast(num_nodes: int, settings: Settings, device: torch.device) -> list[str]:
    """A note, from timing an epoch on a small graph. There is none without a quadratic cost to warn of."""
    sample, remedies = SAMPLE_NODES[device.type], settings.kind.linear_with(settings)
    if not remedies or num_nodes <= sample:
        return []
    linear, whole = (
        _epoch_seconds(sample, each, device) for each in (replace(settings, **remedies), settings)
    )
    growth = num_nodes / sample
    seconds = linear * growth + max(whole - linear, 0) * growth**2
    return [
        f"estimated time: {format_duration(seconds)} an epoch, up to "
        f"{format_duration(seconds * settings.epochs * settings.runs)} in all "
        f"(quadratic in the nodes; {describe_remedies(settings)} is linear)"
    ]


def _epoch_seconds(num_nodes: int, settings: Settings, device: torch.device) -> float:
    model = build_model(settings, num_nodes, _SAMPLE_FEATURES, 2).to(device)
    x = torch.randn(num_nodes, _SAMPLE_FEATURES, device=device)
    ring = torch.arange(num_nodes, device=device)
    graph = model.prepare(torch.stack([ring, ring.roll(1)]), num_nodes)

    def seconds() -> float:
        started = time.perf_counter()
        with autocast(settings, device):
            loss = model(x, graph).sum()
        loss.backward()
        with torch.no_grad(), autocast(settings, device):
            model(x, graph).sum().item()
        return time.perf_counter() - started

    return min(seconds(), seconds())  # The first call compiles kernels and warms caches.


def describe_remedies(settings: Settings) -> str:
    """The options that make the time linear, as they are typed."""
    options = []
    for name, value in settings.kind.linear_with(settings).items():
        option = name.replace("_", "-")
        options.append(f"--no-{option}" if value is False else f"--{option} {value}")
    return " or ".join(options)


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
