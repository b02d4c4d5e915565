"""The baseline that ignores the graph."""

from torch import Tensor

from fastfagcn.graph.conventions import Normalization
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.stack import LayerStack


class MLP(LayerStack):
    """A perceptron of `num_layers` linear maps: GCN without the edges. It takes any graph, and reads none.

    >>> import torch
    >>> MLP(8, 16, 3)(torch.randn(4, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([4, 3])
    """

    self_loops = normalize = reads_edges = False

    def aggregate(self, layer: int, h: Tensor, graph: Graph) -> Tensor:
        return h[: graph.num_targets]

    @staticmethod
    def _build_graph(edge_index: Tensor, num_nodes: int, self_loops: bool, normalize: Normalization) -> Graph:
        return Graph(edge_index.new_empty(2, 0), num_nodes, None, self_loops, normalize)
