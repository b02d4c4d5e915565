"""Test scores of the presets, as Markdown tables beside the published figures."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from fastfagcn.training.settings import make_settings

from .jobs import Job, Runner
from .spaces import BASELINE_GRAPHS, BASELINES

# Percent; docs/accuracy.md gives the sources.
PUBLISHED: dict[str, dict[str, float | None]] = {
    "fagcn": {
        "cora": 84.1,
        "citeseer": 72.7,
        "pubmed": 79.4,
        "actor": 34.8,
        "chameleon": 64.2,
        "chameleon_filtered": 41.9,
        "squirrel_filtered": 41.1,
        "minesweeper": 88.2,
        "tolokers": 77.8,
    },
    "residual": {"minesweeper": None, "tolokers": None},
    "sata": {
        "cora": 91.2,
        "citeseer": 78.0,
        "photo": 93.6,
        "chameleon": 77.1,
        "squirrel": 65.3,
        "chameleon_filtered": None,
        "squirrel_filtered": None,
    },
    **{model: dict.fromkeys(BASELINE_GRAPHS) for model in BASELINES},
}
# The runs of these presets also log what they learned about the edges.
EXPLAINED = {"fagcn": ("cora", "chameleon", "actor"), "sata": ("cora", "chameleon")}
ABLATED_GRAPHS = {"sata": ("cora", "chameleon"), "residual": ("minesweeper", "tolokers")}
ABLATIONS: dict[str, dict[str, dict[str, bool]]] = {
    "sata": {
        "whole model": {},
        "no pruning": {"prune": False},
        "no augmentation": {"augment": False},
        "neither": {"prune": False, "augment": False},
    },
    "residual": {"whole model": {}, "no gate": {"gate": False}},
}

Case = tuple[str, str]


def preset_jobs(model: str, graph: str, runs: int, **changes: Any) -> list[Job]:
    """The runs of `fastfagcn train --preset GRAPH --runs RUNS`."""
    settings = [make_settings({"model": model, "seed": k, **changes}, graph) for k in range(runs)]
    is_preset = settings[0] == make_settings({"model": model}, graph)
    explained = is_preset and graph in EXPLAINED.get(model, ())
    return [Job(graph, each, k, explained=explained) for k, each in enumerate(settings)]


def _ablated(model: str, cases: Sequence[Case]) -> list[str]:
    return [graph for graph in ABLATED_GRAPHS[model] if (model, graph) in cases]


def run_tables(runner: Runner, cases: Sequence[Case], runs: int) -> None:
    """Every row gets its first run before any gets a second, so a time limit still leaves whole tables."""
    jobs = [job for model, graph in cases for job in preset_jobs(model, graph, runs)]
    for model, ablations in ABLATIONS.items():
        for graph, changes in product(_ablated(model, cases), ablations.values()):
            jobs += preset_jobs(model, graph, runs, **changes)
    runner.run(sorted(jobs, key=lambda job: job.split))


def format_score(records: list[dict[str, Any]], runs: int) -> str:
    scores = [100 * record["test"] for record in records]
    if not scores:
        return "not run"
    partial = f" ({len(scores)} runs)" if len(scores) < runs else ""
    return f"{statistics.fmean(scores):.1f} ± {statistics.pstdev(scores):.1f}{partial}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _model_table(runner: Runner, model: str, graphs: list[str], runs: int) -> str:
    rows, machines = [], set()
    for graph in graphs:
        records, published = runner.records(preset_jobs(model, graph, runs)), PUBLISHED[model][graph]
        machines |= {record["machine"] for record in records}
        name = f"{graph} (ROC AUC)" if records and records[0]["metric"] == "roc_auc" else graph
        compared = ["", ""]
        if published is not None and records:
            mean = statistics.fmean(100 * record["test"] for record in records)
            compared = [f"{published:.1f}", f"{round(mean, 1) - published:+z.1f}"]
        rows.append([name, format_score(records, runs), *compared])
    table = markdown_table(["graph", "fastfagcn", "published", "difference"], rows)
    return f"## {model}, {runs} runs\n\n{table}\n\nOn: {' and '.join(sorted(machines))}"


def _baseline_table(runner: Runner, graphs: list[str], runs: int) -> str:
    models = [*BASELINES, "fagcn"]
    rows = [
        [graph, *(format_score(runner.records(preset_jobs(model, graph, runs)), runs) for model in models)]
        for graph in graphs
    ]
    return f"## baselines, {runs} runs\n\n{markdown_table(['graph', *models], rows)}"


def _ablation_table(runner: Runner, model: str, graphs: list[str], runs: int) -> str:
    rows = [
        [
            name,
            *(
                format_score(runner.records(preset_jobs(model, graph, runs, **changes)), runs)
                for graph in graphs
            ),
        ]
        for name, changes in ABLATIONS[model].items()
    ]
    return f"## {model}'s ablations\n\n{markdown_table(['', *graphs], rows)}"


def format_tables(runner: Runner, cases: Sequence[Case], runs: int) -> str:
    sections = [
        _model_table(runner, model, graphs, runs)
        for model in PUBLISHED
        if model not in BASELINES and (graphs := [graph for owner, graph in cases if owner == model])
    ]
    if graphs := list(dict.fromkeys(graph for model, graph in cases if model in BASELINES)):
        sections.append(_baseline_table(runner, graphs, runs))
    sections += [
        _ablation_table(runner, model, graphs, runs)
        for model in ABLATIONS
        if (graphs := _ablated(model, cases))
    ]
    return "\n\n".join(sections)
