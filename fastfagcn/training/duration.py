"""A forecast of SATA's running time, which is quadratic in the number of nodes while it adds edges."""

import time

import torch

from fastfagcn.training.models import build_model
from fastfagcn.training.optimizer import autocast
from fastfagcn.training.settings import Settings

# Large enough for the all-pairs products to dominate, and small enough to take a fraction of a second.
SAMPLE_NODES = {"cpu": 2048, "cuda": 65_536}
_SAMPLE_FEATURES = 16


def forecast_epoch_seconds(num_nodes: int, settings: Settings, device: torch.device) -> float | None:
    """Time an epoch on a small graph and scale it up; None if there is no quadratic cost to warn of."""
    sample = SAMPLE_NODES[device.type]
    quadratic = (
        settings.model == "sata" and settings.augment and settings.added_weight and settings.layers > 1
    )
    if not quadratic or num_nodes <= sample:
        return None
    model = build_model(settings, sample, _SAMPLE_FEATURES, 2).to(device)
    x = torch.randn(sample, _SAMPLE_FEATURES, device=device)
    ring = torch.arange(sample, device=device)
    graph = model.prepare(torch.stack([ring, ring.roll(1)]), sample)

    def seconds(augment: bool) -> float:
        model.augment = augment
        started = time.perf_counter()
        with autocast(settings, device):
            loss = model(x, graph).sum()
        loss.backward()
        with torch.no_grad(), autocast(settings, device):
            model(x, graph).sum().item()
        return time.perf_counter() - started

    # The first call of each kind compiles kernels and warms caches.
    linear, whole = (min(seconds(augment), seconds(augment)) for augment in (False, True))
    growth = num_nodes / sample
    return linear * growth + max(whole - linear, 0) * growth**2


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
