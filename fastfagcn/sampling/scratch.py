"""Arrays that grow with the graph: in memory while there is plenty, and otherwise in a temporary file."""

import math
import mmap
import os
import tempfile

import torch
from torch import Tensor

from fastfagcn.host_memory import format_bytes, spare_bytes
from fastfagcn.kernels.native import new_tensor

HOST = torch.device("cpu")


def scratch_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor. If a file backs it, the system deletes that once the tensor is freed."""
    size = math.prod(shape) * dtype.itemsize
    if size <= spare_bytes():
        return new_tensor(shape, dtype, HOST)
    with tempfile.TemporaryFile() as file:
        try:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # Otherwise a write to a full disk would kill the process.
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            problem = f"no room for {format_bytes(size)} ({error.strerror}); set TMPDIR to a larger disk"
            raise OSError(error.errno, problem, tempfile.gettempdir()) from None
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)
