"""Room for arrays that grow with the graph: memory while there is plenty, and otherwise a temporary file."""

import math
import mmap
import os
import tempfile

import torch
from torch import Tensor

from fastfagcn.host_memory import spare_bytes
from fastfagcn.kernels.native import new_tensor
from fastfagcn.training.memory import format_bytes

HOST = torch.device("cpu")


def scratch_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Uninitialised room on the host. A file has no name, so it goes with the tensor or the process."""
    size = math.prod(shape) * dtype.itemsize
    if size <= spare_bytes():
        return new_tensor(shape, dtype, HOST)
    with tempfile.TemporaryFile() as file:
        try:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # a full disk would otherwise kill the process on some write
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            problem = f"no room for {format_bytes(size)} ({error.strerror}); set TMPDIR to a larger disk"
            raise OSError(error.errno, problem, tempfile.gettempdir()) from None
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)
