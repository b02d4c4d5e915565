"""The FAGCN paper's experiment: fixed filters against the learned gate, as edges cross the classes more."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fastfagcn.training.results.plots import BLUE, GREY, ORANGE
from fastfagcn.training.settings import Settings

from .jobs import TWO_CLASS, Job, Runner
from .pictures import plot_mean, save, styled
from .tables import markdown_table

BETWEEN = [hundredths / 100 for hundredths in range(1, 11)]
WITHIN = 0.05
METHODS = {
    "low": ("low-pass", BLUE, "s"),
    "high": ("high-pass", ORANGE, "^"),
    "fagcn": ("FAGCN", "black", "o"),
}


def _jobs(between: float, method: str, runs: int) -> list[Job]:
    """Each run draws its own graph and split, which the three methods share."""
    options: dict[str, Any] = {
        "layers": 1,
        "hidden": 16,
        "eps": 0.5,
        "epochs": 200,
        "select": "loss",
        "metric": "accuracy",
    }
    return [Job(f"{TWO_CLASS}/{between}/{method}", Settings(seed=k, **options), k) for k in range(runs)]


def run_two_class(runner: Runner, runs: int, picture: Path) -> str:
    """Draw the figure, and return its means as a table."""
    runner.run(job for between in BETWEEN for method in METHODS for job in _jobs(between, method, runs))
    records = [[runner.records(_jobs(between, method, runs)) for between in BETWEEN] for method in METHODS]
    if any(len(point) < runs for curve in records for point in curve):
        return "The two-class runs are not finished."
    scores = np.array([[[100 * record["test"] for record in point] for point in curve] for curve in records])
    means = scores.mean(axis=2)
    with styled():
        figure = Figure(figsize=(6.4, 3.8))
        axes = figure.subplots()
        for curve, line in zip(scores, METHODS.values(), strict=True):
            plot_mean(axes, BETWEEN, curve, *line)
        axes.axvline(WITHIN, color=GREY, linestyle=":", linewidth=1)
        axes.set(xticks=BETWEEN, ylabel="test accuracy (%)")
        axes.set_xlabel(f"edge probability between the classes ({WITHIN} within a class)")
        figure.legend(loc="outside upper center", ncols=len(METHODS))
    save(figure, picture)
    rows = [
        [name, *(f"{x:.1f}" for x in mean)] for (name, *_), mean in zip(METHODS.values(), means, strict=True)
    ]
    table = markdown_table(["between", *(f"{between:.2f}" for between in BETWEEN)], rows)
    return f"## two classes, {runs} runs\n\n{table}\n\nDrawn in {picture}"
