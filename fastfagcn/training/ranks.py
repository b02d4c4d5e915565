"""This process's rank, device and random stream. Without torchrun, it is rank 0 of 1."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastfagcn.distributed.collectives import Peers
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.models import MODELS
from fastfagcn.training.settings import Settings

T = TypeVar("T")


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def is_main() -> bool:
    """Whether this is the one process that prints and saves."""
    return rank() == 0


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device; by default a GPU if there is one, and under torchrun this rank's own."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise SettingsError(f"device must be cpu, cuda or cuda:N, got {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SettingsError(f"device {name} is not available: torch finds no GPU; use --device cpu")
    index = device.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", 0)) if world_size() > 1 else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise SettingsError(f"device cuda:{index} does not exist: torch finds {torch.cuda.device_count()}")
    return torch.device("cuda", index)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Make the device current, and afterwards give the caller's random state back."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.cuda.device(device if gpus else -1):
        yield


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other ranks, unless there are none or the caller has already joined them."""
    if world_size() == 1 or dist.is_initialized():
        yield
        return
    # This module's default arguments hold the group that exists when it is imported. If torch imported it
    # later, the group's threads would outlive `destroy_process_group`, and could abort the process at exit.
    import_module("torch.distributed.nn.functional")
    with _stdout_to_stderr():  # Some versions of gloo print a line there, which would spoil --json.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    except BaseException:
        # Leaving an NCCL group may wait for the others, which are waiting for this rank's next message.
        if device.type == "cpu":
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Unlike `contextlib.redirect_stdout`, this holds for native code too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def from_main(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function on rank 0 alone, which may be the only one that sees the run folder.

    Every rank gets its result, or raises its error about the input, however long the call takes.
    """
    if world_size() == 1:
        return function(*arguments)

    def outcome_of_call() -> Any:
        try:
            return function(*arguments)
        except (ValueError, OSError) as error:
            return error

    message: list[Any] = [Peers(None).call_on_first(outcome_of_call)]
    dist.broadcast_object_list(message)
    (outcome,) = message
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def total(tensor: Tensor) -> Tensor:
    """The sum over the ranks."""
    return tensor if world_size() == 1 else _send(Peers.sum, tensor)


def agreed(tensor: Tensor) -> Tensor:
    """Rank 0's values. Ranks that decided from their own clock or rounding could part ways."""
    return tensor if world_size() == 1 else _send(Peers.broadcast, tensor)


def _send(message: Callable[[Peers, Tensor], Tensor], tensor: Tensor) -> Tensor:
    peers = Peers(None)
    return message(peers, tensor.to(peers.device)).to(tensor.device)


def check_model_suits(settings: Settings) -> None:
    if world_size() > 1 and not settings.kind.is_divisible:
        able = ", ".join(name for name, kind in MODELS.items() if kind.is_divisible)
        raise SettingsError(
            f"the {settings.model} model cannot run under torchrun; use one process, or one of: {able}"
        )


def seed_epoch(device: torch.device, seed: int, epoch: int) -> None:
    """Start torch's generators on a stream that depends only on the seed, the epoch and the rank.

    A checkpoint therefore needs no random state, and opens with any number of ranks. Epoch 0 draws the
    first weights, which all ranks must share.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(epoch, rank() if epoch else 0))
    stream = int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))
    torch.default_generator.manual_seed(stream)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(stream)
