"""FAGCN's gate in a residual network that can read known labels."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastfagcn.checks import check_vector
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures, dropout_linear
from fastfagcn.nn.layered import LayeredModel
from fastfagcn.nn.node_inputs import check_labels, embed_labels
from fastfagcn.nn.steps import Propagate, run_layers
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.fa_coefficients import fa_coefficients
from fastfagcn.ops.feature_dropout import feature_dropout, relu_dropout
from fastfagcn.ops.sparse_products import spmm

# An epoch on the full graph is a single step, so the running statistics must follow quickly.
_MOMENTUM = 0.3
# The statistics of fewer rows, as in an epoch's last mini-batch, are mostly noise. The running ones serve.
_LEAST_ROWS = 16
_LABEL_SPREAD, _GATE_SPREAD = 0.5, 0.01


class ResidualFAGCN(LayeredModel):
    """A deeper FAGCN for graphs with many labels and features of any kind.

        z = dropout(W₀ x + u · log(1 + degree) + the embedding of the node's label, if it is shown)
        z ← z + dropout(relu(BatchNorm(R z_i + mean_{j→i} tanh(gᵀ[v_i ‖ v_j] / √width + bias) · v_j)))

    with v = W z, and a linear map gives the logits. Without `gate`, the tanh is left out.

    With `label_input`, `forward` also takes `labels`: a class for each node, or -1 to hide it. Take the loss
    only on nodes whose label is hidden, and hide all labels in some steps if it is to work without any.

    >>> model = ResidualFAGCN(8, 16, 3, label_input=True)
    >>> graph = model.prepare(torch.tensor([[0, 1], [1, 2]]), 4)
    >>> model(torch.randn(4, 8), graph, labels=torch.tensor([2, -1, 0, -1])).shape
    torch.Size([4, 3])
    """

    self_loops = False
    normalize = "mean"
    reads_degrees = True

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 4,
        dropout: float = 0.15,
        *,
        gate: bool = True,
        label_input: bool = False,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, num_layers, dropout)
        self.gate, self.label_input = gate, label_input
        self.encoder = nn.Linear(in_channels, hidden_channels)
        self.degree_encoder = nn.Linear(1, hidden_channels, bias=False)
        self.label_rows = nn.Parameter(torch.empty(out_channels, hidden_channels)) if label_input else None
        self.blocks = nn.ModuleList(_Block(hidden_channels, gate) for _ in range(num_layers))
        self.decoder = nn.Linear(hidden_channels, out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for linear in (self.encoder, self.degree_encoder, self.decoder):
            linear.reset_parameters()
        for layer in range(self.num_layers):
            self._block(layer).reset_parameters()
        if self.label_rows is not None:
            nn.init.normal_(self.label_rows, std=_LABEL_SPREAD)

    def forward(
        self, x: Tensor | SparseFeatures, graph: Graph | Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """Logits (n, out_channels) from features, a prepared graph or an `edge_index`, and known labels."""
        return self.classify(self._run_layers(self.propagate, x, graph, labels))

    def embed(
        self, x: Tensor | SparseFeatures, degrees: Tensor | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """`degrees` counts each node's neighbours in the whole graph."""
        if degrees is None:
            raise ValueError("ResidualFAGCN needs its nodes' degrees, and cannot be divided among ranks")
        z = dropout_linear(x, self.encoder, 0.0)
        check_vector("degrees", degrees, len(z), z.device, "node")
        z = z + self.degree_encoder(degrees.to(self.encoder.weight.dtype).log1p().unsqueeze(1))
        # The layers that follow take their running statistics from row 1 if labels are shown, else row 0.
        self._statistics_row = z.new_full((1,), labels is not None, dtype=torch.int64)
        if labels is not None:
            check_labels(self, labels, len(z), z.device)
            assert self.label_rows is not None
            z = z + embed_labels(labels, self.label_rows).to(z.dtype)
            if self.training:
                self._statistics_row *= (labels >= 0).any()
        return feature_dropout(z, self._dropout_now)

    def propagate(self, layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
        own = h if graph.num_targets == len(h) else h[: graph.num_targets]
        return self._block(layer)(h, own, graph, self._statistics_row, self._dropout_now)

    def classify(self, h: Tensor) -> Tensor:
        return self.decoder(h)

    def coefficients(
        self, x: Tensor | SparseFeatures, graph: Graph | Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """The signed gates (num_layers, E), aligned with the prepared graph's `edge_index`."""
        if not self.gate:
            raise ValueError("a model made with gate=False has no coefficients")

        def gates(layer: int, h: Tensor, graph: Graph) -> Tensor:
            block = self._block(layer)
            return fa_coefficients(block.values(h), graph, block.scaled_gate(), block.gate_bias)

        return self._read_layers(x, graph, gates, labels)

    @torch.no_grad()
    def settle_statistics(self, passes: Iterable[Callable[[], object]]) -> None:
        """Measure the norms' running statistics anew, as the mean over these forward passes without dropout.

        Do so without labels after a training that seldom hid them all, as those statistics lag far behind.
        """
        blocks = [self._block(layer) for layer in range(self.num_layers)]
        was_training, dropout, self.dropout = self.training, self.dropout, 0.0
        self.train()
        try:
            for count, forward in enumerate(passes, start=1):
                for block in blocks:
                    block.momentum = 1 / count
                forward()
        finally:
            self.train(was_training)
            self.dropout = dropout
            for block in blocks:
                block.momentum = _MOMENTUM

    def _run_layers(
        self,
        propagate: Propagate,
        x: Tensor | SparseFeatures,
        graph: Graph | Tensor,
        labels: Tensor | None = None,
    ) -> Tensor:
        if not isinstance(x, (Tensor, SparseFeatures)):
            raise TypeError(f"x must be a tensor or SparseFeatures, got {type(x).__name__}")
        graph = self._own_graph(graph, x.shape[0])
        h0 = self.embed(x, graph.incoming.offsets.diff(), labels)
        return run_layers(propagate, h0, [graph] * self.num_layers)

    def _block(self, layer: int) -> "_Block":
        block = self.blocks[layer]
        assert isinstance(block, _Block)
        return block

    def extra_repr(self) -> str:
        return f"dropout={self.dropout}, gate={self.gate}, label_input={self.label_input}"


class _Block(nn.Module):
    """Shown labels shift every hidden unit, so the norm keeps running statistics both with and without."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, has_gate: bool) -> None:
        super().__init__()
        self.values, self.root = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.has_gate, self.momentum = has_gate, _MOMENTUM
        if has_gate:
            self.gate, self.gate_bias = nn.Parameter(torch.empty(2, width)), nn.Parameter(torch.empty(1))
        self.norm_weight, self.norm_bias = (nn.Parameter(torch.empty(width)) for _ in range(2))
        self.register_buffer("running_mean", torch.empty(2, width))
        self.register_buffer("running_var", torch.empty(2, width))

    def reset_parameters(self) -> None:
        self.values.reset_parameters()
        self.root.reset_parameters()
        if self.has_gate:  # It starts near a plain mean, and learns where to differ.
            nn.init.normal_(self.gate, std=_GATE_SPREAD)
            nn.init.ones_(self.gate_bias)
        for ones, zeros in ((self.norm_weight, self.norm_bias), (self.running_var, self.running_mean)):
            nn.init.ones_(ones)
            nn.init.zeros_(zeros)

    def scaled_gate(self) -> Tensor:
        """Adam moves all entries at one pace, which would saturate the tanh within a few steps."""
        return self.gate * self.gate.shape[1] ** -0.5

    def forward(self, h: Tensor, own: Tensor, graph: Graph, statistics_row: Tensor, dropout: float) -> Tensor:
        """`h` has a row for each node, and `own` those of the targets."""
        values, root = self.values(h), self.root(own)
        if self.has_gate:
            update = fa_aggregate(values, graph, self.scaled_gate(), self.gate_bias, root, 1.0)
        else:
            update = spmm(values, graph) + root
        # The row is chosen on the device, so that a CUDA graph can hold the step.
        mean, var = (
            both.index_select(0, statistics_row)[0] for both in (self.running_mean, self.running_var)
        )
        measures = self.training and len(own) >= _LEAST_ROWS
        out = self._add_update(own, update, mean, var, measures, dropout)
        if measures:
            self.running_mean.index_copy_(0, statistics_row, mean[None])
            self.running_var.index_copy_(0, statistics_row, var[None])
        return out

    def _add_update(
        self, own: Tensor, update: Tensor, mean: Tensor, var: Tensor, measures: bool, dropout: float
    ) -> Tensor:
        """If it `measures`, the norm takes the statistics of `update`, and moves `mean` and `var` to them."""
        update = F.batch_norm(update, mean, var, self.norm_weight, self.norm_bias, measures, self.momentum)
        return relu_dropout(update, dropout, own)
