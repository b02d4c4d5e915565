"""The engine for a module of the user's own. It comes only from the caller, and never from a run folder."""

import inspect
from contextlib import suppress

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastfagcn._compat import count_writes
from fastfagcn.data import Dataset
from fastfagcn.training.engines.full_graph import WholeGraphEngine
from fastfagcn.training.engines.inputs import features_of
from fastfagcn.training.engines.module_copy import UserModel, copy_of
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.scaling import FeatureScaling
from fastfagcn.training.settings import Settings

# Probabilities in bfloat16 sum to 1 within this.
_SUM_TOLERANCE = 0.01


class UserModuleEngine(WholeGraphEngine):
    """Calls the module as PyG's models are called: with dense features, and the edges as the data has them.

    If the edges have weights and its `forward` has an argument `edge_weight`, it gets those too. All are
    copies, so a module that writes to its input cannot change the user's data. An epoch is never captured,
    since the module may wait for the device, or branch on a value.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        scaling: FeatureScaling,
        device: torch.device,
        user_model: UserModel,
    ) -> None:
        super().__init__(dataset, settings, device)
        x, weights = scaling(features_of(dataset)), dataset.edge_weight
        self._x = torch.from_numpy(x.toarray() if isinstance(x, sparse.csr_array) else x.copy()).to(device)
        self._edge_index = torch.tensor(dataset.edge_index, dtype=torch.int64, device=device).contiguous()
        self._weights = None if weights is None else torch.tensor(weights, device=device)
        self._user_model, self._shape = user_model, (dataset.num_nodes, dataset.num_classes)
        if weights is not None and (weights != 1).any() and not _takes_weights(copy_of(user_model)):
            self.notes.append("model's forward has no argument edge_weight, so it counts all edges alike")

    def new_model(self) -> nn.Module:
        """A copy of the module. One call sizes its lazy parameters, and shows whether it can be trained."""
        module = copy_of(self._user_model).to(self.device)
        logits = self.logits(module)
        # Log-probabilities need no care, since the softmax of the loss leaves them as they are.
        if (logits >= 0).all() and ((logits.float().sum(1) - 1).abs() < _SUM_TOLERANCE).all():
            raise SettingsError("model returns probabilities: return logits or log-probabilities instead")
        for name, value in module.state_dict().items():
            if not isinstance(value, Tensor) or value.layout is not torch.strided:
                raise SettingsError(f"model's state must be dense tensors to be saved, and {name} is not")
            if is_lazy(value):
                raise SettingsError(f"model's lazy {name} has no size yet, as evaluation does not use it")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise SettingsError("model has no parameters to train")
        return module

    def _forward(self, model: nn.Module, shown: Tensor | None) -> Tensor:
        dtypes = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        self._x = self._x.to(next(dtypes, self._x.dtype))
        inputs, weights = {"x": self._x, "edge_index": self._edge_index}, {}
        if self._weights is not None and _takes_weights(model):
            weights = {"edge_weight": self._weights.to(self._x.dtype, copy=True)}
        writes = {name: count_writes(tensor) for name, tensor in inputs.items()}
        out = model(*inputs.values(), **weights)
        for name, tensor in inputs.items():
            if count_writes(tensor) != writes[name]:
                raise SettingsError(
                    f"model changes its input {name} in place, so each epoch would get other data: "
                    f"leave out inplace=True, or work on {name}.clone()"
                )
        if not isinstance(out, Tensor) or out.shape != self._shape or not out.is_floating_point():
            got = (
                f"{out.dtype} of shape {tuple(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
            )
            raise SettingsError(
                f"model must return logits of shape {self._shape}, a row for each node and a column for each "
                f"class, got {got}"
            )
        return out


def _takes_weights(module: nn.Module) -> bool:
    with suppress(ValueError):  # A compiled function may have no signature.
        return "edge_weight" in inspect.signature(module.forward).parameters
    return False
