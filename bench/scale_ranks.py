"""Memory per rank, and bytes exchanged per step, of full-graph training on CPUs with 1, 2 and 4 ranks.

    python -m bench.scale_ranks                                      # a quarter of ogbn-products' size
    python -m bench.scale_ranks --nodes 2400000 --edges 124000000    # its full size
    python -m bench.scale_ranks --data PREPARED_FOLDER

Each rank is a process on this machine that calls `fastfagcn.train`. Its memory is sampled from outside, and
counts the pages that are its own, beyond those that it held after its imports. Pages of the mapped data set
are left out: the ranks share them, and the system may drop them. Needs Linux.
"""

import argparse
import os
import re
import tempfile
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist

from fastfagcn.data import Dataset, save_dataset
from fastfagcn.data.generate import community_edges
from fastfagcn.training.epochs import Run
from fastfagcn.training.results import Progress
from fastfagcn.training.train import train

FEATURES, CLASSES = 100, 47
EPOCHS = 4
SAMPLE_SECONDS = 0.005
MIB = 2**20


class Report(Progress):
    """What the ranks tell the process that watches them. Steps are in lockstep, so rank 0 speaks for all."""

    def __init__(self, ranks: int) -> None:
        shared = get_context("spawn")
        self.baselines = shared.RawArray("q", ranks)
        self.epochs, self.traffic = shared.RawValue("q"), shared.RawValue("q")

    def note(self, text: str) -> None:
        if found := re.search(r"exchange ([\d,]+) bytes", text):
            self.traffic.value = int(found[1].replace(",", ""))

    def advanced(self, index: int, run: Run) -> None:
        self.epochs.value = len(run.history)


def own_bytes(process: psutil.Process) -> int:
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - memory.shared


def write_graph(folder: Path, nodes: int, edges: int) -> None:
    rng = np.random.default_rng(0)
    edge_index = community_edges(nodes, edges, dtype=torch.int32).numpy()
    x, y = rng.standard_normal((nodes, FEATURES), np.float32), rng.integers(CLASSES, size=nodes)
    save_dataset(Dataset("communities", edge_index, nodes, x, y), folder)


def train_rank(rank: int, ranks: int, store: Path, data: str, recompute: bool, report: Report) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=ranks)
    report.baselines[rank] = own_bytes(psutil.Process())
    train(data, model="fagcn", epochs=EPOCHS, recompute=recompute, device="cpu", progress=report)
    dist.destroy_process_group()


def measure(ranks: int, data: str, recompute: bool) -> tuple[int, int, int]:
    """The most that any rank held at any time, the same from the second epoch on, and the bytes of a step."""
    report, peaks, steady = Report(ranks), np.zeros(ranks, int), np.zeros(ranks, int)
    with tempfile.TemporaryDirectory() as folder:
        job = torch.multiprocessing.spawn(
            train_rank, (ranks, Path(folder, "store"), data, recompute, report), ranks, join=False
        )
        processes = [psutil.Process(pid) for pid in job.pids()]
        while not job.join(SAMPLE_SECONDS):
            held = [own_bytes(process) for process in processes]
            peaks = np.maximum(peaks, held)
            if 0 < report.epochs.value < EPOCHS:
                steady = np.maximum(steady, held)
    return max(peaks - report.baselines), max(steady - report.baselines), report.traffic.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="what `fastfagcn train` takes, in place of the generated graph")
    parser.add_argument("--nodes", type=int, default=600_000)
    parser.add_argument("--edges", type=int, default=31_000_000, help="80%% are inside communities of 2,000")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--recompute", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.data is None:
            write_graph(Path(folder, "graph"), options.nodes, options.edges)
        print("| ranks | peak, MiB per rank | steady, MiB per rank | exchanged, MiB per step |")
        print("|---:|---:|---:|---:|")
        for ranks in options.ranks:
            figures = measure(ranks, options.data or str(Path(folder, "graph")), options.recompute)
            print(f"| {ranks} |", *(f"{figure / MIB:,.0f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
