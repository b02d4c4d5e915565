"""Selected rows of a feature matrix that stays on the host, or on disk."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastfagcn.checks import check_matrix
from fastfagcn.host_memory import machine_memory
from fastfagcn.kernels.native import new_tensor
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.sampling.model_input import Matrix, as_tensor, model_input
from fastfagcn.sampling.scratch import HOST

# Rows are scaled this many values at a time, so that the temporaries stay in the cache.
_SCALED_AT_ONCE = 1 << 17


class FeatureRows:
    """Reads from a tensor, a NumPy array, which may be memory-mapped, or a SciPy or torch sparse matrix."""

    def __init__(self, x: Any, num_nodes: int, scaling: Callable[[Matrix], Matrix] | None = None) -> None:
        self._scaling = scaling
        self._memory_map = _memory_map_of(x)
        if isinstance(x, Tensor):
            x = _from_torch(x)
        elif isinstance(x, np.ndarray):
            x = as_tensor(x)
        if sparse.issparse(x):
            x = sparse.csr_array(x)
            if x.shape[0] != num_nodes or x.ndim != 2:
                raise ValueError(f"x must have shape ({num_nodes}, F), got {x.shape}")
        else:
            check_matrix("x", x, num_nodes)
        self._x, self.width = x, x.shape[1]
        self.nbytes = x.nbytes if isinstance(x, Tensor) else x.data.nbytes + x.indices.nbytes

    @classmethod
    def of(cls, x: Any, num_nodes: int) -> "FeatureRows":
        return x if isinstance(x, cls) else cls(x, num_nodes)

    @contextmanager
    def scattered_reads(self) -> Iterator[None]:
        """In a file too large to cache, have the system read only the pages that are asked for."""
        if self._memory_map is None or self.nbytes < machine_memory() // 2:
            yield
            return
        self._memory_map.madvise(mmap.MADV_RANDOM)
        try:
            yield
        finally:
            self._memory_map.madvise(mmap.MADV_NORMAL)

    def take(self, nodes: Tensor, *, pinned: bool = False) -> Tensor | SparseFeatures:
        """The scaled rows, in memory from which a GPU copies quickly if `pinned`."""
        if not isinstance(self._x, Tensor):
            selected = self._x[nodes.numpy()].astype(np.float32, copy=False)
            return model_input(selected if self._scaling is None else self._scaling(selected), HOST)
        shape, dtype = (len(nodes), self.width), self._x.dtype
        rows = self._x.new_empty(shape, pin_memory=True) if pinned else new_tensor(shape, dtype, HOST)
        torch.index_select(self._x, 0, nodes, out=rows)
        if self._scaling is not None:
            for block in rows.split(max(_SCALED_AT_ONCE // self.width, 1)):
                block.numpy()[:] = self._scaling(block.numpy())
        return rows


def _memory_map_of(x: Any) -> mmap.mmap | None:
    while isinstance(x, np.ndarray):
        x = x.base
    return x if isinstance(x, mmap.mmap) else None


def _from_torch(x: Tensor) -> Tensor | sparse.coo_array:
    if not x.is_cpu or x.requires_grad:
        raise ValueError("x must be on the CPU and need no gradient; otherwise index it with batch.nodes")
    if x.layout is torch.strided:
        return x
    if x.dim() != 2 or x.dense_dim():
        raise ValueError(f"a sparse x must have two dimensions, both sparse, got shape {tuple(x.shape)}")
    entries = x.to_sparse_coo().coalesce()
    return sparse.coo_array((entries.values().float().numpy(), tuple(entries.indices().numpy())), x.shape)
