"""Safetensors files with a checksum, since the format detects a truncated file but not a changed byte."""

import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fastfagcn.data.atomic import replacing
from fastfagcn.training.errors import RunFolderError


def _checksum(tensors: dict[str, Tensor], notes: dict[str, str]) -> str:
    checksum = zlib.crc32(repr(sorted(notes.items())).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def save_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, str]) -> None:
    """Replace the file in one step."""
    # Tied weights share their memory, which safetensors refuses, so each is copied.
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, {**notes, "crc32": _checksum(tensors, notes)}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            notes = dict(file.metadata() or {})
            # Copied, because the mapped file is about to be replaced by the next checkpoint.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise RunFolderError(f"{path}: damaged or unreadable ({error})") from error
    if notes.pop("crc32", None) != _checksum(tensors, notes):
        raise RunFolderError(f"{path}: damaged (its contents do not match its checksum)")
    return tensors, notes
