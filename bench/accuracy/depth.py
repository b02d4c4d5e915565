"""Accuracy against the number of layers, with each model's preset otherwise unchanged."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fastfagcn.training.results.plots import BLUE

from .jobs import Runner
from .pictures import plot_mean, save, styled
from .tables import Case, format_score, markdown_table, preset_jobs

DEPTHS = [1, 2, 4, 8]
GRAPHS = ("cora", "chameleon")
LINES = {"gcn": ("GCN", BLUE, "s"), "fagcn": ("FAGCN", "black", "o")}


def run_depth(runner: Runner, cases: Sequence[Case], runs: int, picture: Path) -> str:
    """Draw the figure, and return its scores as a table."""
    chosen = [(model, graph) for graph in GRAPHS for model in LINES if (model, graph) in cases]
    jobs = {case: [preset_jobs(*case, runs, layers=depth) for depth in DEPTHS] for case in chosen}
    waiting = [job for curve in jobs.values() for point in curve for job in point]
    runner.run(sorted(waiting, key=lambda job: job.split))
    if not waiting or len(runner.records(waiting)) < len(waiting):
        return "The depth runs are not finished, or none was chosen."
    graphs, rows = list(dict.fromkeys(graph for _, graph in chosen)), []
    with styled():
        figure = Figure(figsize=(3.6 * len(graphs), 3.2))
        panels = dict(zip(graphs, figure.subplots(1, len(graphs), squeeze=False)[0], strict=True))
        for (model, graph), curve in jobs.items():
            points, axes = [runner.records(point) for point in curve], panels[graph]
            rows.append([f"{graph}, {model}", *(format_score(point, runs) for point in points)])
            scores = np.array([[100 * record["test"] for record in point] for point in points])
            plot_mean(axes, DEPTHS, scores, *LINES[model])
            axes.set(title=graph, xticks=DEPTHS, xlabel="layers", ylabel="test accuracy (%)")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(LINES))
    save(figure, picture)
    table = markdown_table(["layers", *map(str, DEPTHS)], rows)
    return f"## depth, {runs} runs\n\n{table}\n\nDrawn in {picture}"
