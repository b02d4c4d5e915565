"""What FAGCN's gates and SATA's learned graph make of the edges within classes and between them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fastfagcn.training.results.plots import BLUE, GREY, ORANGE

from .edge_figures import BINS, KINDS
from .jobs import Runner
from .pictures import save, styled
from .tables import EXPLAINED, Case, markdown_table, preset_jobs

SCOPES = {"all": "{}", "unseen": "{}, no training node"}

Records = list[dict[str, Any]]


def _total(records: Records, scope: str, edges: str, figure: str) -> np.ndarray:
    """A figure of `edge_figures`, summed over the runs: within classes, and between them."""
    return np.sum([[record["edges"][scope][edges][kind][figure] for kind in KINDS] for record in records], 0)


def _homophily(amounts: np.ndarray) -> str:
    return f"{amounts[0] / amounts.sum():.3f}" if amounts.sum() else ""


def _coefficient_row(records: Records, scope: str) -> dict[str, str]:
    counts, positive, sums = (_total(records, scope, "given", name) for name in ("count", "positive", "sum"))
    return {
        "homophily": _homophily(counts),
        **{f"mean {kind}": f"{mean:+.2f}" for kind, mean in zip(KINDS, sums / counts, strict=True)},
        **{f"positive {kind}": f"{share:.0%}" for kind, share in zip(KINDS, positive / counts, strict=True)},
    }


def _learned_graph_row(records: Records, scope: str) -> dict[str, str]:
    given, kept, kept_weight = (
        _total(records, scope, "given", name) for name in ("count", "positive", "sum")
    )
    added, added_weight = (_total(records, scope, "added", name) for name in ("count", "sum"))
    return {
        "edges kept": f"{kept.sum() / given.sum():.0%}",
        "edges added for each given": f"{added.sum() / given.sum():.1f}",
        "added share of the weight": f"{added_weight.sum() / (kept_weight + added_weight).sum():.0%}",
        "homophily: given": _homophily(given),
        "kept": _homophily(kept_weight),
        "added": _homophily(added_weight),
        "both": _homophily(kept_weight + added_weight),
    }


def _draw_coefficients(found: dict[str, Records], picture: Path) -> None:
    with styled():
        figure = Figure(figsize=(3 * len(found), 3))
        panels = figure.subplots(1, len(found), squeeze=False)[0]
        for axes, (graph, records) in zip(panels, found.items(), strict=True):
            histograms = _total(records, "all", "given", "histogram")
            for kind, counts, colour in zip(KINDS, histograms, (BLUE, ORANGE), strict=True):
                steps = counts / counts.sum(), np.linspace(-1, 1, BINS + 1)
                axes.stairs(*steps, fill=True, alpha=0.35, color=colour, label=f"{kind} classes")
                axes.stairs(*steps, color=colour)
            axes.axvline(0, color=GREY, linewidth=0.8, linestyle=":")
            axes.set(title=graph, xlabel="coefficient")
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        panels[0].set_ylabel("share of the edges")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(KINDS))
    save(figure, picture)


def run_edges(runner: Runner, cases: Sequence[Case], runs: int, picture: Path) -> str:
    """Draw FAGCN's coefficients, and return a table for each model. The runs are those of the main tables."""
    sections = []
    for model, make_row in {"fagcn": _coefficient_row, "sata": _learned_graph_row}.items():
        jobs = {
            graph: preset_jobs(model, graph, runs) for graph in EXPLAINED[model] if (model, graph) in cases
        }
        runner.run(job for each in jobs.values() for job in each)
        found = {
            graph: records for graph, each in jobs.items() if len(records := runner.records(each)) == runs
        }
        rows = {
            title.format(graph): make_row(records, scope)
            for graph, records in found.items()
            for scope, title in SCOPES.items()
        }
        if rows:
            header = ["edges of", *next(iter(rows.values()))]
            table = markdown_table(header, ([name, *row.values()] for name, row in rows.items()))
            sections.append(f"## {model}'s edges, {runs} runs\n\n{table}")
        if found and make_row is _coefficient_row:
            _draw_coefficients(found, picture)
            sections.append(f"Drawn in {picture}")
    return "\n\n".join(sections) or "The runs on edges are not finished, or none was chosen."
