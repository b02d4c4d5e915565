"""Safetensors files with a checksum, since the format detects a truncated file but not a changed byte."""

import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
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
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # Tied weights share their memory, which safetensors refuses. Copying all would double the memory.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    for name, tensor in tensors.items():
        if users[tensor.untyped_storage().data_ptr()] > 1:
            tensors[name] = tensor.clone()
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(tensors, draft, {**notes, "crc32": _checksum(tensors, notes)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        draft.chmod(mode)  # Some versions of safetensors let only the owner read the file.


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


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    save_tensors(path, {name: torch.from_numpy(values) for name, values in arrays.items()}, {})


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    return {name: values.numpy() for name, values in load_tensors(path)[0].items()}
