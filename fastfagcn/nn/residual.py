"""FAGCN's gate in a residual network that can read known labels."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastfagcn.checks import check_vector
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.directions import Directions
from fastfagcn.nn.features import SparseFeatures, dropout_linear
from fastfagcn.nn.layered import LayeredModel
from fastfagcn.nn.model_graph import check_prepared
from fastfagcn.nn.node_inputs import check_labels, embed_labels
from fastfagcn.nn.steps import Propagate, run_layers
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.fa_coefficients import fa_coefficients
from fastfagcn.ops.feature_dropout import dropout, relu_dropout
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

    Edges count in both directions alike, unless the model is `directed`. Each layer then takes two means,
    with a W of their own: one over the nodes that link to i, and one over those that i links to. The first
    layer also reads the two degrees.

    With `label_input`, `forward` also takes `labels`: a class for each node, or -1 to hide it. Take the loss
    only on nodes whose label is hidden, and hide all labels in some steps if it is to work without any.

    >>> model = ResidualFAGCN(8, 16, 3, label_input=True)
    >>> graph = model.prepare(torch.tensor([[0, 1], [1, 2]]), 4)
    >>> model(torch.randn(4, 8), graph, labels=torch.tensor([2, -1, 0, -1])).shape
    torch.Size([4, 3])
    """

    self_loops = False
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
        directed: bool = False,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, num_layers, dropout)
        self.gate, self.label_input, self.directed = gate, label_input, directed
        self.normalize = False if directed else "mean"  # `Directions` takes its own means.
        self.encoder = nn.Linear(in_channels, hidden_channels)
        self.degree_encoder = nn.Linear(1, hidden_channels, bias=False)
        self.direction_encoder = nn.Linear(2, hidden_channels, bias=False) if directed else None
        self.label_rows = nn.Parameter(torch.empty(out_channels, hidden_channels)) if label_input else None
        self.blocks = nn.ModuleList(_Block(hidden_channels, gate, directed) for _ in range(num_layers))
        self.decoder = nn.Linear(hidden_channels, out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for linear in filter(None, (self.encoder, self.degree_encoder, self.direction_encoder, self.decoder)):
            linear.reset_parameters()
        for layer in range(self.num_layers):
            self._block(layer).reset_parameters()
        if self.label_rows is not None:
            nn.init.normal_(self.label_rows, std=_LABEL_SPREAD)

    def prepare(self, edge_index: Tensor, num_nodes: int, edge_weight: Tensor | None = None) -> Any:
        """As for `FAGCN`. For a `directed` model the result is `Directions`, in which nothing is merged."""
        if not self.directed:
            return super().prepare(edge_index, num_nodes, edge_weight)
        directions = Directions.of_edges(edge_index, num_nodes, edge_weight)
        for graph in (directions.along, directions.against):
            graph.tune(self.hidden_channels, self.encoder.weight.dtype)
        return directions

    def forward(
        self, x: Tensor | SparseFeatures, graph: Graph | Directions | Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """Logits (n, out_channels) from features, a prepared graph or an `edge_index`, and known labels."""
        return self.classify(self._run_layers(self.propagate, x, graph, labels))

    def embed(
        self, x: Tensor | SparseFeatures, degrees: Tensor | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """z, and a last column that is 1 if labels are shown, which tells the norms what to expect.

        `degrees` counts each node's neighbours in the whole graph.
        """
        if degrees is None:
            raise ValueError("ResidualFAGCN needs its nodes' degrees, and cannot be divided among ranks")
        z = dropout_linear(x, self.encoder, 0.0)
        check_vector("degrees", degrees, len(z), z.device, "node")
        z = z + self.degree_encoder(degrees.to(self.encoder.weight.dtype).log1p().unsqueeze(1))
        shows_labels = z.new_full((), labels is not None)
        if labels is not None:
            check_labels(self, labels, len(z), z.device)
            assert self.label_rows is not None
            z = z + embed_labels(labels, self.label_rows).to(z.dtype)
            if self.training:
                shows_labels *= (labels >= 0).any()
        return torch.cat([dropout(z, self._dropout_now), shows_labels.expand(len(z), 1)], 1)

    def propagate(self, layer: int, h: Tensor, h0: Tensor, graph: Graph | Directions) -> Tensor:
        h = self._hidden_rows(layer, h)
        own = h if graph.num_targets == len(h) else h[: graph.num_targets]
        if self.direction_encoder is not None:
            graph = graph if isinstance(graph, Directions) else Directions.of_signed(graph)
            if layer == 0:
                own = own + self.direction_encoder(graph.degrees.to(self.encoder.weight.dtype).log1p())
        # `embed` put the same flag in every row. Summing the first row reads it, and gives 0 for no rows.
        shows_labels = h0.detach()[:1, -1].sum(0, keepdim=True).long()
        return self._block(layer)(h, own, graph, shows_labels, self._dropout_now)

    def classify(self, h: Tensor) -> Tensor:
        return self.decoder(h)

    def coefficients(
        self, x: Tensor | SparseFeatures, graph: Graph | Directions | Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """The signed gates (num_layers, E), aligned with the prepared graph's `edge_index`."""
        if not self.gate:
            raise ValueError("a model made with gate=False has no coefficients")

        def gates(layer: int, h: Tensor, graph: Graph | Directions) -> Tensor:
            block = self._block(layer)
            sent = block.messages(self._hidden_rows(layer, h), graph)
            return torch.cat([fa_coefficients(*each, block.scaled_gate(), block.gate_bias) for each in sent])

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
        graph: Any,
        labels: Tensor | None = None,
    ) -> Tensor:
        if not isinstance(x, (Tensor, SparseFeatures)):
            raise TypeError(f"x must be a tensor or SparseFeatures, got {type(x).__name__}")
        if not self.directed:
            graph = self._own_graph(graph, x.shape[0])
            degrees = graph.incoming.offsets.diff()
        else:
            graph = self.prepare(graph, x.shape[0]) if isinstance(graph, Tensor) else graph
            is_suited = isinstance(graph, Directions)
            check_prepared(graph.along if is_suited else graph, x.shape[0], type(self).__name__, is_suited)
            degrees = graph.along.incoming.offsets.diff() + graph.against.incoming.offsets.diff()
        return run_layers(propagate, self.embed(x, degrees, labels), [graph] * self.num_layers)

    @staticmethod
    def _hidden_rows(layer: int, h: Tensor) -> Tensor:
        """z. The first layer's input comes from `embed`, and so has one more column."""
        return h if layer else h[:, :-1].contiguous()

    def _block(self, layer: int) -> "_Block":
        block = self.blocks[layer]
        assert isinstance(block, _Block)
        return block

    def extra_repr(self) -> str:
        return (
            f"dropout={self.dropout}, gate={self.gate}, label_input={self.label_input}"
            + ", directed" * self.directed
        )


class _Block(nn.Module):
    """Shown labels shift every hidden unit, so the norm keeps running statistics both with and without."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, has_gate: bool, directed: bool) -> None:
        super().__init__()
        self.values, self.root = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.values_against = nn.Linear(width, width, bias=False) if directed else None
        self.has_gate, self.momentum = has_gate, _MOMENTUM
        if has_gate:
            self.gate, self.gate_bias = nn.Parameter(torch.empty(2, width)), nn.Parameter(torch.empty(1))
        self.norm_weight, self.norm_bias = (nn.Parameter(torch.empty(width)) for _ in range(2))
        self.register_buffer("running_mean", torch.empty(2, width))
        self.register_buffer("running_var", torch.empty(2, width))

    def reset_parameters(self) -> None:
        for linear in filter(None, (self.values, self.root, self.values_against)):
            linear.reset_parameters()
        if self.has_gate:  # It starts near a plain mean, and learns where to differ.
            nn.init.normal_(self.gate, std=_GATE_SPREAD)
            nn.init.ones_(self.gate_bias)
        for ones, zeros in ((self.norm_weight, self.norm_bias), (self.running_var, self.running_mean)):
            nn.init.ones_(ones)
            nn.init.zeros_(zeros)

    def scaled_gate(self) -> Tensor:
        """Adam moves all entries at one pace, which would saturate the tanh within a few steps."""
        return self.gate * self.gate.shape[1] ** -0.5

    def messages(self, h: Tensor, graph: Any) -> list[tuple[Tensor, Graph]]:
        """For each direction that is heard, what the nodes send and the graph that carries it."""
        if self.values_against is None:
            return [(self.values(h), graph)]
        return [(self.values(h), graph.along), (self.values_against(h), graph.against)]

    def forward(
        self, h: Tensor, own: Tensor, graph: Graph | Directions, statistics_row: Tensor, dropout: float
    ) -> Tensor:
        """`h` has a row for each node, and `own` those of the targets.

        `statistics_row` picks the running statistics: 1 if labels are shown, and otherwise 0.
        """
        sent, update = self.messages(h, graph), self.root(own)
        for values, edges in sent:
            if self.has_gate:
                update = fa_aggregate(values, edges, self.scaled_gate(), self.gate_bias, update, 1.0)
            else:
                update = spmm(values, edges) + update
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
