"""The engine that leaves the graph and its features on the host, and trains on sampled mini-batches."""

from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from fastfagcn.data import Dataset, Split
from fastfagcn.distributed.collectives import Peers
from fastfagcn.host_memory import spare_bytes
from fastfagcn.sampling.feature_rows import FeatureRows
from fastfagcn.sampling.layerwise import BLOCK_VALUES, layerwise_logits
from fastfagcn.sampling.loader import NeighborLoader
from fastfagcn.sampling.model_input import as_tensor
from fastfagcn.sampling.sampler import MiniBatch, NeighborSampler, SampledModel
from fastfagcn.training import ranks
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.metrics import Outputs, loss_and_hits, loss_and_score
from fastfagcn.training.optimizer import Optimizer, autocast
from fastfagcn.training.settings import Settings
from fastfagcn.training.task import BLIND_SHARE, edges_for, features_of, training_labels

# Neighbours for each node, from the seeds outwards. Deeper models repeat the last number.
DEFAULT_FANOUT = (15, 10, 5)
# Threads that prepare batches. On a CPU more would compete with the step; a GPU needs several to stay busy.
PREFETCH = {"cpu": 1, "cuda": 4}
_SETTLING_BATCHES = 20


def fanout_of(settings: Settings) -> tuple[int, ...]:
    return settings.fanout or (DEFAULT_FANOUT + DEFAULT_FANOUT[-1:] * settings.layers)[: settings.layers]


class MiniBatchEngine:
    """An epoch has a step for every `batch_size` training nodes. See `engines.Engine`."""

    capturable = False

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        self._features = FeatureRows(
            features_of(dataset), dataset.num_nodes, None if scaling.kind == "none" else scaling
        )
        model_type = settings.kind.model_type
        edge_index, weights = edges_for(dataset, settings)
        self._sampler = NeighborSampler(
            edge_index,
            dataset.num_nodes,
            weights,
            directed=weights is not None,
            self_loops=model_type.self_loops,
            normalize=model_type.normalize,
        )
        self._y: Any = None if dataset.y is None else as_tensor(dataset.y)
        self._settings, self._device = settings, device
        self._peers = Peers(None, device) if ranks.world_size() > 1 else None

    def start(self, model: Any, split: Split, metric: str) -> None:
        assert self._settings.batch_size is not None
        self._model, self._split, self._metric = model, split, metric
        self._shown: Tensor | None = None
        batch_size = self._settings.batch_size
        if self._settings.reads_labels:
            self._shown = as_tensor(training_labels(self._y.numpy(), split))
            # The labels of a batch's seeds are hidden, so a batch of all training nodes would see none.
            batch_size = min(batch_size, (len(split.train) + 1) // 2)
        self._sampled: nn.Module = SampledModel(model)
        if self._peers is not None:
            self._sampled = DistributedDataParallel(self._sampled)
        self._loader = NeighborLoader(
            self._sampler,
            self._features,
            as_tensor(split.train),
            batch_size=batch_size,
            fanout=fanout_of(self._settings),
            device=self._device,
            prefetch=self._batches_ahead(batch_size),
            distributed=self._peers is not None,
        )

    def typical_batch(self, split: Split) -> MiniBatch:
        """One rank's part of a batch, without its features. torch's generator is left as it is."""
        step = np.random.default_rng(0).permutation(split.train)[: self._settings.batch_size]
        seeds = step[:: ranks.world_size()]
        return self._sampler.sample(as_tensor(seeds), fanout_of(self._settings), seed=0)

    def close(self) -> None:
        """Free DDP before the process group is left. Freed after it, DDP can hang on gloo's threads."""
        self._sampled = nn.Module()

    def _batches_ahead(self, batch_size: int) -> int:
        nodes, rows = self._sampler.num_nodes, batch_size // ranks.world_size()
        for most in fanout_of(self._settings):
            rows = nodes if most < 0 else min(rows * (1 + most), nodes)
        batch_bytes = self._features.nbytes * rows // nodes
        return min(PREFETCH[self._device.type], spare_bytes() // max(batch_bytes, 1))

    def train_epoch(self, optimizer: Optimizer) -> Tensor:
        self._sampled.train()
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for batch in self._loader:
            labels = batch.of_seeds(self._y)
            shown = None
            if self._shown is not None and torch.rand((), device="cpu") >= BLIND_SHARE:
                shown = batch.of_nodes(self._shown)
            with autocast(self._settings, self._device):
                logits = self._sampled(batch, labels=shown)
            loss = F.cross_entropy(logits.float(), labels, reduction="sum")
            # DDP averages over the ranks, whose shares may differ or be empty.
            optimizer.backward(loss * (batch.share * ranks.world_size() / max(len(labels), 1)))
            optimizer.step()
            total += loss.detach()
            del batch  # Free it before the next one is prepared.
        if self._peers is not None:
            self._peers.sum(total)
        return total / len(self._split.train)

    def evaluate(self, part: Literal["val", "test"]) -> Tensor:
        logits, labels = self.outputs(part)
        if self._metric == "accuracy":  # There may be many classes, so the loss is taken a block at a time.
            step = max(BLOCK_VALUES // logits.shape[1], 1)
            sums = torch.stack(list(map(loss_and_hits, logits.split(step), labels.split(step))))
            figures = sums.sum(0).to(self._device) / len(labels)
        else:
            figures = loss_and_score(logits, labels, self._metric).to(self._device)
        return figures if self._peers is None else self._peers.broadcast(figures)

    def settle_without_labels(self) -> None:
        batches = islice(self._loader, _SETTLING_BATCHES)
        with autocast(self._settings, self._device):
            self._model.settle_statistics(partial(self._sampled, batch) for batch in batches)

    def outputs(self, part: Literal["val", "test"], show_labels: bool = True) -> Outputs:
        nodes = as_tensor(getattr(self._split, part))
        return Outputs(self._logits(self._model, nodes, self._shown if show_labels else None), self._y[nodes])

    def logits(self, model: nn.Module, shown: Tensor | None = None) -> Tensor:
        return self._logits(model, None, shown, self._settings.batch_size)

    def _logits(
        self, model: Any, nodes: Tensor | None, shown: Tensor | None, batch_size: int | None = None
    ) -> Tensor:
        with autocast(self._settings, self._device):
            return layerwise_logits(
                model,
                self._features,
                self._sampler,
                nodes,
                labels=shown,
                batch_size=batch_size,
                distributed=self._peers is not None,
            )
