"""Scores and CPU time of the default settings, beside FAGCN alone, as the table in docs/accuracy.md."""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import fastfagcn as ff
from fastfagcn.data import Dataset, load_dataset
from fastfagcn.training.metrics import METRIC_NAMES

from ..options import add_device_and_data, patterns
from .tables import format_score, markdown_table

# The edge list, the node table and the label of each graph that comes as tables.
TABLES = {
    "tables/tolokers": ("edges.tsv.gz", "nodes.tsv", "banned"),
    "tables/airports": ("routes.csv", "airports.csv", "dst"),
}
NO_FEATURES = "-no-features"
GRAPHS = [
    *TABLES,
    f"tables/airports{NO_FEATURES}",
    *("reddit_anomaly", "minesweeper", "tolokers", "cora", "citeseer", "pubmed", "photo", "texas", "actor"),
    *(f"{name}{form}" for name in ("chameleon", "squirrel") for form in ("", "_filtered", "_3class")),
    *(f"syn/syn{number}" for number in range(10)),
]
MODELS = ("auto", "fagcn")

Record = dict[str, Any]


def read_graph(folder: Path, graph: str) -> Dataset:
    name = graph.removesuffix(NO_FEATURES)
    if name not in TABLES:
        return load_dataset(folder / f"{name}.npz")
    edges, nodes, label = TABLES[name]
    features: list[str] | None = None if name == graph else []
    dataset = load_dataset(folder / name / edges, nodes=folder / name / nodes, label=label, features=features)
    return replace(dataset, name=graph)


def measure(dataset: Dataset, model: str, runs: int, device: str | None) -> Record:
    started = time.process_time()
    result = ff.train(dataset, model=model, runs=runs, device=device)
    return {**result.as_dict(), "cpu_seconds": time.process_time() - started}


def format_row(graph: str, auto: Record, alone: Record) -> list[str]:
    return [
        graph if auto["metric"] == "accuracy" else f"{graph} ({METRIC_NAMES[auto['metric']]})",
        auto["chosen"],
        *(format_score(record["runs"], 0) for record in (auto, alone)),
        *(
            "" if auto[name] is None else f"{100 * auto[name]:.1f}"
            for name in ("without_labels", "without_graph")
        ),
        f"{auto['cpu_seconds']:.0f}",
        f"{auto['cpu_seconds'] / alone['cpu_seconds']:.1f}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy.defaults", description=__doc__)
    add = parser.add_argument
    add("--graph", type=patterns, default=GRAPHS, metavar="NAME,...", help="only these graphs")
    add("--runs", type=int, default=3, metavar="N", help="runs behind each figure (default: 3)")
    add(
        "--out", type=Path, default=Path("results/accuracy"), metavar="FOLDER", help="results here are reused"
    )
    add_device_and_data(parser.add_argument)
    options = parser.parse_args(argv)
    ff.train(epochs=1, device=options.device)  # The first training also pays for imports.
    rows = []
    for graph in options.graph:
        records = []
        for model in MODELS:
            path = options.out / "defaults" / f"{graph}-{model}-{options.runs}.json"
            if not path.exists():
                record = measure(read_graph(options.data, graph), model, options.runs, options.device)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(record))
            records.append(json.loads(path.read_text()))
        rows.append(format_row(graph, *records))
    header = ["graph", "chosen", *MODELS, "no labels shown", "no graph", "CPU seconds", "times fagcn's"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
