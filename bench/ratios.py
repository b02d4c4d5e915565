"""Speed-ups drawn from saved results."""

from .cases import OURS, Case, role_of
from .results import MEASURED, Result, Run

Row = dict[str, Result]
Group = dict[Case, Row]

# The groups in the order of a report. Others follow in the order in which they ran.
TITLES = {
    "layer": "One layer, forward and backward",
    "dropout": "One layer, forward and backward, dropout 0.5",
    "forward": "One layer, forward alone",
    "bfloat16": "One layer in bfloat16",
    "structures": "One layer on other kinds of graph",
    "widths": "One layer at other widths",
    "scaling": "One layer on growing graphs",
    "odd-widths": "Odd widths beside the next multiple of 8",
    "directed": "A directed graph beside an undirected one",
    "locality": "The visiting order on and off",
    "heads": "`gated_aggregate` with tanh, forward and backward",
    "softmax": "`gated_aggregate` with the softmax",
    "edge-term": "`gated_aggregate` with tanh and a trained term for each edge",
    "batches": "Batch dimensions beside one block-diagonal graph",
    "drop-in": "`FAConv` with default arguments, the same graph on every call",
    "new-graph": "`FAConv` with default arguments, a new graph on every call",
    "gcn": "`GCNConv`, the same graph on every call",
    "gcn-new-graph": "`GCNConv`, a new graph on every call",
    "gat": "`GATConv` with four heads, the same graph on every call",
    "gat-new-graph": "`GATConv` with four heads, a new graph on every call",
    "appnp": "`APPNP` with ten steps, the same graph on every call",
    "appnp-new-graph": "`APPNP` with ten steps, a new graph on every call",
    "training": "A training step of FAGCN",
    "steps": "A training step of FAGCN without dropout, by depth",
    "residual-training": "A training step of the residual model",
    "pyg-models": "A training step of PyG models, with and without `accelerate`",
    "accelerate": "A training step of twelve models as users write them, with and without `accelerate`",
    "accelerate-stream": "The same on a stream of batches of 32 small graphs",
    "accelerate-tiny": "The same on a stream of single small graphs",
    "baseline-training": "A training step of GCN, GAT and APPNP",
    "sata-training": "A training step of GNN-SATA",
    "inference": "Inference with FAGCN",
    "spmm-forward": "`spmm` beside `embedding_bag`, forward alone",
    "spmm": "`spmm` beside `embedding_bag`, forward and backward",
    "ops": "The other sparse operations, forward and backward",
    "tiny": "A call on a tiny graph beside an empty `autograd.Function`",
    "preparation": "Preparing a graph",
    "all-pairs": "`pairwise_matmul`, forward and backward",
    "all-pairs-growth": "`pairwise_matmul` on growing inputs",
    "pair-losses": "The all-pairs losses, forward and backward",
    "pair-losses-growth": "The all-pairs losses on growing inputs",
    "gram-residual": "The Gram residual with no link, forward and backward",
    "sata-growth": "A training step of GNN-SATA on growing graphs",
    "sata-drawn": "A training step of GNN-SATA with drawn pairs",
    "sampling": "Sampling neighbours",
    "loader": "A batch from `fastfagcn.loader`, with its features",
    "loader-training": "Loading a batch and training `GraphSAGE` on it, with and without both switches",
    "reading": "Reading an edge list",
    "machine": "The machine's limits",
}
# Every group that times a layer's forward and backward, without dropout, against peers.
LAYER_GROUPS = ("layer", "bfloat16", "structures", "widths", "scaling")


def groups_of(run: Run) -> dict[str, Group]:
    groups: dict[str, Group] = {name: {} for name in TITLES}
    # Smaller graphs first. Cases that tie, such as those without a graph, stay in the order they ran.
    for case, row in sorted(run.cases.items(), key=lambda item: edges_of(item[1])):
        groups.setdefault(case.group, {})[case] = row
    return {name: group for name, group in groups.items() if group}


def edges_of(row: Row) -> int:
    return max(result.edges or 0 for result in row.values())


def contenders_of(group: Group) -> list[str]:
    names = dict.fromkeys(peer for row in group.values() for peer in row)
    return sorted(names, key=lambda peer: ("ours", "variant", "peer", "limit").index(role_of(peer)))


def seconds_of(row: Row, peer: str | None) -> float | None:
    return row[peer].seconds if peer in row and row[peer].status == MEASURED else None


def fastest_peer(row: Row) -> str | None:
    timed = [peer for peer in row if role_of(peer) == "peer" and seconds_of(row, peer)]
    return min(timed, key=lambda peer: row[peer].seconds, default=None)


def time_ratio(row: Row, peer: str | None) -> float | None:
    """The time of `peer` over ours, if both were measured."""
    theirs, ours = seconds_of(row, peer), seconds_of(row, OURS)
    return theirs / ours if theirs and ours else None


def speed_up(row: Row) -> float | None:
    return time_ratio(row, fastest_peer(row))
