"""The graphs of the suite: generated ones, public ones from a folder, and the user's own files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from fastfagcn.data import Dataset, generate, load_dataset
from fastfagcn.data.edges import both_directions


def _sampled_edges(num_nodes: int, num_edges: int, *, seed: int, device: str, directed: bool) -> Tensor:
    """The shape of a neighbour sample, which is always directed: the first nodes have ten sources each."""
    edge_index = generate.uniform_edges(num_nodes, num_edges, seed=seed, device=device, directed=True)
    edge_index[1] = torch.arange(num_edges, device=device) // 10
    return edge_index


# Generator, nodes and directed edges. The large sizes are those of ogbn-arxiv, Reddit and ogbn-products.
GENERATED: dict[str, tuple[Callable[..., Tensor], int, int]] = {
    "uniform": (generate.uniform_edges, 20_000, 300_000),
    "skewed": (generate.skewed_edges, 20_000, 300_000),
    "communities": (generate.community_edges, 20_000, 300_000),
    "skewed-10k": (generate.skewed_edges, 1_000, 10_000),
    "skewed-100k": (generate.skewed_edges, 10_000, 100_000),
    "skewed-1M": (generate.skewed_edges, 100_000, 1_000_000),
    "skewed-10M": (generate.skewed_edges, 1_000_000, 10_000_000),
    "sampled-10k": (_sampled_edges, 5_000, 10_000),
    "sampled-100k": (_sampled_edges, 50_000, 100_000),
    "sampled-1M": (_sampled_edges, 500_000, 1_000_000),
    "arxiv-like": (generate.skewed_edges, 169_343, 2_315_598),
    "arxiv-uniform": (generate.uniform_edges, 169_343, 2_315_598),
    "arxiv-communities": (generate.community_edges, 169_343, 2_315_598),
    "reddit-like": (generate.skewed_edges, 232_965, 114_615_892),
    "products-like": (generate.skewed_edges, 2_449_029, 123_718_280),
    "products-communities": (generate.community_edges, 2_449_029, 123_718_280),
}
BATCHES = {"batch-of-1": 1, "batch-of-32": 32, "batch-of-1024": 1024}
PUBLIC = (
    "actor",
    "chameleon",
    "citeseer",
    "cnr_2000",
    "cora",
    "fb100_cornell5",
    "minesweeper",
    "photo",
    "pubmed",
    "squirrel",
    "texas",
    "tolokers",
)
HUGE = tuple(name for name, (_, _, edges) in GENERATED.items() if edges > 10**8)


@dataclass(frozen=True, eq=False)
class Edges:
    edge_index: Tensor
    num_nodes: int


def is_generated(name: str) -> bool:
    return name in GENERATED or name in BATCHES


def public_file(name: str, data_folder: Path) -> Path:
    return data_folder / f"{name}.npz"


@lru_cache(maxsize=1)
def read(name: str, data_folder: Path, tables: str | None) -> Dataset | None:
    """A public graph or the user's own, or None for a generated one."""
    if is_generated(name):
        return None
    source = public_file(name, data_folder) if name in PUBLIC else name
    return load_dataset(source, **json.loads(tables or "{}"))


def generated_edges(name: str, device: str, *, seed: int = 0, directed: bool = False) -> Edges:
    if name in BATCHES:
        return Edges(*generate.small_graph_batch(BATCHES[name], seed=seed, device=device))
    generator, num_nodes, num_edges = GENERATED[name]
    return Edges(generator(num_nodes, num_edges, seed=seed, device=device, directed=directed), num_nodes)


def edges_of_dataset(name: str, dataset: Dataset, device: str) -> Edges:
    """Public graphs are made undirected, as FAGCN trains on them. The user's stay as they are."""
    pairs = both_directions(dataset.edge_index, dataset.num_nodes) if name in PUBLIC else dataset.edge_index
    return Edges(torch.as_tensor(pairs).to(device, torch.int64), dataset.num_nodes)
