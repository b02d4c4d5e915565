"""Training at the size of ogbn-products and beyond, on generated graphs. Linux only.

    python -m bench.scale            full and capped; with a GPU, billion instead
    python -m bench.scale PART...    any of:

    full        peak memory and step time of `fastfagcn.train` at this size and a tenth of it, on the CPU
    capped      sampled training and `predict`, under an RLIMIT_DATA below the size of the feature file
    accuracy    sampled against full-graph FAGCN, GCN and GAT on pubmed and photo, with equally many steps
    billion     full-graph steps on 1 billion edges, on one GPU

Each measurement on the CPU is a new process, whose peak includes Python, torch and the data.
"""

import argparse
import json
import math
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch

import fastfagcn as ff
from fastfagcn.data import Dataset, Split, load_dataset, save_dataset
from fastfagcn.data.generate import skewed_edges
from fastfagcn.host_memory import format_bytes
from fastfagcn.sampling.model_input import as_tensor
from fastfagcn.training.epochs import Run
from fastfagcn.training.metrics import node_losses
from fastfagcn.training.optimizer import Optimizer
from fastfagcn.training.splits import split_of_run

from .agreement import assert_same
from .bare_gather import bare_gather
from .graphs import GENERATED
from .machine import describe_machine
from .memory import peak_bytes
from .options import add_device_and_data
from .timing import synchronized_clock, time_once

FEATURES, CLASSES, WIDTH = 100, 47, 32
TRAIN_SHARE, VAL_SHARE = 0.08, 0.016  # as in ogbn-products
CAP_SHARE = 0.9
STEPS = 4
SAMPLING: dict[str, Any] = {"batch_size": 1024, "fanout": (15, 10)}


def in_new_process(function: Callable, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_dataset(folder: Path, scale: float) -> None:
    """Each edge is listed in both directions, a few of them twice. A node's class is its largest feature."""
    generator, *sizes = GENERATED["products-like"]
    nodes, edges = (round(scale * size) for size in sizes)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((nodes, FEATURES), np.float32)
    y = x[:, :CLASSES].argmax(1)
    cuts = [round(TRAIN_SHARE * nodes), round((TRAIN_SHARE + VAL_SHARE) * nodes)]
    split = Split(*map(np.sort, np.split(rng.permutation(nodes), cuts)))
    edge_index = generator(nodes, edges, dtype=torch.int32).numpy()
    save_dataset(Dataset("products-like", edge_index, nodes, x, y, splits=[split]), folder)


@cache
def prepared(parent: Path, scale: float) -> Path:
    folder = parent / f"products-like-{scale:g}"
    in_new_process(write_dataset, folder, scale)
    return folder


def measure_full_graph(folder: Path) -> dict[str, float]:
    steps, history, step = [], [], Run.train_epoch

    def timed_step(*arguments):
        steps.append(time.perf_counter())
        loss = step(*arguments)
        steps.append(time.perf_counter())
        return loss

    def train() -> None:
        with mock.patch.object(Run, "train_epoch", timed_step):
            result = ff.train(folder, model="fagcn", device="cpu", hidden=WIDTH, epochs=STEPS)
        history.extend(result.runs[0].history)

    started = time.perf_counter()
    peak = psutil.Process().memory_info().rss + (peak_bytes(train, "cpu") or 0)
    if not history[-1].train_loss < history[0].train_loss:
        raise AssertionError(f"the loss did not fall: {history}")

    dataset = load_dataset(folder)
    gather = bare_gather(as_tensor(dataset.edge_index[0]), torch.randn(dataset.num_nodes, WIDTH))
    return {
        "nodes": dataset.num_nodes,
        "edges": dataset.num_edges,
        "peak MiB": peak / 2**20,
        "preparation s": steps[0] - started,
        "step s": statistics.median(np.diff(steps)[2::2]),
        "bare gather s": statistics.median([time_once(gather) for _ in range(STEPS)][1:]),
    }


def full(options: argparse.Namespace) -> None:
    folders = [prepared(options.folder, options.scale * share) for share in (0.1, 1)]
    small, large = (in_new_process(measure_full_graph, folder) for folder in folders)
    print("| | a tenth | whole | ratio |\n|---|---:|---:|---:|")
    for name in small:
        digits = 3 if name.endswith(" s") else 0
        figures = (f"{value[name]:,.{digits}f}" for value in (small, large))
        print(f"| {name} | {' | '.join(figures)} | {large[name] / small[name]:.1f} |")


def run_capped(cap: int, *arguments: object) -> tuple[str, float]:
    """The output and the time of a `fastfagcn` command whose private memory is limited to `cap` bytes."""
    command = [sys.executable, "-m", "fastfagcn", *map(str, arguments), "--device", "cpu"]
    limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap))
    started = time.perf_counter()
    done = subprocess.run(command, preexec_fn=limit, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout, time.perf_counter() - started


def capped(options: argparse.Namespace) -> None:
    data, run = prepared(options.folder, options.scale), options.folder / "run"
    size = (data / "x.npy").stat().st_size
    cap = round(options.cap * 2**20 if options.cap else CAP_SHARE * size)
    print(f"feature file {format_bytes(size)}, RLIMIT_DATA {format_bytes(cap)}")
    sampling = ["--batch-size", SAMPLING["batch_size"], "--fanout", ",".join(map(str, SAMPLING["fanout"]))]
    output, seconds = run_capped(
        cap, "train", data, "--model=fagcn", *sampling, "--epochs=1", "--out", run, "--json"
    )
    print(
        f"preparation, one epoch, exact validation and test: {seconds:.1f} s; "
        f"test accuracy {json.loads(output)['test_mean']:.1%}, where chance gives {1 / CLASSES:.1%}"
    )
    output, seconds = run_capped(cap, "predict", run, "--out", options.folder / "predictions.parquet")
    print(f"predict, all nodes: {seconds:.1f} s")


def accuracy(options: argparse.Namespace) -> None:
    print("| test accuracy, % | full graph | sampled | difference |\n|---|---:|---:|---:|")
    models = [("fagcn", 32), ("gcn", 16), ("gcn", 64), ("gat", 64)]
    for name, (model, hidden) in product(("pubmed", "photo"), models):
        dataset = load_dataset(options.data / f"{name}.npz")
        train = partial(
            ff.train, dataset, model=model, hidden=hidden, runs=options.runs, device=options.device
        )
        whole = train()
        steps = math.ceil(len(split_of_run(dataset, whole.settings, 0).train) / SAMPLING["batch_size"])
        sampled = train(epochs=whole.settings.epochs // steps, **SAMPLING)
        means = 100 * np.array([whole.test_mean, sampled.test_mean])
        spreads = 100 * np.array([whole.test_std, sampled.test_std])
        figures = (f"{mean:.1f} ± {spread:.1f}" for mean, spread in zip(means, spreads, strict=True))
        difference = means[1] - means[0]
        print(
            f"| {model}, width {hidden}, on {name} | {' | '.join(figures)} | {difference:+.1f} |", flush=True
        )


@torch.no_grad()
def check_last_rows(model: ff.FAGCN, graph: ff.Graph, x: torch.Tensor, count: int = 50) -> None:
    """Compare a layer with float64 where the offsets are largest, as that is where they would overflow."""
    h = model.eval().embed(x)
    out, (offsets, neighbors, *_) = model.propagate(0, h, h, graph), graph.incoming
    gate, degrees, expected = model.gates[0].double(), offsets.diff().double(), []
    for node in range(len(h) - count, len(h)):
        sources = neighbors[int(offsets[node]) : int(offsets[node + 1])]
        own, rows = h[node].double(), h[sources].double()
        signs = (own @ gate[0] + rows @ gate[1] + model.biases[0]).tanh()
        expected.append(model.eps * own + signs * (degrees[node] * degrees[sources]).rsqrt() @ rows)
    assert_same(out[-count:], torch.stack(expected).float())


def billion(options: argparse.Namespace) -> None:
    device, features = torch.device(options.device), 64
    # A little more than a billion are drawn, since preparation drops the repeated ones.
    nodes, edges = round(options.scale * 20_000_000), round(options.scale * 1_000_200_000)
    torch.manual_seed(0)
    model = ff.FAGCN(features, WIDTH, CLASSES).to(device)
    edge_index = skewed_edges(nodes, edges, device=device, dtype=torch.int32)
    started = synchronized_clock()
    graph = model.prepare(edge_index, nodes)
    print(f"{graph.num_nodes:,} nodes and {graph.num_edges:,} edges: {format_bytes(graph.nbytes)}")
    print(f"preparation: {synchronized_clock() - started:.2f} s{_gpu_peak(device)}", flush=True)
    del edge_index
    x = torch.randn(nodes, features, device=device)
    y, losses = x[:, :CLASSES].argmax(1), []
    optimizer = Optimizer(model, ff.Settings(), device)

    def step() -> None:
        loss = node_losses(model(x, graph), y).mean()
        optimizer.backward(loss)
        optimizer.step()
        losses.append(loss.item())

    seconds = statistics.median([time_once(step) for _ in range(STEPS)][1:])
    print(f"step, with a loss on all nodes: {seconds:.3f} s{_gpu_peak(device)}", flush=True)
    check_last_rows(model, graph, x)
    if not losses[-1] < losses[0]:
        raise AssertionError(f"the loss did not fall: {losses}")
    print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}; the last rows of a layer agree with float64")


def _gpu_peak(device: torch.device) -> str:
    if device.type != "cuda":
        return ""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return f", peak {format_bytes(peak)}"


def main() -> None:
    parts = {part.__name__: part for part in (full, capped, accuracy, billion)}
    parser = argparse.ArgumentParser(
        "python -m bench.scale", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the nodes and the edges")
    parser.add_argument("--cap", type=float, metavar="MIB", help="default: 90%% of the feature file")
    parser.add_argument("--runs", type=int, default=10, help="of each training, for accuracy")
    add_device_and_data(parser.add_argument)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    print(describe_machine(options.device)["hardware"])
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        for name in options.parts or (["billion"] if options.device == "cuda" else ["full", "capped"]):
            print(f"\n## {name}\n", flush=True)
            parts[name](options)


if __name__ == "__main__":
    main()
