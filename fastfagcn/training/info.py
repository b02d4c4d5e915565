"""Facts about a data set and this machine: the function under `fastfagcn info`."""

from typing import Any

import torch

from fastfagcn.data.errors import memory_demands
from fastfagcn.data.leaks import refuse_leaks
from fastfagcn.data.options import TableOptions
from fastfagcn.data.summary import summarize
from fastfagcn.kernels.backends import available_backends, choose_backend
from fastfagcn.training.candidates import plan_choice
from fastfagcn.training.edges import choose_weighting, with_weighting
from fastfagcn.training.memory import device_memory, estimate_memory
from fastfagcn.training.ranks import choose_device
from fastfagcn.training.runs.source import open_data
from fastfagcn.training.settings import make_settings, named_model, take_user_model


def info(
    data: Any = None,
    *,
    preset: str | None = None,
    device: str | torch.device | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Sizes, degrees, homophily and flaws of the graph, the backend, and the memory that training needs.

    The arguments are those of `train`. The memory is an estimate of the peak while the data is read, or
    while the largest model that "auto" may try trains on the full graph and one device. For a module of your
    own it counts little more than the data.

    >>> info()["nodes"]
    2000
    """
    take_user_model(options)
    tables = TableOptions.take(options)
    device, settings = choose_device(device), make_settings(options, preset)
    with memory_demands() as demands:
        dataset = open_data(data, tables)
    refuse_leaks(dataset, tables)
    facts, tried = summarize(dataset), [settings]
    dataset = with_weighting(dataset, choose_weighting(dataset, tables, settings, device))
    if named_model(options, preset) is None:
        tried = [each.settings for each in plan_choice(dataset, options, device, 0, 0).candidates]
    demands += [estimate_memory(dataset, each, symmetric=facts["symmetric"]) for each in tried]
    return {
        **facts,
        "notes": dataset.notes,
        "device": str(device),
        "backend": choose_backend(None, device),
        "available_backends": list(available_backends()),
        "training_bytes": max(demands),
        "device_bytes": device_memory(device),
    }
