"""The ROC AUC with which a graph autoencoder predicts links, trained on all pairs or on sampled negatives."""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fastfagcn as ff
from fastfagcn.data import load_dataset
from fastfagcn.nn.gcn import GCN
from fastfagcn.sampling.model_input import model_input
from fastfagcn.training.engines.inputs import features_of
from fastfagcn.training.metrics import roc_auc
from fastfagcn.training.ranks import choose_device

from ..options import add_device_and_data, patterns
from .tables import format_score, markdown_table

# The settings of Kipf and Welling 2016. Only the epoch is chosen, by validation.
HIDDEN, WIDTH, LEARNING_RATE, EPOCHS = 32, 16, 0.01, 200
VALIDATION_SHARE, TEST_SHARE = 0.05, 0.10


class Split(NamedTuple):
    """Pairs (j, i) with j < i. The first half of each held-out part are edges, and the second are not."""

    train: Tensor
    validation: Tensor
    test: Tensor


def draw_non_edges(edge_index: Tensor, num_nodes: int, count: int) -> Tensor:
    """Different pairs (j, i) with j < i that are not in `edge_index`, which must have all of that kind."""
    known, keys = edge_index[0] * num_nodes + edge_index[1], edge_index.new_empty(0)
    if count > math.comb(num_nodes, 2) - len(known):
        raise ValueError(f"the graph has fewer than {count} pairs that are not edges")
    while len(keys) < count:
        low, high = torch.randint(num_nodes, (2, 2 * count), device=keys.device).sort(dim=0).values
        drawn = (low * num_nodes + high)[low < high]
        keys = torch.cat([keys, drawn[~torch.isin(drawn, known)]]).unique()
    keys = keys[torch.randperm(len(keys), device=keys.device)[:count]]
    return torch.stack([keys // num_nodes, keys % num_nodes])


def split_edges(edge_index: Tensor, num_nodes: int) -> Split:
    edges = ff.Graph.undirected(edge_index, num_nodes).edge_index
    edges = edges[:, edges[0] < edges[1]]
    sizes = [int(share * edges.shape[1]) for share in (VALIDATION_SHARE, TEST_SHARE)]
    shuffled = edges[:, torch.randperm(edges.shape[1], device=edges.device)]
    *held_out, train = shuffled.split([*sizes, edges.shape[1] - sum(sizes)], dim=1)
    non_edges = draw_non_edges(edges, num_nodes, sum(sizes)).split(sizes, dim=1)
    return Split(train, *(torch.cat(halves, dim=1) for halves in zip(held_out, non_edges, strict=True)))


def _logits(z: Tensor, pairs: Tensor) -> Tensor:
    return (z.index_select(0, pairs[0]) * z.index_select(0, pairs[1])).sum(dim=1)


def _all_pairs(z: Tensor, graph: ff.Graph, train: Tensor, is_balanced: bool) -> Tensor:
    return ff.gram_bce_loss(z, graph, len(z) ** 2 / graph.num_edges - 1 if is_balanced else 1.0)


def _sampled(z: Tensor, graph: ff.Graph, train: Tensor) -> Tensor:
    """As many negatives as directed training edges, drawn anew. Like the other losses, it knows no others."""
    negatives = draw_non_edges(train, len(z), 2 * train.shape[1])
    return functional.softplus(-_logits(z, train)).mean() + functional.softplus(_logits(z, negatives)).mean()


LOSSES: dict[str, Callable[[Tensor, ff.Graph, Tensor], Tensor]] = {
    "all pairs, balanced": partial(_all_pairs, is_balanced=True),
    "all pairs, pos_weight=1": partial(_all_pairs, is_balanced=False),
    "sampled negatives": _sampled,
}


def _score(z: Tensor, pairs: Tensor) -> float:
    logits, count = _logits(z, pairs), pairs.shape[1]
    is_edge = torch.arange(count, device=z.device) < count // 2
    return roc_auc(torch.stack([torch.zeros_like(logits), logits], dim=1), is_edge.long()).item()


def run(x: Any, edge_index: Tensor, loss: str, seed: int, epochs: int) -> dict[str, float]:
    """The scores at the best validation epoch. A seed gives every loss the same split and first weights."""
    torch.manual_seed(seed)
    split = split_edges(edge_index, x.shape[0])
    model = GCN(x.shape[1], HIDDEN, WIDTH, dropout=0.0).to(edge_index.device)
    graph = model.prepare(split.train, x.shape[0])  # in both directions, with loops
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    best, kept = -math.inf, torch.empty(0)
    for _ in range(epochs):
        z = model(x, graph)
        if (score := _score(z.detach(), split.validation)) > best:
            best, kept = score, z.detach()
        optimizer.zero_grad()
        LOSSES[loss](z, graph, split.train).backward()
        optimizer.step()
    return {"val": best, "test": _score(kept, split.test)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy.autoencoder", description=__doc__)
    add = parser.add_argument
    add("--graph", type=patterns, default=["cora", "citeseer"], metavar="NAME,...", help="these graphs")
    add("--runs", type=int, default=10, metavar="N", help="splits behind each figure (default: 10)")
    add("--epochs", type=int, default=EPOCHS, metavar="N", help=f"default: {EPOCHS}")
    add_device_and_data(add)
    options = parser.parse_args(argv)
    if min(options.runs, options.epochs) < 1:
        parser.error("--runs and --epochs must be at least 1")
    for name in options.graph:
        if not (options.data / f"{name}.npz").exists():
            parser.error(f"{options.data} has no {name}.npz; give --data or set FASTFAGCN_DATA")
    device, rows = choose_device(options.device), []
    for name in options.graph:
        dataset = load_dataset(options.data / f"{name}.npz")
        x, edge_index = model_input(features_of(dataset), device), torch.from_numpy(dataset.edge_index)
        rows.append([name])
        for loss in LOSSES:
            records = [
                run(x, edge_index.to(device), loss, seed, options.epochs) for seed in range(options.runs)
            ]
            rows[-1].append(format_score(records, options.runs))
    print(markdown_table(["ROC AUC", *LOSSES], rows))


if __name__ == "__main__":
    main()
