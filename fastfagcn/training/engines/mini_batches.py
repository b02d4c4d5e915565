"""The engine that leaves the graph and its features on the host, and trains on sampled mini-batches."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastfagcn.data import Dataset
from fastfagcn.distributed.collectives import Peers
from fastfagcn.distributed.model import Replica
from fastfagcn.host_memory import spare_bytes
from fastfagcn.sampling.feature_rows import FeatureRows
from fastfagcn.sampling.layerwise import layerwise_logits
from fastfagcn.sampling.loader import NeighborLoader
from fastfagcn.sampling.model_input import as_tensor
from fastfagcn.sampling.sampler import MiniBatch, NeighborSampler, SampledModel
from fastfagcn.training import ranks
from fastfagcn.training.engines.base import Batch, Engine
from fastfagcn.training.engines.inputs import features_of, layered_edges
from fastfagcn.training.scaling import FeatureScaling
from fastfagcn.training.settings import Settings

# Neighbours for each node, from the seeds outwards. Deeper models repeat the last number.
DEFAULT_FANOUT = (15, 10, 5)
# Threads that prepare batches. On a CPU more would compete with the step; a GPU needs several to stay busy.
PREFETCH = {"cpu": 1, "cuda": 4}


def fanout_of(settings: Settings) -> tuple[int, ...]:
    return settings.fanout or (DEFAULT_FANOUT + DEFAULT_FANOUT[-1:] * settings.layers)[: settings.layers]


class MiniBatchEngine(Engine):
    """An epoch has a step for every `batch_size` training nodes, which the ranks divide among them."""

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        super().__init__(dataset, settings, device)
        self.home, self._is_shared = torch.device("cpu"), ranks.world_size() > 1
        self._features = FeatureRows(
            features_of(dataset), dataset.num_nodes, None if scaling.kind == "none" else scaling
        )
        edge_index, weights, conventions = layered_edges(dataset, settings)
        self._sampler = NeighborSampler(
            edge_index,
            dataset.num_nodes,
            weights,
            directed=weights is not None,
            # A sum over a sample is scaled up to the node's whole degree, but a softmax must not be.
            rescale=bool(conventions["normalize"]) or weights is not None,
            **conventions,
        )

    def batches(self, model: Any, nodes: Tensor, labels: Tensor) -> Callable[[], Iterable[Batch]]:
        batch_size = self.settings.batch_size or len(nodes)
        if self.settings.reads_labels:
            # The labels of a batch's seeds are hidden, so a batch of all training nodes would see none.
            batch_size = min(batch_size, (len(nodes) + 1) // 2)
        sampled: nn.Module = SampledModel(model)
        if self._is_shared:
            sampled = Replica(sampled, Peers(None, self.device))
        loader = NeighborLoader(
            self._sampler,
            self._features,
            nodes,
            batch_size=batch_size,
            fanout=fanout_of(self.settings),
            device=self.device,
            prefetch=self._batches_ahead(batch_size),
            distributed=self._is_shared,
        )

        def as_batch(sample: MiniBatch, start: int) -> Batch:
            forward, step_size = partial(sampled, sample, None), min(batch_size, len(nodes) - start)
            return Batch(sample.of_nodes(labels), slice(len(sample.seeds)), forward, step_size, True)

        return lambda: map(as_batch, loader, range(0, len(nodes), batch_size))

    def typical_batch(self, nodes: np.ndarray) -> MiniBatch:
        """One rank's part of a batch, without its features. torch's generator is left as it is."""
        step = np.random.default_rng(0).permutation(nodes)[: self.settings.batch_size]
        return self._sampler.sample(as_tensor(step[:: ranks.world_size()]), fanout_of(self.settings), seed=0)

    def _batches_ahead(self, batch_size: int) -> int:
        nodes, rows = self._sampler.num_nodes, batch_size // ranks.world_size()
        for most in fanout_of(self.settings):
            rows = nodes if most < 0 else min(rows * (1 + most), nodes)
        batch_bytes = self._features.nbytes * rows // nodes
        return min(PREFETCH[self.device.type], spare_bytes() // max(batch_bytes, 1))

    def _logits(self, model: Any, nodes: Tensor | None, shown: Tensor | None) -> Tensor:
        # Validation runs in every epoch, so it takes the largest blocks. Predicting keeps to the batch size.
        most = self.settings.batch_size if nodes is None else None
        return layerwise_logits(
            model,
            self._features,
            self._sampler,
            nodes,
            labels=shown,
            batch_size=most,
            distributed=self._is_shared,
        )
