"""Saved results as pictures."""

import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .cases import LIMIT, OURS, Case, role_of
from .ratios import (
    LAYER_GROUPS,
    TITLES,
    Group,
    Row,
    contenders_of,
    edges_of,
    seconds_of,
    speed_up,
    time_ratio,
)
from .results import OUT_OF_MEMORY, Run

_USUAL = (OURS, "PyG", "PyG compiled", "composed", "bag", "torch-scatter", "DGL", "PyG compiled, 1 thread")
_COLOURS = ("#000000", "#d55e00", "#e69f00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#8c6d00")
_MARKERS = "*os^DvpP"


# File names may hold dollar signs. Text left as text keeps an SVG file small.
@matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9})
def save_plots(run: Run, groups: dict[str, Group], folder: Path, suffix: str) -> list[Path]:
    """A plot of speed-ups and one of memory for each group with peers, and one of the layer's scaling."""
    hardware = "; ".join(dict.fromkeys(machine["hardware"].partition(";")[0] for machine in run.machines))
    figures = {}
    for name, group in groups.items():
        if any(speed_up(row) for row in group.values()):
            title = f"{TITLES.get(name, name).replace('`', '')}\n{hardware}"
            stem = re.sub(r"\W+", "-", name)
            figures[f"{stem}-speed-up"] = _speed_ups(group, title)
            figures[f"{stem}-memory"] = _memory(group, title)
    layers = {case: row for name in LAYER_GROUPS for case, row in groups.get(name, {}).items()}
    figures["scaling"] = _scaling(layers, hardware)
    folder.mkdir(parents=True, exist_ok=True)
    paths = {folder / f"{stem}.{suffix}": figure for stem, figure in figures.items() if figure}
    for path, figure in paths.items():
        figure.savefig(path, dpi=150)
    return list(paths)


def _speed_ups(group: Group, title: str) -> Figure | None:
    peers = [peer for peer in contenders_of(group) if role_of(peer) in ("peer", "limit")]
    figure = _dots(group, peers, time_ratio, title, f"time as a multiple of {OURS}'s")
    if figure:
        figure.axes[0].axvline(1, color="black", linewidth=1)
    return figure


def _memory(group: Group, title: str) -> Figure | None:
    def mebibytes(row: Row, peer: str) -> float | None:
        return peak / 2**20 if peer in row and (peak := row[peer].peak_bytes) else None

    peers = [peer for peer in contenders_of(group) if role_of(peer) in ("ours", "peer")]
    return _dots(group, peers, mebibytes, title, "peak memory, MiB")


def _dots(
    group: Group, peers: list[str], value_of: Callable[[Row, str], float | None], title: str, unit: str
) -> Figure | None:
    figure = Figure(figsize=(7.5, 1.7 + 0.27 * len(group)), layout="constrained")
    axes = figure.subplots()
    for peer in peers:
        points = [(value, y) for y, row in enumerate(group.values()) if (value := value_of(row, peer))]
        if points:
            axes.plot(*zip(*points, strict=True), linestyle="", **_style(peer, peers))
    if not axes.lines:
        return None
    for y, row in enumerate(group.values()):
        if failed := [peer for peer in peers if peer in row and row[peer].status == OUT_OF_MEMORY]:
            note = textwrap.fill(f"{OUT_OF_MEMORY}: {', '.join(failed)}", 32)
            axes.text(1.01, y, note, transform=axes.get_yaxis_transform(), va="center", size=7, color="grey")
    axes.set_yticks(range(len(group)), [case.label for case in group])
    axes.set(title=title, xlabel=unit, xscale="log", ylim=(len(group) - 0.5, -0.5))
    _plain_numbers(axes.xaxis)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _scaling(layers: Group, hardware: str) -> Figure | None:
    """Time against edges at the width with the most graphs, and against width on the graph with the most."""
    layers = {case: row for case, row in layers.items() if case.dtype == "float32" and edges_of(row)}
    if len(layers) < 2:
        return None
    widths, graphs = [case.width for case in layers], [case.graph for case in layers]
    width, graph = max(widths, key=widths.count), max(graphs, key=graphs.count)
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    peers = contenders_of(layers)
    by_edges = {case: row for case, row in layers.items() if case.width == width}
    by_width = {case: row for case, row in layers.items() if case.graph == graph}
    # Graphs of different kinds lie on no one curve, so only the widths are joined.
    _curves(left, by_edges, peers, lambda case: edges_of(layers[case]), linestyle="")
    _curves(right, by_width, peers, lambda case: case.width, linestyle="-")
    left.set(title=f"F={width}", xlabel="edges", ylabel="milliseconds")
    right.set(title=Path(graph).name, xlabel="width")
    figure.suptitle(f"{TITLES['layer']}\n{hardware}")
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def _curves(
    axes: Axes, group: Group, peers: list[str], size_of: Callable[[Case], int], linestyle: str
) -> None:
    for peer in peers:
        points = sorted((size_of(c), 1e3 * s) for c, row in group.items() if (s := seconds_of(row, peer)))
        if points:
            axes.loglog(*zip(*points, strict=True), linestyle=linestyle, linewidth=1, **_style(peer, peers))
    _plain_numbers(axes.xaxis)
    _plain_numbers(axes.yaxis)
    axes.grid(alpha=0.3)


def _style(peer: str, peers: list[str]) -> dict:
    """The usual peers look the same in every plot; others take the looks that are left."""
    if role_of(peer) == "limit":
        return {"label": peer.removeprefix(LIMIT), "color": "grey", "marker": "|", "markersize": 9}
    free = [look for look, name in enumerate(_USUAL) if look and name not in peers] or [1]
    others = [name for name in peers if name not in _USUAL and role_of(name) != "limit"]
    look = _USUAL.index(peer) if peer in _USUAL else free[others.index(peer) % len(free)]
    return {"label": peer, "color": _COLOURS[look], "marker": _MARKERS[look], "markersize": 5 if look else 9}


def _plain_numbers(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 2000 * low and high < 1e4 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
