"""The engine for a module of the user's own."""

import inspect
from contextlib import suppress

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastfagcn._compat import count_writes
from fastfagcn.data import Dataset
from fastfagcn.sampling.model_input import Matrix
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.full_graph import FullGraphEngine
from fastfagcn.training.optimizer import autocast
from fastfagcn.training.settings import Settings

# Probabilities in bfloat16 sum to 1 within this.
_SUM_TOLERANCE = 0.01


class CustomEngine(FullGraphEngine):
    """Calls the module as PyG's models are called: with dense features, and the edges as the data has them.

    If the edges have weights and its `forward` has an argument `edge_weight`, it gets those too. All are
    copies, so a module that writes to its input cannot change the user's data.
    """

    def __init__(
        self, dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
    ) -> None:
        super().__init__(dataset, settings, scaling, device)
        self.capturable = False  # The module may wait for the device, or branch on a value.
        self._num_classes = dataset.num_classes
        self.drops_weights = False

    def _edge_weights(self, dataset: Dataset) -> Tensor | None:
        return None if dataset.edge_weight is None else torch.tensor(dataset.edge_weight, device=self._device)

    def _model_input(self, x: Matrix) -> Tensor:
        dense = torch.from_numpy(x.toarray() if isinstance(x, sparse.csr_array) else x.copy())
        return dense.to(self._device)

    def graph_for(self, model: nn.Module) -> Tensor:
        if not isinstance(self._graph, Tensor):
            self._graph = torch.tensor(self._graph, dtype=torch.int64, device=self._device).contiguous()
        return self._graph

    def materialize(self, module: nn.Module) -> nn.Module:
        """Call the module once, which sizes its lazy parameters, and refuse it if it cannot be trained."""
        self.logits(module.to(self._device))
        self.drops_weights = self._weights is not None and not _takes_weights(module)
        for name, value in module.state_dict().items():
            if not isinstance(value, Tensor) or value.layout is not torch.strided:
                raise SettingsError(f"model's state must be dense tensors to be saved, and {name} is not")
            if is_lazy(value):
                raise SettingsError(f"model's lazy {name} has no size yet, as evaluation does not use it")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise SettingsError("model has no parameters to train")
        return module

    def logits(self, model: nn.Module, shown: Tensor | None = None) -> Tensor:
        logits = super().logits(model)
        # Log-probabilities need no care, since the softmax of the loss leaves them as they are.
        if (logits >= 0).all() and ((logits.float().sum(1) - 1).abs() < _SUM_TOLERANCE).all():
            raise SettingsError("model returns probabilities: return logits or log-probabilities instead")
        return logits

    def _forward(self, model: nn.Module, shown: Tensor | None) -> Tensor:
        assert isinstance(self.x, Tensor)
        dtypes = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        self.x = self.x.to(next(dtypes, self.x.dtype))
        inputs = {"x": self.x, "edge_index": self.graph_for(model)}
        weights = {}
        if self._weights is not None and _takes_weights(model):
            weights = {"edge_weight": self._weights.to(self.x.dtype, copy=True)}
        writes = {name: count_writes(tensor) for name, tensor in inputs.items()}
        with autocast(self._settings, self._device):
            out = model(*inputs.values(), **weights)
        for name, tensor in inputs.items():
            if count_writes(tensor) != writes[name]:
                raise SettingsError(
                    f"model changes its input {name} in place, so each epoch would get other data: "
                    f"leave out inplace=True, or work on {name}.clone()"
                )
        shape = len(self.x), self._num_classes
        if not isinstance(out, Tensor) or out.shape != shape or not out.is_floating_point():
            got = (
                f"{out.dtype} of shape {tuple(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
            )
            raise SettingsError(
                f"model must return logits of shape {shape}, a row for each node and a column for each "
                f"class, got {got}"
            )
        return out


def _takes_weights(module: nn.Module) -> bool:
    with suppress(ValueError):  # A compiled function may have no signature.
        return "edge_weight" in inspect.signature(module.forward).parameters
    return False
