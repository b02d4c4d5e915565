"""The table of models: all that the trainer knows about any one of them.

To add a model, write its class in nn/ and give it a row here. This file does not import torch, because the
command line's help is made from it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NamedTuple

# The row of a module that the user passes to `train`.
CUSTOM = "custom"
# Not a row: it stands for a choice among some of them.
AUTO = "auto"


def setting(default: Any, text: str, *, kind: type | None = None, **rules: Any) -> Any:
    """A field of `Settings`.

    `rules` may hold `choices`, the bounds `least` and `most`, and what a model `needs` in order to use the
    setting, as the name of a flag of its `ModelKind`.
    """
    return field(default=default, metadata={"help": text, "kind": kind or type(default), **rules})


class Footprint(NamedTuple):
    """What a training step holds. The counts are fitted to measured peaks.

    Attributes:
        hidden_tensors, class_tensors: Tensors of shape (nodes, hidden), and of shape (nodes, classes).
        graphs: Memory for the edges, in multiples of one prepared graph.
        class_layers: How many layers gather rows as wide as the classes, rather than hidden ones.
    """

    hidden_tensors: int
    class_tensors: int = 3
    graphs: int = 1
    class_layers: int = 0


class EdgeValues(NamedTuple):
    """What a model learns about each edge, for `explain`.

    Attributes:
        column: The values' name in the table of edges.
        lowest: They lie between this and 1.
        title, axis: Of their histograms.
        by_layer: Whether the model has `coefficients` for each layer. Otherwise it has a `learned_graph`.
    """

    column: str
    lowest: float
    title: str
    axis: str
    by_layer: bool = True


@dataclass(frozen=True)
class ModelKind:
    """A row of the table. Its functions take the `Settings`.

    Attributes:
        constructor: Where the class is, or None if the user builds the model. It is called with the three
            widths, `num_layers`, `dropout`, and the model's own settings by name.
        footprint: For the memory estimate.
        defaults: Its defaults for the common settings, where they differ.
        settings: Its own settings, which become options of the command line. Rows may share one.
        conflict: What is wrong with a combination of settings, or None.
        can_recompute: Whether it takes `recompute`.
        is_layered: Whether it is a `LayeredModel`, which can be sampled.
        has_batch_norm: Whether a node's row depends on the statistics of all rows, which ranks do not share.
        ignores_weights: Whether it cannot use the edges' weights.
        direction: How it reads an edge's direction, in words. None if it reads no edges.
        reads_labels: Whether it takes known labels as input.
        edge_values: What it learns about single edges, if anything, unless it `lacks_gates`.
        linear_with: If time is quadratic in the nodes, settings that make it linear, the best first.
        has_node_table: Whether it trains a row for each node. It is then given `num_nodes`.
    """

    constructor: str | None
    footprint: Callable[[Any], Footprint]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    conflict: Callable[[Any], str | None] = lambda settings: None
    can_recompute: bool = False
    is_layered: bool = False
    has_batch_norm: bool = False
    ignores_weights: bool = False
    direction: Callable[[Any], str | None] = lambda settings: "as undirected"
    reads_labels: Callable[[Any], bool] = lambda settings: False
    edge_values: EdgeValues | None = None
    lacks_gates: Callable[[Any], bool] = lambda settings: False
    linear_with: Callable[[Any], Mapping[str, Any]] = lambda settings: {}
    has_node_table: Callable[[Any], bool] = lambda settings: False

    @property
    def is_built_in(self) -> bool:
        return self.constructor is not None

    @property
    def is_divisible(self) -> bool:
        """Whether it runs under torchrun."""
        return self.is_layered and not self.has_batch_norm

    @property
    def model_type(self) -> Any:
        assert self.constructor is not None
        return resolve_name(self.constructor)


_SIGNED_GATES = EdgeValues(
    "coefficient", -1, "signed edge coefficients", "← sharpens    coefficient    smooths →"
)

MODELS = {
    "fagcn": ModelKind(
        "fastfagcn.nn.fagcn:FAGCN",
        footprint=lambda s: Footprint(7 + s.layers if s.recompute else 6 + 2 * s.layers),
        settings={"eps": setting(0.3, "weight of the first embedding in each layer")},
        can_recompute=True,
        is_layered=True,
        edge_values=_SIGNED_GATES,
    ),
    "residual": ModelKind(
        "fastfagcn.nn.residual:ResidualFAGCN",
        footprint=lambda s: Footprint(7 + (5 + s.directed) * s.layers),
        defaults={"layers": 4, "dropout": 0.15, "weight_decay": 0.0, "epochs": 200, "patience": 100},
        settings={
            "gate": setting(True, "weigh each neighbour by FAGCN's signed gate, and not all alike"),
            "label_input": setting(True, "show the model the training labels of other nodes"),
            "directed": setting(False, "hear apart the nodes that link to a node, and those it links to"),
        },
        is_layered=True,
        has_batch_norm=True,
        direction=lambda s: "in each direction apart" if s.directed else "as undirected (see --directed)",
        reads_labels=lambda s: s.label_input,
        edge_values=_SIGNED_GATES,
        lacks_gates=lambda s: not s.gate,
    ),
    "sata": ModelKind(
        "fastfagcn.nn.sata:SATA",
        footprint=lambda s: Footprint(10 + 13 * s.layers, graphs=1 + 2 * s.layers),
        defaults={"hidden": 64, "epochs": 200, "weight_decay": 5e-4},
        settings={
            "prune": setting(True, "weaken edges between dissimilar nodes"),
            "augment": setting(True, "add edges between similar nodes, in quadratic time"),
            "topology_start": setting(
                "features", "where the topology embedding starts", choices=("features", "table")
            ),
            "direction": setting(
                "undirected",
                "the way that messages flow along an edge",
                choices=("undirected", "source_to_target", "target_to_source"),
            ),
            "loop_weight": setting(1.0, "weight of a node's edge to itself", least=0),
            "topology_weight": setting(0.25, "share of the topology in a pair's score", least=0),
            "added_weight": setting(0.01, "factor on added edges", least=0, most=1),
            "threshold": setting(0.5, "score above which an edge is added", least=0),
            "step_size": setting(1.0, "size of the attribute update", least=0),
            "output_scale": setting(4.0, "factor on the classifier's input", least=0),
            "pairs_per_node": setting(
                None,
                "estimate the added edges from this many nodes, such as 1024, in linear time",
                kind=int,
                least=1,
            ),
        },
        ignores_weights=True,
        direction=lambda s: f"as {s.direction}",
        edge_values=EdgeValues("kept_weight", 0, "edges pruned and added", "kept weight", by_layer=False),
        linear_with=lambda s: (
            {"pairs_per_node": 1024, "augment": False}
            if s.augment and s.added_weight and s.layers > 1 and s.pairs_per_node is None
            else {}
        ),
        has_node_table=lambda s: s.topology_start == "table",
    ),
    "gcn": ModelKind(
        "fastfagcn.nn.gcn:GCN",
        footprint=lambda s: Footprint(3 * (s.layers - 1), class_tensors=4, class_layers=1),
        is_layered=True,
        # At its paper's width of 16, unscaled features can switch off nearly all hidden units.
        defaults={"hidden": 64, "weight_decay": 5e-4},
    ),
    "gat": ModelKind(
        "fastfagcn.nn.gat:GAT",
        footprint=lambda s: Footprint(5 * s.layers - 3, class_tensors=6, class_layers=1),
        is_layered=True,
        defaults={"hidden": 64, "dropout": 0.6, "lr": 0.005, "weight_decay": 5e-4},
        settings={"heads": setting(8, "attention heads, which share a hidden layer's width", least=1)},
        conflict=lambda s: (
            f"hidden must be a multiple of heads ({s.heads}), got {s.hidden}" if s.hidden % s.heads else None
        ),
        ignores_weights=True,
        edge_values=EdgeValues("attention", 0, "attention", "attention, mean of the heads"),
    ),
    "appnp": ModelKind(
        "fastfagcn.nn.appnp:APPNP",
        footprint=lambda s: Footprint(4, class_tensors=5, class_layers=s.layers),
        is_layered=True,
        defaults={"hidden": 64, "layers": 10, "weight_decay": 5e-4},
        settings={"alpha": setting(0.1, "share of the first prediction in each layer", least=0, most=1)},
    ),
    "mlp": ModelKind(
        "fastfagcn.nn.mlp:MLP",
        footprint=lambda s: Footprint(3 * (s.layers - 1), graphs=0),
        is_layered=True,
        ignores_weights=True,
        direction=lambda s: None,
        defaults={"hidden": 64, "weight_decay": 5e-4},
    ),
    CUSTOM: ModelKind(
        None,
        footprint=lambda s: Footprint(0),
        defaults={"weight_decay": 5e-4},
        direction=lambda s: "as given",
    ),
}
BUILT_IN = [name for name, kind in MODELS.items() if kind.is_built_in]


def build_model(settings: Any, num_nodes: int, num_features: int, num_classes: int) -> Any:
    """A freshly initialised model of the table, on the CPU. Nodes with no features get a constant one."""
    kind = settings.kind
    options = {name: getattr(settings, name) for name in kind.settings}
    if kind.can_recompute:
        options["recompute"] = settings.recompute
    if kind.has_node_table(settings):
        options["num_nodes"] = num_nodes
    widths = max(num_features, 1), settings.hidden, num_classes
    return kind.model_type(*widths, num_layers=settings.layers, dropout=settings.dropout, **options)
